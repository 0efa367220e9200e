"""Keep tokenized examples on disk, and lay them out in rows of one width."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from market.compute.program.tensors import Array, Arrays, TensorSpec
from node.poster.data.examples import Examples, rows_per_block
from node.poster.data.spool import Spool

ENOUGH_FILL = 0.95
_TRIED_EXAMPLES = 4096
_MOST_TRIED_WIDTHS = 32

Parts = Sequence[Array]
"""An example has one or two sequences. Each is int32, with a row of values for each token."""


class Sequences:
    def __init__(self, scratch: Path) -> None:
        self._spool, self._starts = Spool(scratch), list[int]()
        self.lengths: list[tuple[int, ...]] = []

    def add(self, parts: Parts) -> None:
        self._starts.append(self._spool.count)
        self.lengths.append(tuple(map(len, parts)))
        self._spool.add(np.concatenate(parts, dtype=np.int32))

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Parts:
        lengths = self.lengths[number]
        whole = self._spool.read(self._starts[number], sum(lengths))
        return np.split(whole, np.cumsum(lengths)[:-1])

    def longest(self, part: int | None = None) -> int:
        """Return the most tokens in one part of an example, or in all of its parts together."""
        return max(sum(each) if part is None else each[part] for each in self.lengths)


@dataclass(frozen=True)
class RowLayout:
    """This says how examples become rows."""

    to_row: Callable[[Sequence[Parts]], Arrays]
    tokens: int
    """A row costs this many tokens."""
    is_packed: bool = False
    """If not, a row holds one example."""

    def group(self, sequences: Sequences, numbers: Sequence[int]) -> list[list[int]]:
        if not self.is_packed:
            return [[number] for number in numbers]
        rows = pack([sum(sequences.lengths[number]) for number in numbers], self.tokens)
        return [[numbers[place] for place in row] for row in rows]

    def examples(self, sequences: Sequences, groups: Sequence[Sequence[int]]) -> Examples:
        def row(group: Sequence[int]) -> Arrays:
            return self.to_row([sequences[number] for number in group])

        columns = tuple(TensorSpec.of(name, array) for name, array in row(groups[0]).items())
        size = rows_per_block(columns)

        def blocks() -> Iterator[Arrays]:
            for start in range(0, len(groups), size):
                rows = [row(group) for group in groups[start : start + size]]
                yield {name: np.stack([each[name] for each in rows]) for name in rows[0]}

        return Examples(len(groups), columns, blocks)


def pack(lengths: Sequence[int], width: int) -> list[list[int]]:
    """Put each example, the longest first, into the fullest row that has room for it."""
    rows: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []
    for number in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        place = bisect_left(rooms, lengths[number])
        if place == len(rooms):
            rows.append(row := [])
            room = width
        else:
            row = with_room[room := rooms[place]].pop()
            if not with_room[room]:
                del with_room[rooms.pop(place)]
        row.append(number)
        if (room := room - lengths[number]) not in with_room:
            insort(rooms, room)
        with_room.setdefault(room, []).append(row)
    return rows


def choose_width(lengths: Sequence[int], least: int, most: int, batch_size: int, rows: int) -> int:
    """Return a width from `least` to `most` that the examples fill, and that makes enough `rows`.

    Attention costs more in a wider row, so it is the narrowest that will do. A whole number of
    such rows holds about `batch_size` examples.
    """
    tried = lengths[:_TRIED_EXAMPLES]
    in_a_batch = batch_size * sum(tried) / len(tried)
    most = min(most, sum(lengths) // rows)
    counts = range(max(int(in_a_batch // least), 1), 0, -1)
    widths = [w for count in counts if least <= (w := math.ceil(in_a_batch / count)) <= most]
    stride = math.ceil(len(widths) / _MOST_TRIED_WIDTHS) or 1
    fills = {}
    for width in (*widths[::stride], least):
        fills[width] = sum(tried) / (width * len(pack(tried, width)))
        if fills[width] >= ENOUGH_FILL:
            return width
    return max(fills, key=fills.__getitem__)


def padded(values: Array, width: int, fills: Mapping[int, int]) -> Array:
    """Lengthen a sequence to `width` tokens, with the value in `fills` for each column."""
    row = np.zeros((width, values.shape[1]), np.int32)
    row[:, list(fills)] = list(fills.values())
    row[: len(values)] = values
    return row
