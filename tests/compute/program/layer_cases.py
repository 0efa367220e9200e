"""Each case has a function of ours, the same in torch, and the shapes or arrays to give them."""

import numpy as np
import torch
from torch.nn import functional as nn

from market.compute.program.building import functions as f
from market.compute.program.building import indexing, layers, products
from market.compute.program.building.convolutions import (
    Window,
    convolve,
    convolve_transposed,
    max_pool,
)
from market.compute.program.building.tensor import where
from tests.compute.program.running import with_gradients

SPREAD = np.linspace(-9, 9, 57, dtype=np.float32)
POSITIVE = np.geomspace(1e-6, 1e6, 41, dtype=np.float32)
ANGLES = np.concatenate([SPREAD, SPREAD * 9000])
LABELS = np.array([[2, 0, 6], [6, 6, 1]])


def window(kernel, stride=1, padding=0, dilation=1):
    count = len(kernel)
    return Window(kernel, (stride,) * count, ((padding, padding),) * count, (dilation,) * count)


def convolution(image, kernel, groups=1, **sliding):
    theirs = getattr(nn, f"conv{len(image) - 2}d")
    return (
        lambda x, w: convolve(x, w, window(kernel[2:], **sliding), groups),
        lambda x, w: theirs(x, w, groups=groups, **sliding),
        image,
        kernel,
    )


def recurrence(linear, tanh, join):
    def run(x, w):
        states = [x[0]]
        for step in range(1, 4):
            states.append(tanh(linear(states[-1], w) + x[step]))
        return join(states, 1)

    return run


def overwritten(x, new):
    x = x.clone()
    x[1:3, ::2] = new
    return x


FUNCTIONS = {
    **{
        name: (getattr(f, name), getattr(torch, name), SPREAD)
        for name in ("exp", "expm1", "sigmoid", "tanh", "erf", "relu", "absolute")
    },
    **{n: (getattr(f, n), getattr(torch, n), POSITIVE) for n in ("log", "log1p", "sqrt", "rsqrt")},
    **{name: (getattr(f, name), getattr(torch, name), ANGLES) for name in ("sin", "cos")},
    **{
        f"power {p}": (lambda x, p=p: f.power(x, p), lambda x, p=p: x**p, x)
        for p, x in ((3, SPREAD), (19, SPREAD), (-2, POSITIVE), (0.5, POSITIVE), (1.7, POSITIVE))
    },
    "silu": (f.silu, nn.silu, SPREAD),
    "gelu": (f.gelu, nn.gelu, SPREAD),
    "gelu by tanh": (
        lambda x: f.gelu(x, by_tanh=True),
        lambda x: nn.gelu(x, approximate="tanh"),
        SPREAD,
    ),
    "maximum": (f.maximum, torch.maximum, SPREAD, np.abs(SPREAD) * np.sign(SPREAD[::-1] + 3)),
    "minimum": (f.minimum, torch.minimum, (3, 1), (4,)),
    "clamp": (lambda x: f.clamp(x, -1, 2.5), lambda x: x.clamp(-1, 2.5), SPREAD),
    "arithmetic": (
        *[lambda a, b: (2 - a) * b / (b * b + 1) - 3 / (a * a + 1)] * 2,
        (2, 1, 5),
        (3, 1),
    ),
    "where": (
        lambda a, b: where(a > b, a, b * 2),
        lambda a, b: torch.where(a > b, a, b * 2),
        (4, 3),
        (3,),
    ),
    "slices": (*[lambda x: x[1:, ::2, None] * x[0, 1::2, None] + x[-1, 0]] * 2, (3, 4, 5)),
    "reshape": (
        *[lambda x: x.permute([2, 0, 1]).reshape((10, 6)).expand((2, 10, 6))] * 2,
        (3, 4, 5),
    ),
    "sum": (lambda x: x.sum((0, 2)), lambda x: x.sum((0, 2), True), (3, 4, 5)),
    "max": (lambda x: x.max(1), lambda x: x.amax(1, True), LABELS.astype(np.float32)),
    "pad": (
        lambda x: indexing.pad(x, ((2, -1), (0, 3)), 1.5),
        lambda x: nn.pad(x, (0, 3, 2, -1), value=1.5),
        (3, 4),
    ),
    "concatenate": (
        lambda a, b: indexing.concatenate([a, b, a], 1),
        lambda a, b: torch.cat([a, b, a], 1),
        (2, 3),
        (2, 0),
    ),
    "overwrite": (
        lambda x, new: indexing.overwrite(x, [range(1, 3), range(0, 5, 2)], new),
        overwritten,
        (4, 5),
        (3,),
    ),
    "windows": (lambda x: indexing.windows(x, 0, 3, 2), lambda x: x.unfold(0, 3, 2), (8, 2)),
    "flip": (lambda x: indexing.flip(x, [0, 2]), lambda x: x.flip(0, 2), (2, 3, 4)),
    "rows": (lambda x, i: indexing.select_rows(x, 1, i), lambda x, i: x[:, i], (2, 7, 3), LABELS),
    "scatter": (
        lambda x, i: indexing.scatter_sum((2, 7), [indexing.grid(x)[0], i], x),
        lambda x, i: x.new_zeros(2, 7).scatter_add(1, i, x),
        (2, 3),
        LABELS,
    ),
    "sort": (
        lambda x: indexing.take_along(x, 0, indexing.argsort(x, 0)),
        lambda x: x.sort(0).values,
        (6, 3),
    ),
    "argmax": (
        lambda x: indexing.take_along(x, 1, indexing.argmax(x, 1)),
        lambda x: x.max(1, True).values,
        LABELS.astype(np.float32),
    ),
    "layer norm": (
        lambda x: layers.standardize(x, -1, 1e-5).result,
        lambda x: nn.layer_norm(x, (9,)),
        (4, 9),
    ),
    "batch norm": (
        lambda x: layers.standardize(x, (0, 2), 1e-5).result,
        lambda x: nn.batch_norm(x, None, None, training=True),
        (4, 3, 5),
    ),
    "rms norm": (
        lambda x: layers.rms_norm(x, -1, 1e-6),
        lambda x: nn.rms_norm(x, (9,), eps=1e-6),
        (4, 9),
    ),
    "softmax": (lambda x: layers.softmax(x, 0), lambda x: x.softmax(0), (7, 3)),
    "log softmax": (lambda x: layers.log_softmax(x, 1), lambda x: x.log_softmax(1), (3, 7)),
    "cross entropy": (
        layers.cross_entropy,
        lambda x, y: nn.cross_entropy(x.mT, y, reduction="none"),
        (2, 3, 7),
        LABELS,
    ),
    **{
        f"max pool {size} {step} {added}": (
            lambda x, each=(size, step, added): max_pool(x, window((each[0],) * 2, *each[1:])),
            lambda x, each=(size, step, added): nn.max_pool2d(x, *each),
            np.arange(70, dtype=np.float32).reshape(1, 2, 7, 5) % 4,
        )
        for size, step, added in ((2, 2, 0), (3, 2, 1))
    },
    "short product": (products.dot_rows, lambda a, b: a @ b.mT, (2, 5, 2), (2, 3, 2)),
    "depthwise": convolution((2, 3, 5, 4), (6, 1, 3, 2), 3, padding=1),
}

PRODUCTS = {
    "linear": (products.linear, nn.linear, (2, 3, 11), (5, 11), (5,)),
    "linear of many rows": (products.linear, nn.linear, (300, 6), (2, 6)),
    "batched": (products.matmul, torch.matmul, (2, 1, 3, 7), (3, 7, 5)),
    "no terms": (products.matmul, torch.matmul, (2, 0), (0, 3)),
    "vectors": (products.matmul, torch.matmul, (9,), (9,)),
    "recurrence": (
        recurrence(products.linear, f.tanh, indexing.concatenate),
        recurrence(nn.linear, torch.tanh, torch.cat),
        (4, 2, 6),
        (6, 6),
    ),
    "attention": (
        lambda q, k, v: layers.attention(q, k, v, layers.causal_mask(q.builder, 5, 5)),
        lambda q, k, v: nn.scaled_dot_product_attention(q, k, v, is_causal=True),
        *[(2, 5, 6)] * 3,
    ),
    "convolution": convolution((2, 3, 5, 4), (2, 3, 3, 3), padding=1),
    "strided convolution": convolution((1, 2, 8, 7), (3, 2, 3, 2), stride=2),
    "far padding": convolution((2, 2, 6), (2, 2, 2), stride=3, padding=4, dilation=2),
    "grouped convolution": convolution((2, 4, 3, 3, 3), (6, 2, 2, 1, 2), 2),
    "transposed convolution": (
        lambda x, w: convolve_transposed(x, w, window((3, 3), 2, 1), (6, 4), 2),
        lambda x, w: nn.conv_transpose2d(x, w, None, 2, 1, 1, 2),
        (2, 4, 3, 2),
        (4, 3, 3, 3),
    ),
}
CASES = FUNCTIONS | PRODUCTS


def prepared(name, **options):
    """Return a case's program, its inputs, and what torch makes of them in float64."""
    ours, theirs, *given = CASES[name]
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=x).astype(np.float32) if isinstance(x, tuple) else x for x in given]
    tensors = [torch.tensor(array) for array in arrays]
    tensors = [x.double().requires_grad_() if x.is_floating_point() else x for x in tensors]
    result = theirs(*tensors)
    seed = rng.normal(size=result.shape).astype(np.float32)
    result.backward(torch.tensor(seed).double())
    expected = {str(n): x.grad.numpy() for n, x in enumerate(tensors) if x.grad is not None}
    expected = {"result": result.detach().numpy()} | {n: g for n, g in expected.items() if g.size}
    return *with_gradients(ours, arrays, seed, **options), expected
