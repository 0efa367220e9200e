"""Rewrite an operator that has no lowering rule in terms of ones that do.

Most of ATen is made of a few kernels, so taking operators apart here keeps the list of rules short.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

_SUM, _MEAN, _MAX = range(3)


def rewrite(node: fx.Node) -> fx.GraphModule | None:
    """Return a graph from `node.all_input_nodes` to its results, if its operator has a rule."""
    rule = rule_for(node.target) if isinstance(node.target, torch._ops.OpOverload) else None
    examples = [source.meta.get("val") for source in node.all_input_nodes]
    if rule is None or not all(isinstance(example, Tensor) for example in examples):
        return None

    def call(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(node.all_input_nodes, tensors, strict=True))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
        result = rule(*args, **kwargs)
        return [result] if isinstance(result, Tensor) else list(result)

    try:
        module: fx.GraphModule = make_fx(call, tracing_mode="fake", pre_dispatch=True)(*examples)
    except (RuntimeError, TypeError, AssertionError):
        return None  # The rule reads a tensor's values, or does not cover these arguments.
    module.graph.eliminate_dead_code()
    return None if any(part.op == "get_attr" for part in module.graph.nodes) else module


def rule_for(operator: Any) -> Callable[..., Any] | None:
    """Return a function that computes the operator from others."""
    name = str(operator).removeprefix("aten.").partition(".")[0]
    if name in _OWN_RULES:
        return _OWN_RULES[name]
    if operator._can_decompose():
        return partial(_decompose, operator)
    pure = _without_underscore(operator)
    if pure is None:
        return decomposition_table.get(operator)
    if torch.Tag.inplace_view in operator.tags:
        # Later calls read this one's result, so the first tensor may keep its shape.
        return lambda self, *args, **kwargs: pure(self, *args, **kwargs)
    return lambda self, *args, **kwargs: self.copy_(pure(self, *args, **kwargs))


def pure_form(operator: Any) -> Any:
    """Return the operator that computes what this one writes to its first argument, if it does."""
    return None if torch.Tag.inplace_view in operator.tags else _without_underscore(operator)


@cache
def _without_underscore(operator: Any) -> Any:
    def types(overload: Any) -> list[str]:
        return [str(entry.type) for entry in overload._schema.arguments]

    name = str(operator).removeprefix("aten.").partition(".")[0]
    if not name.endswith("_"):
        return None
    packet = getattr(torch.ops.aten, "normal_functional" if name == "normal_" else name[:-1], None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    same = (each for each in overloads if types(each) == types(operator))
    return next((each for each in same if not each._schema.is_mutable), None)


def _decompose(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():  # The tracer would put the operator together again.
        return operator.decompose(*args, **kwargs)


def _one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise TypeError("the shape would depend on the labels")
    return labels.new_zeros(*labels.shape, num_classes).scatter(-1, labels[..., None], 1)


def _bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = torch.unflatten(functional.linear(second, weight.flatten(0, 1)), -1, weight.shape[:2])
    product: Tensor = (halfway * first[..., None, :]).sum(-1)
    return product if bias is None else product + bias


def _distances(first: Tensor, second: Tensor, p: float = 2, _mode: object = None) -> Tensor:
    differences = first[..., :, None, :] - second[..., None, :, :]
    distances: Tensor = torch.linalg.vector_norm(differences, p, -1)
    return distances


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool,
    mode: int,
    _sparse: bool,
    scales: Tensor | None,
    has_last_offset: bool,
    padding: int | None,
) -> tuple[Tensor, ...]:
    """Pool each bag's embeddings. The other three results only stand in for the kernel's."""
    count = len(offsets) - has_last_offset
    starts = offsets.new_zeros(len(indices) + 1).index_add(0, offsets, torch.ones_like(offsets))
    bags = starts.cumsum(0)[:-1] - 1
    if padding is not None:
        bags = bags.masked_fill(
            indices == padding % len(weight), count
        )  # Padding goes to a spare bag.
    rows = functional.embedding(indices, weight, scale_grad_by_freq=scale_by_frequency)
    rows = rows if scales is None else rows * scales[:, None]
    reduction = {_SUM: "sum", _MEAN: "mean", _MAX: "amax"}[mode]
    pooled = rows.new_zeros(count + 1, rows.shape[1]).scatter_reduce(
        0, bags[:, None].expand_as(rows), rows, reduction, include_self=False
    )
    return pooled[:count], offsets, offsets, offsets


_OWN_RULES: dict[str, Callable[..., Any]] = {
    "bilinear": _bilinear,
    "cdist": _distances,
    "embedding_bag": _embedding_bag,
    "one_hot": _one_hot,
    "empty": lambda size, memory_format=None, **options: torch.zeros(size, **options),
    "empty_like": torch.zeros_like,
    "new_empty": Tensor.new_zeros,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "rsub": lambda self, other, alpha=1: torch.sub(other, self, alpha=alpha),
}
"""These cover the overloads with no lowering. ATen's own rules call arithmetic's `Scalar` ones."""
