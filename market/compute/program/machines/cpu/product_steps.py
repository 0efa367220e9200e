"""Write the steps of a product, in the form that `product.c` runs."""

import math
from typing import NamedTuple

from market.compute.program.machines.cpu.plan import NOWHERE, Address, Plan, StepKind, rounded_up
from market.compute.program.primitives import DIGIT, Node, Shape, View, product_shapes
from market.compute.program.views import merged

PACK = "pack"
"""The planner adds this primitive, which lays out the columns of a product that never change."""

_ROWS, _PANEL, _GROUP, _QUAD = 8, 16, 48, 4
_BLOCK_PAIRS = 80_000
"""A block of columns has about this many pairs, so that it stays in the second-level cache."""
_MOST_WHOLE_PAIRS = 2048
_PAIRS_OF_A_LONG_SUM = 512
_WORK_A_TASK = 1 << 20
_TASKS_A_THREAD = 4
_LEAST_BLOCK_ROWS = 256
"""Every block of rows packs the columns again, which so many rows make up for."""
_MOST_PARTIAL_SUMS = 1 << 18


class _Axes(NamedTuple):
    shape: Shape
    strides: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _Factor(NamedTuple):
    at: Address
    batches: _Axes
    lines: _Axes
    terms: _Axes

    @classmethod
    def of(cls, view: View, home: Address, batch: int, inner: int) -> "_Factor":
        parts = (slice(batch), slice(batch, -inner), slice(-inner, None))
        axes = (merged(view.shape[part], view.strides[part]) for part in parts)
        return cls(home.plus(view.offset, DIGIT), *(_Axes(shape, own) for shape, (own,) in axes))

    @property
    def pairs(self) -> int:
        return rounded_up(self.terms.size, 2 * _QUAD) // 2

    @property
    def sizes(self) -> Shape:
        return self.batches.size, self.lines.size, self.terms.size, self.pairs

    @property
    def packed_bytes(self) -> int:
        lines = self.lines.size
        carries = -(-lines // _GROUP) * self.pairs // _QUAD
        return self.batches.size * (4 * rounded_up(lines, _PANEL) * self.pairs + carries)

    def words(self, plan: Plan) -> Shape:
        return (*self.at, *(plan.add_offsets(*axes) for axes in self[1:]))


def packed_bytes(node: Node) -> int:
    """Return the size of the second factor of a product, once it is packed."""
    return _Factor.of(node.operands[-1], Address(NOWHERE), *node.numbers).packed_bytes


def write_pack(plan: Plan, node: Node, source: Address, result: Address) -> None:
    _write_pack(plan, _Factor.of(node.operands[0], source, *node.numbers), result, _GROUP)


def write_product(
    plan: Plan, node: Node, homes: tuple[Address, Address, Address], is_packed: bool, threads: int
) -> None:
    """Add a product whose operands and result are at `homes`, cut up to suit so many `threads`."""
    rows, columns = (_Factor.of(node.operands[n], homes[n], *node.numbers) for n in (0, 1))
    borrowed: list[Address] = []
    row_words = _row_words(plan, rows, borrowed)
    batches, height, width, _ = map(math.prod, product_shapes(node))
    pairs = columns.pairs
    most_threads = max(batches * rounded_up(height, _ROWS) * width * 2 * pairs // _WORK_A_TASK, 1)
    wanted = 1 if threads == 1 else -(-min(_TASKS_A_THREAD * threads, most_threads) // batches)
    block_pairs = pairs if pairs <= _MOST_WHOLE_PAIRS else _PAIRS_OF_A_LONG_SUM
    parts = min(wanted, pairs // block_pairs, max(_MOST_PARTIAL_SUMS // node.size, 1))
    groups = -(-width // _GROUP)
    across = -(-groups // max(_BLOCK_PAIRS // (_GROUP * block_pairs), 1))
    down = min(-(-wanted // (parts * across)), max(height // _LEAST_BLOCK_ROWS, 1))
    across = min(max(across, -(-wanted // (parts * down))), groups)
    block_columns, block_rows = -(-groups // across) * _GROUP, rounded_up(-(-height // down), _ROWS)
    block = plan.scratch(0 if is_packed else 5 * block_columns * block_pairs)
    partial = Address(NOWHERE)
    if block_pairs < pairs:
        borrowed.append(partial := plan.allocate(8 * parts * node.size))
    words = (
        *row_words,
        *((*homes[1], 0, 0, 0) if is_packed else columns.words(plan)),
        *(*columns.sizes, *homes[2], *block, *partial),
        *(height, is_packed, block_rows, block_columns, block_pairs, parts, most_threads),
    )
    plan.add_step(StepKind.PRODUCT, words)
    for address in borrowed:
        plan.release(address)


def _row_words(plan: Plan, rows: _Factor, borrowed: list[Address]) -> Shape:
    """Describe the rows where they lie if each pair of their terms is adjacent, or pack them."""
    (shape, strides), pairs = rows.terms, rows.pairs
    if shape and strides[-1] == 1 and shape[-1] % 2 == 0:
        offsets = plan.add_offsets((*shape[:-1], shape[-1] // 2), (*strides[:-1], 2), pairs)
        return (*rows.at, plan.add_offsets(*rows.batches), plan.add_offsets(*rows.lines), offsets)
    borrowed.append(packed := plan.allocate(rows.packed_bytes))
    _write_pack(plan, rows, packed, _PANEL)
    panels, panel = -(-rows.lines.size // _PANEL), 2 * _PANEL * pairs
    return (
        *packed,
        plan.add_offsets((rows.batches.size,), (panels * panel,)),
        plan.add_offsets((panels, _PANEL), (panel, 2)),
        plan.add_offsets((pairs,), (2 * _PANEL,)),
    )


def _write_pack(plan: Plan, factor: _Factor, result: Address, group: int) -> None:
    most_threads = max(16 * factor.packed_bytes // _WORK_A_TASK, 1)
    plan.add_step(StepKind.PACK, (*factor.words(plan), *factor.sizes, *result, group, most_threads))
