"""Apply a user's `collate_fn`, so that items of varying length become rows of one shape.

A program's shapes are fixed, and a job makes its own batches. So each item is collated beside the
largest ones, which pads it as far as any batch could.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from market.base.errors import InputError
from node.poster.data.faults import DataError
from node.poster.data.items import (
    generator_states,
    item_at,
    length_of,
    row_of,
    set_generator_states,
)
from node.poster.models.model import Model
from node.poster.models.objective import Objective
from node.poster.usercode import user_errors

Collate = Callable[[list[Any]], Any]
_MIXING_TRIALS = 8
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Collated:
    """This is a map-style dataset of padded rows."""

    dataset: Any
    collate: Collate
    largest: Sequence[Any]
    smallest: int
    """This is the index of the item that gets the most padding."""

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return first_row(self.collate, [item_at(self.dataset, index), *self.largest])


def collated(collate: Collate, examples: Any, held_out: Any) -> tuple[Collated, Collated | None]:
    largest: dict[tuple[str, int], tuple[int, Any]] = {}
    smallest = []
    for dataset in (examples,) if held_out is None else (examples, held_out):
        sizes = []
        try:
            for index in range(length_of(dataset)):
                row = row_of(first_row(collate, [item := item_at(dataset, index)]), index)
                sizes.append(sum(part.size for part in row.values()))
                for name, part in row.items():
                    for axis, size in enumerate(part.shape):
                        if size > largest.get((name, axis), (0,))[0]:
                            largest[name, axis] = size, item
        except DataError as error:
            raise InputError(f"The dataset, after collate_fn: {error}") from None
        smallest.append(int(np.argmin(sizes)))
    items = list({id(item): item for _, item in largest.values()}.values())
    rows = Collated(examples, collate, items, smallest[0])
    _check_rows_are_independent(rows)
    return rows, None if held_out is None else Collated(held_out, collate, items, smallest[1])


def first_row(collate: Collate, items: list[Any]) -> Any:
    with user_errors("Calling collate_fn", "It is given a list of the dataset's items."):
        batch = collate(items)

    def first(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {key: first(each) for key, each in part.items()}
        if isinstance(part, tuple | list) and any(getattr(each, "ndim", 0) for each in part):
            return tuple(map(first, part))
        if not getattr(part, "ndim", isinstance(part, tuple | list)) or len(part) != len(items):
            raise InputError(
                "Each tensor that collate_fn returns must have one entry for each item on its "
                "first axis. Pad with batch_first=True, and pack sequences inside forward."
            )
        return part[0]

    return first(batch)


def check_padding_is_unread(model: Model, rows: Collated) -> None:
    """Refuse a model whose loss on an item changes with the padding, as a batch's would."""
    item, states = item_at(rows.dataset, rows.smallest), generator_states()
    alone, padded = (
        row_of(first_row(rows.collate, [item, *others]), rows.smallest)
        for others in ((), rows.largest)
    )
    is_padded = any(part.shape != padded[name].shape for name, part in alone.items())
    if not is_padded or states != generator_states():  # A random one gives no row twice.
        return
    modes = {each: each.training for each in model.module.modules()}
    objective = Objective(model, list(alone)).cpu().eval()
    with torch.no_grad(), user_errors("Running the model on one item", "Make it fit the data."):
        losses = [
            float(objective(*(torch.tensor(part)[None] for part in row.values()))[0])
            for row in (alone, padded)
        ]
    for each, mode in modes.items():
        each.training = mode
    if all(map(math.isfinite, losses)) and not math.isclose(*losses, rel_tol=_TOLERANCE):
        raise InputError(
            f"The loss on item {rows.smallest} is {losses[0]:.5g} alone and {losses[1]:.5g} when "
            "padded. A job pads every item to the longest, so it would train another model than "
            "your batches do. Mask the padding, or have collate_fn pad to one fixed length."
        )


def _check_rows_are_independent(rows: Collated) -> None:
    """Give an item two different neighbours under the same random draws, as MixUp would show."""
    for trial in range(_MIXING_TRIALS):
        item, *neighbours = (item_at(rows.dataset, (3 * trial + n) % len(rows)) for n in range(3))
        states, found = generator_states(), []
        for neighbour in neighbours:
            set_generator_states(states)
            found.append(row_of(first_row(rows.collate, [item, neighbour, *rows.largest]), 0))
        if not all(np.array_equal(part, found[1].get(name, ())) for name, part in found[0].items()):
            raise InputError(
                "What collate_fn makes of an item depends on the other items of its batch, and a "
                "job makes its own batches. Do not sort or mix the items there. Mix them inside "
                "forward, while self.training."
            )
