"""The portable class gives the same bits on this processor and on an emulated one of another maker.

`make test-portable` sets PORTABLE=all, for every floating-point type and architecture. That run
also lists each instruction that ran, which finds what differs too rarely for a sample to show.
"""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from market.compute.program.graph import Graph, Node, Value
from market.compute.program.interpreter import Program
from market.compute.program.operators import OPERATORS, WITHOUT_GRADIENT
from market.compute.program.stand_ins import stand_in
from market.compute.program.tensors import vector
from node.worker.processor import cpu_fact
from node.worker.profiles import environment, portable_arithmetic
from tests.compute.training.optimizer_cases import OPTIMIZERS
from tests.worker.fingerprints import save_job
from tests.worker.harness import ROOT
from tests.worker.jobs import MODELS, architecture_job
from tests.worker.operator_cases import CASES

IS_WHOLE = os.environ.get("PORTABLE") == "all"
DTYPES = ("float32", "float64", "float16") if IS_WHOLE else ("float32",)
JOBS = {"resnet": "sgd", "wide": "adamw"}
if IS_WHOLE:
    JOBS = dict.fromkeys(MODELS, "adamw") | JOBS
OTHER_VENDOR = "EPYC" if cpu_fact("vendor_id") == "GenuineIntel" else "Haswell"
ESTIMATES = re.compile(rb" v?r(?:cp|sqrt)[ps]s ")


def fingerprints(jobs, emulator=(), **variables):
    command = [*emulator, sys.executable, "-m", "tests.worker.fingerprints", jobs, *DTYPES]
    done = subprocess.run(
        command, cwd=ROOT, env=environment("portable") | variables, capture_output=True, timeout=500
    )
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def test_every_listed_operator_has_a_case():
    assert {operator for operator, _ in CASES} == OPERATORS


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_operators_and_whole_tasks_give_the_same_bits_on_another_vendor(tmp_path):
    emulator = shutil.which("qemu-x86_64")
    assert emulator, "This test needs qemu-x86_64: sudo apt-get install qemu-user"
    jobs, listing = tmp_path / "jobs", tmp_path / "instructions"
    jobs.mkdir()
    for name, optimizer in JOBS.items():
        job = architecture_job(name, optimizer=optimizer)
        save_job(jobs / name, job.blobs, job.prepared.work, job.first)
    # numpy's own kernels are not part of the class, so no result may depend on them.
    plain_numpy = " ".join(np._core._multiarray_umath.__cpu_dispatch__)
    here = fingerprints(jobs, NPY_DISABLE_CPU_FEATURES=plain_numpy)
    logging = ("-d", "in_asm", "-D", listing) if IS_WHOLE else ()
    there = fingerprints(jobs, (emulator, "-cpu", OTHER_VENDOR, *logging))

    assert here["class"] == portable_arithmetic()
    assert here.keys() == there.keys() >= {f"job {name}" for name in JOBS}
    assert here.keys() >= {f"optimizer {name}" for name in OPTIMIZERS}
    assert [key for key in here if here[key] != there[key]] == []
    backward = {key.split()[0] for key in here if "float32 backward" in key}
    assert OPERATORS - backward == WITHOUT_GRADIENT
    if IS_WHOLE:
        instructions = listing.read_bytes()
        listing.unlink()
        assert instructions.count(b" vfmadd") > 0
        assert ESTIMATES.findall(instructions) == []


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("operator", "constants"),
    [("sqrt.default", {}), ("log.default", {}), ("logsumexp.default", {"dim": (0,)})]
    + [("pow.Tensor_Scalar", {"exponent": power}) for power in (0.5, 1.5)]
    + [("linalg_vector_norm.default", {"ord": power}) for power in (0.5, 1.5, 2.5)],
)
def test_a_stand_in_is_as_accurate_as_its_kernel(operator, constants, dtype):
    x = torch.linspace(0.01, 9, 100, dtype=getattr(torch, dtype), requires_grad=True)
    expected = getattr(torch.ops.aten, operator.split(".")[0])(x, *constants.values())
    arguments = {"self": Value(value=0), **constants}
    node = Node(operator=operator, arguments=arguments, shapes=(tuple(expected.shape),))
    graph = Graph.model_construct(
        batch=(), tensors=(vector("x", 100),), nodes=(node,), loss=Value(value=1)
    )
    (result,) = Program(graph, x.device)({}, {"x": x})
    found, wanted = ((y, *torch.autograd.grad(y.sum(), x)) for y in (result, expected))
    torch.testing.assert_close(found, wanted, rtol=32 * torch.finfo(x.dtype).eps, atol=0)


@pytest.mark.parametrize("reduction", [0, 1, 2])
def test_a_learned_target_gets_the_kernels_loss_and_gradients(reduction):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.rand(2, 50, dtype=torch.float64, generator=generator, requires_grad=True)
    kernel = torch.ops.aten.binary_cross_entropy.default
    losses = [
        function(x, y, reduction=reduction)
        for function in (stand_in("binary_cross_entropy", kernel, {})[0], kernel)
    ]
    found, wanted = ((loss, *torch.autograd.grad(loss.sum(), (x, y))) for loss in losses)
    torch.testing.assert_close(found, wanted)
