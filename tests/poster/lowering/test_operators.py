"""Every lowering rule gives PyTorch's values and gradients."""

import pytest

from market.base.errors import InputError
from node.poster.models.functional import listed_name
from node.poster.models.lowering import OPERATORS, overload_of
from tests.poster.lowering.comparing import compare, one_call, run_lowered
from tests.poster.lowering.operator_cases import CASES, MASK, X

WRITTEN_BY_CAPTURE = {"as_strided_scatter.default", "set_data.default"}
"""No module calls these. `test_writes.py` has their cases."""


@pytest.mark.slow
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
