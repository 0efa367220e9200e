"""Each operator that takes images gives the same numbers with their channels last."""

from dataclasses import replace

import pytest
import torch

from tests.worker.fingerprints import compute
from tests.worker.operator_cases import CASES, IMAGE, Numbers

LEFT_AS_TRACED = ("alpha_dropout.default", "dropout_.default")


def frozen(arguments, is_image):
    def is_chosen(each):
        return isinstance(each, Numbers) and (each is IMAGE) == is_image

    return [replace(each, has_gradient=False) if is_chosen(each) else each for each in arguments]


@pytest.mark.parametrize("freeze", [None, "image", "weights"])
def test_the_layout_changes_only_rounding(freeze):
    cases = [case for case in CASES if IMAGE in case[1] and case[0] not in LEFT_AS_TRACED]
    assert len(cases) > 25
    for operator, arguments in cases:
        chosen = frozen(arguments, freeze == "image") if freeze else arguments
        turned, traced = (compute(operator, chosen, "float32", is_turned=t) for t in (True, False))
        torch.testing.assert_close(turned, traced, rtol=1e-3, atol=1e-3, msg=operator)
