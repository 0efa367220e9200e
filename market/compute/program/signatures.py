"""Checks a call's arguments where torch's kernel would trust them.

Most operators compare their tensors' shapes themselves. The fused layers leave that to the `nn`
modules that call them, so a crafted graph could make them read or write outside their tensors. A
result would then depend on stray memory, and an honest miner's would differ from its verifier's.
`tests/worker/mutations.py` looks for such calls among all the operators.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from market.compute.program.operators import CONVOLUTIONS, LOSSES, NORMS, TRANSPOSED_CONVOLUTIONS

_GATES = {"rnn_relu": 1, "rnn_tanh": 1, "gru": 3, "lstm": 4}
_WITH_VECTORS = {
    operator.partition(".")[0]
    for operator in NORMS | LOSSES | CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS
}

Arguments = Mapping[str, Any]
Expected = tuple[str, object, tuple[int, ...]]
"""An argument's name, the argument, and the shape that it must have."""


def with_checks(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function to call for the operator `name`. It raises `ValueError` at a mismatch."""
    if name in _WITH_VECTORS:
        function = partial(_with_plain_vectors, function)
    if (expect := _SIGNATURES.get(name)) is None:
        return function

    def checked(**arguments: object) -> Any:
        try:
            for key, argument, shape in expect(arguments):
                if (found := _shape(argument)) != shape:
                    raise ValueError(f"its {key} has the shape {found}, where {shape} would fit")
        except ValueError as error:
            raise ValueError(f"{name} got arguments that do not fit: {error}") from None
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"{name} got arguments that do not fit it") from None
        return function(**arguments)

    return checked


def _with_plain_vectors(function: Callable[..., Any], /, **arguments: object) -> Any:
    """Some kernels ignore the stride of a vector that has one number for each channel or class."""
    for key in ("weight", "bias"):
        if isinstance(vector := arguments.get(key), Tensor) and vector.ndim == 1:
            arguments[key] = vector.contiguous()
    return function(**arguments)


def _attention(arguments: Arguments) -> Iterator[Expected]:
    """The leading dimensions may broadcast, which torch checks."""
    query, key, value = (_shape(arguments[name]) for name in ("query", "key", "value"))
    if 0 in (*key[:-2], *value[:-2]):
        raise ValueError("its key or value has no heads")
    yield "key", arguments["key"], (*key[:-1], query[-1])
    yield "value", arguments["value"], (*value[:-2], key[-2], value[-1])


def _recurrent(kind: str, arguments: Arguments) -> Iterator[Expected]:
    """An LSTM projects its output if that is narrower than its cell."""
    shape, layers = _shape(arguments["input"]), arguments["num_layers"]
    yield "input", arguments["input"], (shape[0], shape[1], shape[2])
    rows, width = shape[0 if _flag(arguments, "batch_first") else 1], shape[2]
    directions = 1 + _flag(arguments, "bidirectional")
    states = _states(kind, arguments)
    output, cell = _shape(states[0])[-1], _shape(states[-1])[-1]
    for state, size in zip(states, (output, cell), strict=False):
        yield "state", state, (layers * directions, rows, size)
    gates = _GATES[kind] * cell
    others = [(gates, output), *[(gates,)] * 2 * _flag(arguments, "has_biases")]
    others += [(output, cell)] * (output != cell)
    weights, each = arguments["params"], 1 + len(others)
    if not isinstance(weights, list) or not weights or len(weights) != layers * directions * each:
        raise ValueError(f"it needs {each} weights for each layer and direction")
    for number, weight in enumerate(weights):
        reads = width if number < directions * each else directions * output
        yield f"weight {number}", weight, [(gates, reads), *others][number % each]


def _cell(kind: str, arguments: Arguments) -> Iterator[Expected]:
    shape, states = _shape(arguments["input"]), _states(kind, arguments)
    size = _shape(states[0])[-1]
    yield "input", arguments["input"], (shape[0], shape[1])
    yield from (("state", state, (shape[0], size)) for state in states)
    gates = _GATES[kind] * size
    yield "w_ih", arguments["w_ih"], (gates, shape[1])
    yield "w_hh", arguments["w_hh"], (gates, size)
    yield from _optional(arguments, ("b_ih", "b_hh"), (gates,))


def _batch_norm(arguments: Arguments) -> Iterator[Expected]:
    """Its backward pass reads the running statistics as if they had no gaps."""
    statistics, channels = ("running_mean", "running_var"), _shape(arguments["input"])[1]
    yield from _optional(arguments, ("weight", "bias", *statistics), (channels,))
    for name in statistics:
        if (tensor := arguments.get(name)) is not None and not tensor.is_contiguous():
            raise ValueError(f"its {name} is not contiguous")


def _max_pool(dimensions: int, arguments: Arguments) -> Iterator[Expected]:
    """A window that sees only padding has no maximum, so its gradient would land outside."""
    kernels = per_axis(arguments["kernel_size"], dimensions)
    strides = per_axis(arguments.get("stride") or kernels, dimensions)
    paddings = per_axis(arguments.get("padding", 0), dimensions)
    dilations = per_axis(arguments.get("dilation", 1), dimensions)
    rounds_up = _flag({"ceil_mode": False, **arguments}, "ceil_mode")
    sizes = _shape(arguments["self"])[-dimensions:]
    for size, kernel, stride, padding, dilation in zip(
        sizes, kernels, strides, paddings, dilations, strict=True
    ):
        # Rounding up adds a window only if it starts before the input's end.
        after = padding + rounds_up * (stride - 1)
        if has_empty_window(size, kernel, stride, (padding, after), dilation, before_end=True):
            raise ValueError("one of its windows covers nothing but padding")
    yield from ()


@lru_cache(maxsize=1024)
def has_empty_window(
    size: int,
    kernel: int,
    stride: int,
    padding: tuple[int, int],
    dilation: int,
    *,
    before_end: bool = False,
) -> bool:
    """Whether a window that slides along one axis ever misses every element of the input.

    With `before_end`, windows that start past the input's end do not count.
    """
    if min(kernel, stride, dilation) < 1:
        raise ValueError("a window's size, stride and dilation must be positive")
    reach = dilation * (kernel - 1)
    stop = size + padding[1] - reach
    if not (starts := range(-padding[0], min(stop, size) if before_end else stop, stride)):
        return False
    if starts[0] + reach < 0 or starts[-1] >= size:
        return True
    # Only taps that are further apart than the input is long can step over it.
    return dilation > size and any(start % dilation >= size for start in starts)


def per_axis(argument: object, dimensions: int) -> list[int]:
    """Spell out an argument that torch takes as one number, or as one for each axis."""
    numbers: list[Any] = argument if isinstance(argument, list) else [argument]
    if len(numbers) not in (1, dimensions) or not all(isinstance(n, int) for n in numbers):
        raise ValueError(f"a window needs one whole number, or {dimensions} of them")
    return numbers * (dimensions // len(numbers))


def _states(kind: str, arguments: Arguments) -> list[object]:
    states = arguments["hx"]
    if kind != "lstm":
        return [states]
    if not isinstance(states, list) or len(states) != 2:
        raise ValueError("it needs a hidden state and a cell state")
    return states


def _optional(
    arguments: Arguments, names: tuple[str, ...], shape: tuple[int, ...]
) -> Iterator[Expected]:
    return ((name, arguments[name], shape) for name in names if arguments.get(name) is not None)


def _flag(arguments: Arguments, name: str) -> bool:
    """torch would also take a number or a tensor, and might read it otherwise than this does."""
    if not isinstance(flag := arguments[name], bool):
        raise ValueError(f"its {name} is neither true nor false")
    return flag


def _shape(argument: object) -> tuple[int, ...]:
    if not isinstance(argument, Tensor):
        raise TypeError("not a tensor")
    return tuple(argument.shape)


_SIGNATURES: dict[str, Callable[[Arguments], Iterator[Expected]]] = {
    "scaled_dot_product_attention": _attention,
    "batch_norm": _batch_norm,
    **{f"max_pool{n}d": partial(_max_pool, n) for n in (1, 2, 3)},
    **{kind: partial(_recurrent, kind) for kind in _GATES},
    **{f"{kind}_cell": partial(_cell, kind) for kind in ("gru", "lstm")},
}
