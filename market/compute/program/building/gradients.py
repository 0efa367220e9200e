"""Add a backward pass to a program."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from market.compute.program.building.tensor import Tensor


def gradients(
    seeds: Sequence[tuple[Tensor, Tensor]], wanted: Sequence[Tensor]
) -> list[Tensor | None]:
    """Return the gradient of each `wanted` tensor, or None where none arrives.

    `seeds` pairs each result with its own gradient, which for a loss is 1.
    """
    roots = [result for result, _ in seeds if result.learns]
    if not roots:
        return [None] * len(wanted)
    uses = _count_uses(roots)
    terms: defaultdict[Tensor, list[Any]] = defaultdict(list)
    totals: dict[Tensor, Tensor] = {}

    def receive(tensor: Tensor, term: object) -> None:
        if term is not None:
            terms[tensor].append(term)
        uses[tensor] -= 1
        # Adding up at once lets the terms' memory go.
        if not uses[tensor] and tensor in terms:
            totals[tensor] = _add_up(terms.pop(tensor))

    builder = roots[0].builder
    was_tracking, builder.tracks_gradients = builder.tracks_gradients, False
    try:
        for result, seed in seeds:
            if result.learns:
                receive(result, seed.expand(result.shape))
        for tensor in sorted(uses, key=lambda each: -each.birth):
            is_reached = tensor.backward is not None and tensor in totals
            passed = tensor.backward(totals[tensor]) if tensor.backward and is_reached else None
            for place, parent in enumerate(tensor.parents):
                if parent.learns:
                    receive(parent, passed[place] if passed else None)
    finally:
        builder.tracks_gradients = was_tracking
    return [totals.get(tensor) for tensor in wanted]


def _count_uses(roots: list[Tensor]) -> Counter[Tensor]:
    uses: Counter[Tensor] = Counter()
    waiting = list(roots)
    while waiting:
        tensor = waiting.pop()
        uses[tensor] += 1
        if uses[tensor] == 1:
            waiting += [parent for parent in tensor.parents if parent.learns]
    return uses


def _add_up(terms: list[Any]) -> Tensor:
    tensors: list[Tensor] = [term for term in terms if isinstance(term, Tensor)]
    for kind in dict.fromkeys(type(term) for term in terms if not isinstance(term, Tensor)):
        tensors.append(kind.total([term for term in terms if type(term) is kind]))
    return sum(tensors[1:], tensors[0])
