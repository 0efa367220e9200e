"""Keep images with their channels last in memory, where a CPU convolves and pools faster.

Shapes stay as the graph states them, so only the rounding differs from the traced module's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from market.compute.program.graph import Operations, Value
from market.compute.program.operators import RANDOM, VIEWS
from market.compute.program.stand_ins import needs_channels_first

_CONVOLUTIONS = ("conv2d", "conv_transpose2d")
_RESHAPES = ("contiguous", "flatten", "reshape", "reshape_as", "view", "view_as")
"""The layout decides whether these copy."""
_MAY_NOT_COPY = ("alpha_dropout", "dropout", "feature_dropout", "to", "type_as")
_SAME_DRAWS = ("dropout", "feature_dropout", "feature_dropout_")


def suits_channels_last(graph: Operations) -> bool:
    """Whether the graph convolves images, and the layout changes no write or random draw."""
    owners = list(range(len(graph.batch) + len(graph.tensors)))
    """This gives, for each value, the first value that may share its memory."""
    reshaped: set[int] = set()
    for node in graph.nodes:
        name, first = node.name, node.arguments.get("self", node.arguments.get("input"))
        owner = owners[first.value] if isinstance(first, Value) else len(owners)
        is_write = name.endswith("_") and not name.startswith("_")
        draws_in_order = node.operator in RANDOM and name not in _SAME_DRAWS
        if (is_write and owner in reshaped) or (draws_in_order and len(node.shapes[0]) > 3):
            return False
        if name in _RESHAPES:
            reshaped.add(owner)
        is_alias = is_write or node.operator in VIEWS or name in _RESHAPES + _MAY_NOT_COPY
        owners += [owner if is_alias else len(owners)] * len(node.shapes)
    return any(node.name in _CONVOLUTIONS for node in graph.nodes)


def with_channels_last(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function to call for the operator `name` in a graph that suits the layout."""
    if name in _CONVOLUTIONS:
        return partial(_convolve, function)
    replacements: dict[str, Callable[..., Any]] = {
        # A mask is drawn in the order of memory.
        "dropout": partial(_with_channels_first, function, "input"),
        # With channels last, their backward passes can crash or fail.
        "group_norm": partial(_with_channels_first, function, "input"),
        "nll_loss_nd": partial(_with_channels_first, function, "self"),
        "view": lambda self, size: torch.reshape(self, size),
        "view_as": torch.ops.aten.reshape_as.default,
    }
    return replacements.get(name, function)


def _convolve(function: Callable[..., Any], input: object, **rest: object) -> Any:
    if isinstance(input, Tensor) and input.ndim == 4 and not needs_channels_first(**rest):
        input = input.to(memory_format=torch.channels_last)
    return function(input, **rest)


def _with_channels_first(function: Callable[..., Any], key: str, /, **arguments: object) -> Any:
    images = arguments.get(key)
    if isinstance(images, Tensor) and images.ndim > 2 and images.stride(1) == 1:
        arguments[key] = images.contiguous()
    return function(**arguments)
