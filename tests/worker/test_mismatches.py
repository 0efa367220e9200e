"""A graph whose shapes do not fit is refused or repeats bit for bit, and never ends a worker."""

import ctypes
import json
import subprocess
import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from itertools import product
from random import Random

import pytest
import torch

from market.base.errors import TaskError
from market.compute.program.graph import Graph, Node, Part, Value
from market.compute.program.interpreter import Program
from market.compute.program.tensors import TensorSpec
from node.blobs.store import BlobStore
from node.worker.calls import Run, WorkerCall
from node.worker.client import Worker, plan_launch
from node.worker.profiles import environment
from tests.worker.harness import ROOT
from tests.worker.jobs import architecture_job
from tests.worker.mutations import M_PERTURB, arguments_of, judge, other_shape
from tests.worker.operator_cases import real

LAYER = {"has_biases": False, "num_layers": 1, "dropout": 0.0, "train": True}
LAYER |= {"bidirectional": False, "batch_first": False}
NORM = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}
NORM |= {"cudnn_enabled": False}
FUSED = ("scaled_dot_product_attention", "lstm", "gru", "batch_norm", "conv2d", "max_pool2d")


def run(operator, arguments, *shapes):
    """Run one call, whose result is stated to have the `shapes`."""
    tensors = {}

    def refer(argument):
        if isinstance(argument, list):
            return tuple(map(refer, argument))
        if not torch.is_tensor(argument):
            return argument
        tensors[str(len(tensors))] = argument
        return Value(value=len(tensors) - 1)

    named = {key: refer(argument) for key, argument in arguments.items()}
    specs = tuple(TensorSpec.of(name, tensor.detach().numpy()) for name, tensor in tensors.items())
    node = Node(operator=operator, arguments=named, shapes=shapes)
    part = Part(batch=(), tensors=specs, nodes=(node,), outputs={"y": Value(value=len(specs))})
    return Program(part, torch.device("cpu")).run({}, tensors)


def test_attention_refuses_a_key_that_is_shorter_than_its_value():
    query, key, value = (torch.ones(1, 2, length, 16) for length in (8, 1, 8))
    arguments = {"query": query, "key": key, "value": value}
    with pytest.raises(
        TaskError, match=r"value has the shape \(1, 2, 8, 16\), where \(1, 2, 1, 16"
    ):
        run("scaled_dot_product_attention.default", arguments, (1, 2, 8, 16))


def test_an_lstm_refuses_a_short_cell_state():
    states, weights = [torch.ones(1, 64, 8), torch.ones(1, 1, 8)], [torch.ones(32, 8)] * 2
    arguments = {"input": torch.ones(5, 64, 8), "hx": states, "params": weights, **LAYER}
    with pytest.raises(TaskError, match=r"state has the shape \(1, 1, 8\), where \(1, 64, 8\)"):
        run("lstm.input", arguments, (5, 64, 8), (1, 64, 8), (1, 64, 8))


def test_batch_norm_refuses_statistics_that_its_backward_pass_would_read_past():
    statistics = {"running_mean": torch.ones(1).expand(64), "running_var": torch.ones(64)}
    with pytest.raises(TaskError, match="running_mean is not contiguous"):
        run("batch_norm.default", {"input": torch.ones(2, 64), **statistics, **NORM}, (2, 64))


def test_batch_norm_does_not_read_past_a_weight_that_is_expanded():
    images = torch.rand(3, 5, 5, 4).permute(0, 3, 1, 2).requires_grad_()
    statistics = {"running_mean": torch.zeros(4), "running_var": torch.ones(4)}
    weight = torch.tensor([2.0, 9, 9, 9])[:1].expand(4)
    arguments = {"input": images, **statistics, **NORM, "weight": weight}
    (result,) = run("batch_norm.default", arguments, (3, 4, 5, 5))
    result.backward(torch.ones_like(images))
    torch.testing.assert_close(images.grad, torch.full_like(images, 2), atol=1e-4, rtol=0)


def test_a_pool_is_refused_just_when_a_window_covers_only_padding():
    verdicts = Counter()
    for size, kernel, stride, dilation, rounds_up in product(
        range(1, 5), (1, 2, 3, 5), (1, 2, 3), (1, 2, 3, 5), (False, True)
    ):
        window = {"kernel_size": [kernel], "stride": [stride], "padding": [kernel // 2]}
        window |= {"dilation": [dilation], "ceil_mode": rounds_up}
        line = torch.ones(1, 1, size)
        if size + 2 * (kernel // 2) > dilation * (kernel - 1):
            expected = torch.max_pool1d(line, **window)
            verdicts[is_empty := bool(expected.isinf().any())] += 1
            with pytest.raises(TaskError, match="but padding") if is_empty else nullcontext():
                run("max_pool1d.default", {"self": line, **window}, expected.shape)
    assert min(verdicts[True], verdicts[False]) > 5


@pytest.mark.parametrize(
    ("operator", "window"),
    [
        ("conv2d.default", {"stride": [3, 2], "padding": [2, 9], "dilation": [1, 3]}),
        ("conv2d.padding", {"padding": "same", "dilation": [1, 9]}),
    ],
)
def test_a_convolution_with_windows_in_its_padding_is_still_computed(operator, window):
    generator = torch.Generator().manual_seed(0)
    images, weight = (torch.rand(s, generator=generator) for s in ((3, 17, 13, 3), (2, 17, 1, 2)))
    with warnings.catch_warnings(action="ignore"):
        expected = torch.conv2d(images.double(), weight.double(), **window).float()
    (found,) = run(operator, {"input": images, "weight": weight, **window}, expected.shape)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("operator", "shape"),
    [("conv2d.default", (3, 1, 13, 3)), ("conv_transpose2d.input", (3, 16, 11, 1))],
)
def test_a_strided_convolution_of_one_channel_does_not_depend_on_stray_memory(operator, shape):
    arguments, _ = arguments_of(operator, (real(*shape), real(16, 1, 3, 3), None, [1, 2]))
    try:
        assert judge(operator, arguments, True, "squares") == "repeated"
    finally:
        ctypes.CDLL(None).mallopt(M_PERTURB, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "count", "operators"),
    [("native", 2000, ()), ("native", 1500, FUSED), ("portable", 800, ())],
)
def test_every_operator_refuses_or_repeats_a_changed_call(profile, count, operators):
    command = [sys.executable, "-m", "tests.worker.mutations", profile, "0", str(count), *operators]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment(profile), timeout=280)
    *faults, outcomes = map(json.loads, lines.splitlines())
    assert faults == []
    assert min(outcomes["refused"], outcomes["repeated"]) > count // 5


def rewired(graph, draw):
    """Return the graph's JSON with one false shape, or one call that reads another value."""
    changed, shapes = json.loads(graph.model_dump_json()), graph.shapes()
    number = draw.randrange(len(graph.nodes))
    node, earlier = changed["nodes"][number], len(shapes)
    earlier -= sum(len(each.shapes) for each in graph.nodes[number:])
    atoms = [
        a
        for each in node["arguments"].values()
        for a in (each if isinstance(each, list) else [each])
    ]
    reads = [atom for atom in atoms if isinstance(atom, dict) and "value" in atom]
    match draw.randrange(6):
        case 0:
            spec = draw.choice(changed["batch"] + changed["tensors"])
            spec["shape"] = other_shape(spec["shape"], draw)
        case 1:
            changed["loss"]["value"] = draw.randrange(len(shapes) + 1)
        case 2 | 3 | 4 if reads:
            read = draw.choice(reads)
            alike = [n for n in range(earlier) if len(shapes[n]) == len(shapes[read["value"]])]
            read["value"] = draw.choice(alike)
        case _:
            node["shapes"][0] = other_shape(node["shapes"][0], draw)
    return json.dumps(changed).encode()


@pytest.mark.slow
async def test_a_rewired_training_graph_is_refused_or_repeats_in_another_heap(tmp_path):
    store, outcomes = BlobStore(tmp_path / "blobs"), Counter()
    launch = plan_launch(tmp_path, "cpu", 1 << 30, "native", sandbox=True)
    workers = [
        Worker(launch.model_copy(update={"folder": str(tmp_path / str(fill)), "heap_fill": fill}))
        for fill in (0x3C, 0xC1)
    ]

    async def train(worker, training, task):
        work = store.write(training.encode())
        call = WorkerCall(kind="training", work=work, action=Run(task=task, state=None))
        try:
            return (
                await worker.call(call, store, (work, *training.inputs, *task.inputs), 60)
            ).blobs
        except TaskError:
            return None

    try:
        for name in ("bidirectional", "transformer", "resnet"):
            job = architecture_job(name, round_steps=1)
            for blob in job.blobs.values():
                store.write(blob)
            graph, task = (
                Graph.decode(job.blobs[job.training.graph]),
                job.training.task(0, 0, job.first),
            )
            for seed in range(40):
                forged = job.training.model_copy(
                    update={"graph": store.write(rewired(graph, Random(seed)))}
                )
                first, second = [await train(worker, forged, task) for worker in workers]
                assert first == second, (name, seed)
                outcomes[bool(first)] += 1
    finally:
        for worker in workers:
            await worker.stop()
    assert min(outcomes[True], outcomes[False]) >= 10
