"""Lower the operators that only show a tensor's elements in another arrangement."""

from itertools import accumulate

from market.compute.program.building.indexing import windows
from market.compute.program.building.tensor import Tensor, iota, where
from node.poster.models.lowering.rules import Call, Rules, cut, with_axis

rule = Rules()

rule("""
    alias flatten.using_ints reshape reshape_as squeeze squeeze.dim squeeze.dims unflatten.int
    unsqueeze view view_as
""")(lambda call, x, *_: x.reshape(call.shape))
rule("expand expand_as")(lambda call, x, *_: x.expand(call.shape))
rule.plain("detach", Tensor.detach)
rule.plain("permute", Tensor.permute)
rule.plain("t numpy_T", lambda x: x.permute(range(x.ndim)[::-1]))
rule.plain("mT", lambda x: x.transposed if x.ndim else x)
rule.plain("movedim.int", lambda x, source, target: with_axis(x).move_axis(source, target))
rule.plain("slice.Tensor", cut)
rule.plain("select.int", lambda x, axis, index: cut(x, axis, index, index + 1 or None))
rule.plain("narrow", lambda x, axis, start, size: cut(cut(x, axis, start, None), axis, 0, size))
rule.plain("unbind.int", lambda x, axis: [cut(x, axis, n, n + 1) for n in range(x.shape[axis])])
rule.plain("unfold", lambda x, axis, size, step: windows(with_axis(x), axis, size, step))


@rule("swapaxes transpose.int")
def _transpose(_: Call, x: Tensor, first: int, second: int) -> Tensor:
    x = with_axis(x)
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return x.permute(order)


@rule("chunk split.Tensor split_with_sizes")
def _split(call: Call, x: Tensor, _sizes: object, axis: int) -> list[Tensor]:
    sizes = [shape[axis] for shape in call.shapes]
    ends = zip(sizes, accumulate(sizes), strict=True)
    return [cut(x, axis, end - size, end) for size, end in ends]


def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    """Replace two axes with a last one that runs along their diagonal."""
    others = [axis for axis in range(x.ndim) if axis not in x.axes([first, second])]
    x = x.permute([*others, first, second])[..., max(-offset, 0) :, max(offset, 0) :]
    size = min(x.shape[-2:])
    square = x[..., :size, :size]
    *leading, down, across = square.view.strides
    is_on_it = iota(x.builder, size, 1).equals(iota(x.builder, size))
    return square.restrided(square.shape[:-1], (*leading, down + across)).with_gradient(
        [square], lambda g: [where(is_on_it, g[..., None], 0)]
    )


rule.plain("diagonal", diagonal)
