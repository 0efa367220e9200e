"""Compare a lowered graph with eager PyTorch: its results, its writes and its gradients."""

import torch
from torch.fx.node import map_aggregate

from market.compute.program.building.builder import Builder
from market.compute.program.building.gradients import gradients
from market.compute.program.building.tensor import finish, placeholder
from market.compute.program.checker import check
from market.compute.program.devices import open_machine
from node.poster.models.capture import spec_of, trace
from node.poster.models.functional import FunctionalWriter
from node.poster.models.graph import Part
from node.poster.models.lowering import lower, overload_of
from node.poster.models.lowering.draws import same_draws
from tests.poster.lowering.operator_cases import Numbers


def run_lowered(graph, tensors, seed=0):
    """Return the results, written tensors, gradients and draws, and the results' own gradients."""
    builder, generator = Builder(is_wide=True), torch.Generator().manual_seed(1)
    specs = (*graph.batch, *graph.tensors)
    inputs = {spec.name: placeholder(builder, spec.name, spec.dtype, spec.shape) for spec in specs}
    learning = {name: x.learning() for name, x in inputs.items() if tensors[name].requires_grad}
    lowered = lower(graph, builder, inputs | learning)
    seeds = {
        f"seed {n}": torch.randn(x.shape, generator=generator)
        for n, x in enumerate(lowered.results)
    }
    pairs = zip(lowered.results, seeds, strict=True)
    found = gradients(
        [(x, placeholder(builder, name, "float32", x.shape)) for x, name in pairs],
        list(learning.values()),
    )
    groups = {
        "result": dict(enumerate(lowered.results)),
        "written": lowered.written,
        "gradient": {name: x for name, x in zip(learning, found, strict=True) if x is not None},
        "draw": dict(enumerate(lowered.draws)),
    }
    program = finish({f"{g} {key}": x for g, each in groups.items() for key, x in each.items()})
    check(program)
    arrays = {name: x.detach().numpy().copy() for name, x in (tensors | seeds).items()}
    machine = open_machine()
    outputs = machine.load(program)(arrays | {".seed": torch.tensor(seed).numpy()})
    return {
        group: {key: torch.tensor(machine.get(outputs[f"{group} {key}"])) for key in each}
        for group, each in groups.items()
    }, list(seeds.values())


def assert_close(found, expected, what):
    expected = expected.detach().to_dense()
    if not expected.is_floating_point():
        expected = expected if expected.dtype == torch.bool else expected.long()
        torch.testing.assert_close(found, expected, msg=lambda text: f"{what}: {text}")
        return
    finite = expected[expected.isfinite()].abs()
    size = max(float(finite.quantile(0.9)), 0.1) if finite.numel() else 0
    torch.testing.assert_close(
        found,
        expected.float(),
        rtol=2e-5,
        atol=2e-5 * size,
        equal_nan=True,
        msg=lambda text: f"{what}: {text}",
    )


def compare(graph, tensors, run_eagerly):
    """`run_eagerly` returns a list of results, and may write to `tensors`."""
    found, seeds = run_lowered(graph, tensors)
    before = {name: x.detach().clone() for name, x in tensors.items()}
    learning = {name: x for name, x in tensors.items() if x.requires_grad}
    with same_draws(draw.numpy() for draw in found["draw"].values()):
        results = run_eagerly()
        pairs = [(x, seed.to(x)) for x, seed in zip(results, seeds, strict=True) if x.requires_grad]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))
    for number, expected in enumerate(results):
        assert_close(found["result"][number], expected, f"result {number}")
    for name, x in tensors.items():
        if name in found["written"]:
            assert_close(found["written"][name], x, name)
        else:
            torch.testing.assert_close(x.detach(), before[name], rtol=0, atol=0, equal_nan=True)
    for name, x in learning.items():
        zeros = torch.zeros(x.shape)
        expected = zeros if x.grad is None else x.grad
        assert_close(found["gradient"].get(name, zeros), expected, f"the gradient of {name}")


class Calling(torch.nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, x):
        results = self.function(x, *self.layers)
        return [results] if isinstance(results, torch.Tensor) else list(results)


def compare_module(module, x):
    traced = trace(module, {"x": x})
    compare(traced.part, {"x": x, **traced.tensors}, lambda: module(x))
    return traced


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
    variables = writer.call(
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
