"""Every lowering rule gives PyTorch's values and gradients."""

import pytest
import torch
from torch.fx.node import map_aggregate

from market.base.errors import InputError
from node.poster.models.capture import spec_of
from node.poster.models.functional import FunctionalWriter, Variable, listed_name
from node.poster.models.graph import Part
from node.poster.models.lowering import OPERATORS, overload_of
from tests.poster.lowering.comparing import compare, run_lowered
from tests.poster.lowering.operator_cases import CASES, MASK, Numbers, X

WRITTEN_BY_CAPTURE = {"as_strided_scatter.default", "set_data.default"}
"""No module calls these. `test_writes.py` has their cases."""


def tensor_of(numbers, generator):
    if isinstance(numbers, torch.Tensor):
        return numbers.clone()
    chances = torch.rand(numbers.shape, generator=generator, dtype=torch.float64)
    x = numbers.low + chances * (numbers.high - numbers.low)
    x = x.floor() if numbers.is_whole or numbers.dtype != "float32" else x
    return x.to(getattr(torch, numbers.dtype)).requires_grad_(numbers.has_gradient)


def one_call(name, arguments):
    """Return the graph of one call, its inputs, and a function that makes the call eagerly."""
    operator, tensors, generator = overload_of(name), {}, torch.Generator().manual_seed(0)
    names = [entry.name for entry in operator._schema.arguments]

    def named(x):
        if not isinstance(x, Numbers | torch.Tensor):
            return x
        tensors[f"input {len(tensors)}"] = tensor_of(x, generator)
        return f"input {len(tensors) - 1}"

    def given(values):
        return {
            key: map_aggregate(x, lambda y: values.get(y, y) if isinstance(y, str) else y)
            for key, x in template.items()
        }

    def call(values):
        made = operator(**given(values))
        return [made] if isinstance(made, torch.Tensor) else list(made)

    def run_eagerly():
        return call({key: x.clone() if x.requires_grad else x for key, x in tensors.items()})

    template = {key: map_aggregate(x, named) for key, x in zip(names, arguments, strict=False)}
    specs = tuple(spec_of(*item) for item in tensors.items())
    writer, examples = FunctionalWriter(specs), {n: x.detach().clone() for n, x in tensors.items()}
    variables: list[Variable] = writer.call(
        operator,
        given(dict(zip(tensors, writer.inputs, strict=True))),
        dict(zip(writer.inputs, examples.values(), strict=True)),
        call(examples),
        grad=True,
    )
    outputs = {str(number): writer.read(each) for number, each in enumerate(variables)}
    written = {n: value for n, value in writer.written.items() if not tensors[n].requires_grad}
    part = Part(batch=specs, tensors=(), nodes=writer.nodes, written=written, outputs=outputs)
    return part, tensors, run_eagerly


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=[name for name, _ in CASES])
def test_a_rule_equals_its_operator(name, arguments):
    compare(*one_call(name, arguments))


def test_every_rule_has_a_case():
    assert {listed_name(overload_of(name)) for name, _ in CASES} == OPERATORS - WRITTEN_BY_CAPTURE


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"operator": "atan.default"}, "uses aten.atan.default, which miners do not run"),
        ({"arguments": {"twice": True}}, "aten.relu.default .* no argument twice"),
    ],
)
def test_an_unknown_operator_or_argument_is_named(change, fault):
    part, tensors, _ = one_call("relu.default", (X,))
    part = part.model_copy(update={"nodes": (part.nodes[0].model_copy(update=change),)})
    with pytest.raises(InputError, match=fault):
        run_lowered(part, tensors)


def test_a_result_whose_shape_depends_on_a_mask_is_refused():
    with pytest.raises(InputError, match=r"aten.index.Tensor .* depends on a mask"):
        run_lowered(*one_call("index.Tensor", (X, [MASK]))[:2])
