"""Rebuilds the rest of a lost coordinator's journal from the logs of the other verifiers.

What comes of it is checked like the coordinator's own lines.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from market.base.record import Digest
from market.protocol.confirming import Claim, Claims, Run, next_step, with_claim
from market.protocol.lease import Contribution, Delivery, Lease
from market.protocol.task import Recipe
from market.protocol.training_rounds import Round
from node.poster.batch.plan import BatchPlan, Finished

Found = tuple[Lease, Contribution]


def sound_results(
    leases: Sequence[Lease], logs: Mapping[Digest, Sequence[Delivery]]
) -> list[Found]:
    """Return the results, oldest lease first, except any that a closed lease was not paid for."""
    closed, found = {lease.id: lease for lease in leases if not lease.is_open}, []
    for lease in leases:
        log = logs.get(lease.id, ())
        for delivery, units in zip(log, accumulate(d.order.task.units for d in log), strict=True):
            if not (each := Contribution(delivery=delivery, units=units)).is_false(closed):
                found.append((lease, each))
    return found


def later_rounds(
    results: Sequence[Found], rounds: Sequence[Round], first: Digest, shards: int
) -> Iterator[Round]:
    """Yield the rounds after these. Each one's recipe is in the tasks of the next."""
    recipes: dict[Digest, Recipe] = {}
    updates: defaultdict[tuple[object, object], list[Contribution]] = defaultdict(list)
    for _, each in results:
        task = each.delivery.order.task
        recipes |= {recipe.base: recipe for recipe in task.recipes}
        updates[task.parameters.get("checkpoint"), task.parameters.get("shard")].append(each)
    base, seconds = (rounds[-1].recipe.target, rounds[-1].seconds) if rounds else (first, 0)
    while recipe := recipes.pop(base, None):
        if not all(choices := [updates[base, shard] for shard in range(shards)]):
            return
        # A pooled recipe names no update. A task that was done twice was merged the second time.
        parts = recipe.step.parts
        merged = (next((c for c in some if c.output in parts), some[-1]) for some in choices)
        yield Round(recipe=recipe, contributions=tuple(merged), seconds=seconds)
        base = recipe.target


def later_groups(
    results: Sequence[Found],
    lines: Sequence[Finished],
    plan: BatchPlan,
    answers: Mapping[Digest, Digest],
) -> Iterator[Finished]:
    """Yield a line for each group that gains a claim. `answers` has each fetched output's."""
    runs: defaultdict[tuple[Digest, ...], list[Claim]] = defaultdict(list)
    for lease, each in results:
        if answer := answers.get(each.output):
            claim = Claim(
                contribution=each, owners=(lease.bid.miner, lease.bid.wallet), answer=answer
            )
            runs[each.delivery.order.task.inputs].append(claim)
    known: dict[int, Claims] = {line.group: line.claims for line in lines}
    for number, group in enumerate(plan.groups):
        claims = before = known.get(number, ())
        for claim in runs[(group.blob,)]:
            if isinstance(next_step(plan.confirm, claims), Run):
                claims = with_claim(claims, claim)
        if claims != before:
            yield Finished.of(number, claims)
