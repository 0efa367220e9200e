"""Each operator that takes images gives the same numbers with their channels last."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.worker.fingerprints import compute
from tests.worker.harness import ROOT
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


THIN_SHORTCUTS = """
import torch
from market.compute.program.stand_ins import stand_in

torch.set_num_threads(1)
convolve, constants = stand_in("conv2d", torch.ops.aten.conv2d.default, {"stride": [2, 2]})
for channels in [*range(1, 8)] * 5:
    images = torch.randn(8, channels, 16, 16).to(memory_format=torch.channels_last)
    weight = torch.randn(16, channels, 1, 1, requires_grad=True)
    convolve(input=images.requires_grad_(), weight=weight, **constants).sum().backward()
"""


@pytest.mark.slow
def test_a_thin_strided_shortcut_does_not_crash_the_avx2_kernels():
    variables = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    command = [sys.executable, "-c", THIN_SHORTCUTS]
    assert subprocess.run(command, cwd=ROOT, env=variables, timeout=120).returncode == 0
