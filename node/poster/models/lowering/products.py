"""Lower matrix products, convolutions and attention."""

import math
from collections import Counter
from collections.abc import Sequence

from market.compute.program.building import products
from market.compute.program.building.convolutions import Window, convolve, convolve_transposed
from market.compute.program.building.indexing import pad
from market.compute.program.building.layers import attention, causal_mask
from market.compute.program.building.tensor import Tensor, where
from market.compute.program.primitives import BOOL, FLOAT, INTEGER
from node.poster.models.lowering.arithmetic import scaled
from node.poster.models.lowering.copies import repeat_each
from node.poster.models.lowering.randomness import dropout
from node.poster.models.lowering.rules import Call, Rules, along, per_axis, promoted
from node.poster.models.lowering.views import diagonal

rule = Rules()
Sizes = Sequence[int]
Labelled = tuple[Tensor, list[str]]
"""This is an operand of `einsum`, with a label for each axis."""


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.size and b.size:
        return products.matmul(a, b)
    return products.matmul(a.to(INTEGER), b.to(INTEGER)).to(a.type)  # Digits cannot be empty.


rule.plain("bmm dot matmul mm mv", _matmul)


@rule("linear")
def _linear(_: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.type == FLOAT and weight.ndim == 2 and x.size and weight.size:
        return products.linear(x, weight, bias)
    result = _matmul(x, weight.transposed if weight.ndim == 2 else weight)
    return result if bias is None else result + bias


@rule("addmm baddbmm")
def _add_product(_: Call, x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    result = scaled(_matmul(a, b), alpha)
    return result + scaled(x, beta) if beta else result


def _labels(term: str, unnamed: int) -> list[str]:
    """Label each axis of an `einsum` term. An ellipsis numbers its axes from the end."""
    before, dots, after = term.partition("...")
    return [*before, *(map(str, range(-unnamed, 0)) if dots else ()), *after]


@rule("einsum")
def _einsum(_: Call, equation: str, tensors: list[Tensor], path: list[int] | None) -> Tensor:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    pairs = list(zip(promoted(tensors), terms.split(","), strict=True))
    unnamed = [x.ndim - len(term.replace("...", "")) for x, term in pairs]
    if not arrow:
        letters = Counter(filter(str.isalpha, terms))
        result = "..." + "".join(sorted(letter for letter in letters if letters[letter] == 1))
    wanted = _labels(result, max(unnamed))
    operands = [_distinct(x, _labels(t, n)) for (x, t), n in zip(pairs, unnamed, strict=True)]
    steps = list(path or [])
    while len(operands) > 1:
        chosen, steps = sorted(steps[:2]) or [0, 1], steps[2:]
        second, first = operands.pop(chosen[1]), operands.pop(chosen[0])
        needed = set(wanted).union(*(labels for _, labels in operands))
        operands.insert(len(operands) if path else 0, _contract(first, second, needed))
    x, labels = _summed(operands[0], set(wanted))
    return x.permute([labels.index(label) for label in wanted if label in labels])


def _distinct(x: Tensor, labels: list[str]) -> Labelled:
    """Take the diagonal where a label repeats, and drop the axes of size 1, which broadcast."""
    for label in dict.fromkeys(labels):
        while len(axes := [n for n, each in enumerate(labels) if each == label][:2]) > 1:
            x = diagonal(x, 0, *axes)
            labels = [each for n, each in enumerate(labels) if n not in axes] + [label]
    kept = [axis for axis, size in enumerate(x.shape) if size != 1]
    return x.reshape([x.shape[axis] for axis in kept]), [labels[axis] for axis in kept]


def _summed(operand: Labelled, needed: set[str]) -> Labelled:
    x, labels = operand
    kept = [axis for axis, label in enumerate(labels) if label in needed]
    total = x.sum(set(range(x.ndim)).difference(kept))
    return total.reshape([x.shape[axis] for axis in kept]), [labels[axis] for axis in kept]


def _contract(first: Labelled, second: Labelled, needed: set[str]) -> Labelled:
    a, left = _summed(first, needed.union(second[1]))
    b, right = _summed(second, needed.union(left))
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]

    def matrices(x: Tensor, labels: list[str], *sides: list[str]) -> Tensor:
        groups = [[label] for label in batch] + list(sides)
        ordered = x.permute([labels.index(label) for group in groups for label in group])
        return ordered.reshape([math.prod(sizes[label] for label in group) for group in groups])

    result = _matmul(matrices(a, left, rows, inner), matrices(b, right, inner, columns))
    labels = batch + rows + columns
    return result.reshape([sizes[label] for label in labels]), labels


def _window(weight: Tensor, stride: Sizes, padding: Sizes | str, dilation: Sizes) -> Window:
    kernel = weight.shape[2:]
    stride, dilation = per_axis(stride, len(kernel)), per_axis(dilation, len(kernel))
    if padding == "same":
        reach = Window(kernel, stride, (), dilation).reach
        return Window(kernel, stride, tuple(((n - 1) // 2, n // 2) for n in reach), dilation)
    widths = per_axis(0 if isinstance(padding, str) else padding, len(kernel))
    return Window(kernel, stride, tuple(zip(widths, widths, strict=True)), dilation)


def _batched(x: Tensor, weight: Tensor) -> Tensor:
    return (x if x.ndim == weight.ndim else x[None]).to(FLOAT)


def _with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + along(bias, 1, x.ndim)


@rule("conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding")
def _convolution(
    _: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    window = _window(weight, stride, padding, dilation)
    return _with_bias(convolve(_batched(x, weight), weight.to(FLOAT), window, groups), bias)


@rule("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def _transposed_convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    _output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    window, sides = _window(weight, stride, padding, dilation), call.shape[2 - weight.ndim :]
    x = _batched(x, weight)
    # An output padding as wide as the stride makes room for windows that the input lacks.
    lacking = zip(x.shape[2:], window.counts(sides), strict=True)
    x = pad(x, [(0, 0), (0, 0), *((0, count - side) for side, count in lacking)])
    return _with_bias(convolve_transposed(x, weight.to(FLOAT), window, sides, groups), bias)


@rule("scaled_dot_product_attention")
def _attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: float | None,
    shares_heads: bool,
) -> Tensor:
    if shares_heads:
        key, value = (
            repeat_each(x, [1] * (x.ndim - 3) + [query.shape[-3] // x.shape[-3], 1, 1])
            for x in (key, value)
        )
    if is_causal:
        is_seen = causal_mask(call.builder, query.shape[-2], key.shape[-2])
        hidden = False if mask is None or mask.type == BOOL else -math.inf
        mask = is_seen if mask is None else where(is_seen, mask, hidden)
    return attention(query, key, value, mask, scale, lambda weights: dropout(call, weights, rate))
