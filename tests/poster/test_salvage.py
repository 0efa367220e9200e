"""A journal is rebuilt from the verifiers' logs, past replaced miners and caught cheats."""

from dataclasses import replace

from market.protocol.lease import LeaseState, Order, Worklog
from market.protocol.task import Recipe, Step, Task
from node.poster.batch.plan import BatchPlan, Group
from node.poster.handoff.salvage import later_groups, later_rounds, sound_results
from tests.parties import DOMAIN, STRANGER, answer, make_lease, make_spec, named, next_order

ASSIGNMENT = next_order(Worklog(make_lease(), make_spec(), DOMAIN)).assignment


def result(lease, output, inputs=(), recipe=None, **parameters):
    task = Task(units=1, inputs=inputs, recipes=(recipe,) if recipe else (), parameters=parameters)
    return answer(Order(assignment=ASSIGNMENT, task=task), lease=lease.id, output=named(output))


def merge(base, target, part):
    step = Step(parts=(named(part),), parameters={})
    return Recipe(base=named(base), target=named(target), step=step)


def test_rounds_follow_the_recipes_of_sound_tasks_up_to_the_last_that_was_built_on():
    def update(lease, output, base, recipe=None):
        return result(lease, output, recipe=recipe, checkpoint=named(base), shard=0)

    cheat = replace(make_lease(price=1), state=LeaseState.SLASHED, sound=2)
    honest, first, second = make_lease(), merge("w0", "w1", "a"), merge("w1", "w2", "b")
    logs = {
        cheat.id: [
            update(cheat, "a", "w0"),
            update(cheat, "late", "w1", first),
            update(cheat, "false", "bad", merge("w1", "bad", "late")),
        ],
        honest.id: [update(honest, "b", "w1", first), update(honest, "c", "w2", second)],
    }
    results = sound_results([honest, cheat], logs)
    rounds = list(later_rounds(results, [], named("w0"), shards=1))
    found = [(each.recipe, each.contributions[0].output) for each in rounds]
    assert found == [(first, named("a")), (second, named("b"))]
    assert list(later_rounds(results, rounds[:1], named("w0"), shards=1)) == rounds[1:]
    assert not list(later_rounds(results, [], named("w0"), shards=2))


def test_a_group_gains_a_second_claim_only_from_another_miner():
    groups = tuple(Group(blob=named(number), inputs=(number,)) for number in range(3))
    plan = BatchPlan(names=("a", "b", "c"), groups=groups, confirm="miner")
    one, other = make_lease(), make_lease(miner=STRANGER.address, wallet=STRANGER.address)
    logs = {
        one.id: [result(one, f"out {number}", (named(number),)) for number in (0, 1, 1, 2)],
        other.id: [result(other, "out 0", (named(0),))],
    }
    fetched = {named(f"out {number}"): named(number) for number in (0, 1)}
    results = sound_results([one, other], logs)
    lines = list(later_groups(results, [], plan, fetched))
    assert [(line.group, len(line.claims)) for line in lines] == [(0, 2), (1, 1)]
    assert not list(later_groups(results, lines, plan, fetched))
