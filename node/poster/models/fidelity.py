"""Compare a job's program with its module in a plain training loop, and refuse one that differs.

Tracing silently drops or freezes what it cannot see: a custom backward pass, a gradient hook,
Python's random numbers, a counter. Both sides take the same steps from the same weights, with the
same random draws, so that rounding cannot add up and hide a real difference. Where narrow products
round too much to tell, a step is taken again with wide ones.
"""

import math
import time
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from blake3 import blake3
from torch import nn

from market.base.errors import InputError
from market.compute.program.building.randomness import SEED
from market.compute.program.devices import open_machine
from market.compute.program.machines.interface import Fixed, Loaded
from market.compute.program.tensors import Array, Arrays
from market.compute.training.batches import cut
from market.compute.training.means import LabelCounter
from market.compute.training.plan import MODEL_PREFIX, WeightLayout
from market.compute.training.steps import step_effort
from node.poster.models.capture import Captured, bytes_of, is_shared, named_tensors, to_array
from node.poster.models.compiling import LoweredStep
from node.poster.models.dataset import Dataset
from node.poster.models.graph import Graph
from node.poster.models.precision import (
    Errors,
    StepResult,
    compare,
    feature_counts,
    needs_wide,
    norm,
    usual_error,
)
from node.poster.models.python_state import check_nothing_is_carried, take_snapshot
from node.poster.models.rehearsal import torch_threads
from node.poster.models.watching import Watcher
from node.poster.usercode import user_errors

TOLERANCE = 1e-3
_TOLERANCE_OF_ONE_STEP = 0.1
"""Rounding can now and then put a ReLU on its other side, which changes one step's gradient."""
_FLIPS_WHEN_WIDE, _MOST_FLIPS = 0.125, 0.01
"""Among millions of ReLUs, some flip in every step, even with wide products. That may leave this
share of the narrow program's error, up to a limit. A real difference would leave all of it."""
_LEAST_STEPS, _MOST_STEPS = 2, 12
_EFFORT = 3 * 10**9
"""A small model takes as many steps as cost each side this much effort."""
_LOSS_SCALES = (1, 2**16)
"""Steps alternate between these scales. Large gradients expose a hook that only clips."""
_STEP_SIZE = 1e-3
_WORTH_THREADS_SECONDS = 0.1
_WATCHED_STEP = 1
"""The first step may still import libraries and fill caches."""


@dataclass(frozen=True)
class Faithful:
    """This holds the training step to send, once it has been shown to train like the module."""

    step: LoweredStep
    layout: WeightLayout
    plain_seconds: float
    """The module's own forward and backward passes took this long, on the best of its threads."""


class _PlainLoop:
    """This runs the module itself, in eager PyTorch."""

    def __init__(self, objective: nn.Module, threads: int) -> None:
        self._objective, self._threads = objective, threads
        self.weights = {n: w for n, w in objective.named_parameters() if w.requires_grad}
        self.seconds = math.inf
        self._is_large = False
        """Threads would only slow a small model down, so the first step has one."""

    def step(
        self,
        batch: Arrays,
        number: int,
        drawing: AbstractContextManager[object],
        watcher: Watcher | None = None,
    ) -> StepResult:
        columns, scale = [torch.tensor(array) for array in batch.values()], _loss_scale(number)
        self._objective.zero_grad()
        with (
            user_errors("A training step", "Check that the model trains in plain PyTorch."),
            torch.enable_grad(),
            torch_threads(self._threads if self._is_large else 1),
            drawing,
            watcher.watching() if watcher else nullcontext(),
        ):
            clock = time.perf_counter if self._is_large else time.thread_time
            start = clock()
            loss = self._objective(*columns)[0]
            if watcher:
                watcher.is_in_backward = True
            torch.autograd.backward(loss * scale, inputs=list(self.weights.values()))
            self.seconds = min(self.seconds, clock() - start)
        self._is_large |= self.seconds > _WORTH_THREADS_SECONDS
        gradients = {
            name: weight.grad.detach().to_dense().div_(scale).numpy()
            for name, weight in self.weights.items()
            if weight.grad is not None
        }
        self._objective.zero_grad()
        return StepResult(loss.item(), gradients, {})


class _ShippedLoop:
    """This runs the programs as miners do, and notes how far each step is from the module's."""

    def __init__(self, objective: nn.Module, captured: Captured, trainable: set[str]) -> None:
        self._objective, self._graph, self._trainable = objective, captured.graph, trainable
        # This refuses an oversized model before it is lowered.
        changing = layout_of(objective, self._graph, trainable).names
        self.tensors = {name: captured.arrays[name].copy() for name in changing}
        self._fixed = Fixed({n: a for n, a in captured.arrays.items() if n not in changing})
        self.narrow = LoweredStep(self._graph, trainable)
        self._layout = layout_of(objective, self._graph, self.narrow.learning or trainable)
        program = self.narrow.program(self._layout)
        effort = step_effort(program, self._fixed.arrays, self._layout)
        self.steps = min(max(_EFFORT // effort, _LEAST_STEPS), _MOST_STEPS)
        self._narrow = open_machine("cpu").load(program, self._fixed)
        self.narrow_errors: list[Errors] = []
        self.errors: list[Errors] = []
        """These are the same, but for the steps that were taken again with wide products."""

    @cached_property
    def wide(self) -> LoweredStep:
        return LoweredStep(self._graph, self._trainable, is_wide=True)

    @cached_property
    def _wide(self) -> Loaded:
        return open_machine("cpu").load(self.wide.program(self._layout), self._fixed)

    def drawing(self, batch: Arrays, number: int) -> AbstractContextManager[object]:
        """Return a context in which the module gets this step's random numbers."""
        torch.default_generator.manual_seed(number)
        return self.narrow.drawing({**self._fixed.arrays, **self._inputs(batch, number)})

    def _inputs(self, batch: Arrays, number: int) -> Arrays:
        return self.tensors | batch | {SEED: np.array(number)}

    def follow(self, batch: Arrays, number: int, expected: StepResult, features: set[int]) -> None:
        """Take the step that the module has just taken."""
        inputs = self._inputs(batch, number)
        found = StepResult.of(self._narrow, self._layout, inputs)
        if math.isfinite(expected.norm):
            self.narrow_errors.append(errors := compare(found, expected, features))
            if self._may_decide(errors, number) or not self._has_close_writes(found, number):
                found = StepResult.of(self._wide, self._layout, inputs)
                errors = compare(found, expected)
            self.errors.append(errors)
        elif not math.isfinite(found.norm) and _loss_scale(number) == 1:
            raise InputError(
                f"The gradient is not finite at step {number + 1}, in plain PyTorch too. Look for "
                "a division by zero, or a logarithm or square root of zero, in the model or loss."
            )
        with np.errstate(over="ignore"):
            self.tensors |= {n: a.astype(self.tensors[n].dtype) for n, a in found.written.items()}

    def _may_decide(self, errors: Errors, number: int) -> bool:
        """Whether a step's errors could get the model refused, so that it needs wide products.

        At least half of the steps must be within the tolerance.
        """
        if errors.loss > TOLERANCE or errors.gradient > _TOLERANCE_OF_ONE_STEP:
            return True
        lacking = (self.steps + 1) // 2 - sum(each.gradient <= TOLERANCE for each in self.errors)
        return errors.gradient > TOLERANCE and lacking > 0 and lacking >= self.steps - 1 - number

    def _has_close_writes(self, found: StepResult, number: int) -> bool:
        """Whether the buffers are close enough for the errors of any later steps to fit in too."""
        theirs = named_tensors(self._objective)
        tolerance = TOLERANCE if number == self.steps - 1 else TOLERANCE / 2
        return all(
            name in theirs and _is_close(ours, theirs[name].detach().numpy(), tolerance)
            for name, ours in found.written.items()
        )


def layout_of(objective: nn.Module, graph: Graph, trained: Collection[str]) -> WeightLayout:
    weights = tuple(spec for spec in graph.tensors if spec.name in trained)
    if not weights:
        raise InputError("The model uses no parameter with requires_grad. Unfreeze some.")
    changed = (graph.written.keys() & named_tensors(objective).keys()).difference(trained)
    return WeightLayout(
        weights=weights, buffers=tuple(s for s in graph.tensors if s.name in changed)
    )


def check_fidelity(
    objective: nn.Module,
    captured: Captured,
    counter: LabelCounter | None,
    dataset: Dataset,
    originals: Mapping[int, str],
    threads: int = 1,
) -> Faithful:
    """Return what to ship. A module that passes keeps its tensors' values.

    `originals` names, by `id`, the tensors that stand for a weight and do not follow it.
    """
    plain, watcher, graph = _PlainLoop(objective, threads), Watcher(originals), captured.graph
    shipped = _ShippedLoop(objective, captured, set(plain.weights))
    start = {
        name: torch.from_numpy(captured.arrays[name]) if name in captured.arrays else _copy(t)
        for name, t in named_tensors(objective).items()
    }
    shared = _digests_of_shared(objective)
    size, features = graph.batch[0].shape[0], feature_counts(dataset.source.columns)
    batches = list(cut(dataset.batch(shipped.steps * size), size))
    snapshots, learning = [], set[str]()
    for number, batch in enumerate(batches):
        (given,) = counter.with_totals([batch]) if counter else (batch,)
        watching = watcher if number == _WATCHED_STEP else None
        expected = plain.step(batch, number, shipped.drawing(given, number), watching)
        if number in (0, 1, shipped.steps - 1):
            snapshots.append(take_snapshot(objective))
        learning |= expected.gradients.keys()
        shipped.follow(given, number, expected, features)
        _update_both(plain, shipped, expected)
    _check_watched(watcher)
    ours = start | {name: torch.from_numpy(np.asarray(a)) for name, a in shipped.tensors.items()}
    changed = (
        name for name, now in _digests_of_shared(objective).items() if now != shared.get(name)
    )
    moved = next(changed, None) or _differing_tensor(objective, ours, graph.written)
    check_nothing_is_carried(objective, snapshots, lambda: plain.step(batches[0], 0, nullcontext()))
    _check_equal(objective, shipped, moved, watcher)
    with torch.no_grad():
        for name, tensor in named_tensors(objective).items():
            if name not in shared:
                tensor.copy_(start[name])
    step = shipped.wide if needs_wide(shipped.narrow_errors) else shipped.narrow
    # As in torch.optim, a weight that gets no gradient does not decay either.
    return Faithful(step, layout_of(objective, graph, learning), plain.seconds)


def _digests_of_shared(objective: nn.Module) -> dict[str, bytes]:
    """Hash the weights that have no copy, to show whether a step changes them."""
    shared = {name: each for name, each in objective.named_parameters() if is_shared(each)}
    return {name: blake3(bytes_of(to_array(name, each))).digest() for name, each in shared.items()}


def _update_both(plain: _PlainLoop, shipped: _ShippedLoop, expected: StepResult) -> None:
    if not math.isfinite(expected.norm):
        return
    for name, gradient in expected.gradients.items():
        change = torch.from_numpy(gradient).sign().mul_(_STEP_SIZE)
        plain.weights[name].detach().sub_(change)
        if name in shipped.tensors:
            shipped.tensors[name] -= change.numpy()


def _differing_tensor(
    objective: nn.Module, shipped: Mapping[str, torch.Tensor], written: Collection[str]
) -> str | None:
    """Return a weight or buffer that the steps left with another value in the module."""
    differing = []
    for name, tensor in named_tensors(objective).items():
        theirs, ours = tensor.detach(), shipped.get(name)
        if ours is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return name
        if theirs.is_sparse or is_shared(tensor):
            continue
        if torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True):
            continue
        if not (name in written and _is_close(ours.numpy(), theirs.numpy(), TOLERANCE)):
            differing.append(name)
    # One that the graph never writes is a cause, and the others may only follow from it.
    return min(differing, key=written.__contains__, default=None)


def _is_close(ours: Array, theirs: Array, tolerance: float) -> bool:
    if ours.shape != theirs.shape or theirs.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    with np.errstate(all="ignore"):
        return norm(ours - theirs) <= tolerance * norm(theirs) + 1e-6


def _check_watched(watcher: Watcher) -> None:
    if watcher.outside_value:
        raise InputError(
            f"The model or its loss reads {watcher.outside_value}. A job would keep one value for "
            "good. Remove that, or draw with torch and choose with torch.where, as in "
            "torch.where(torch.rand(()) < 0.1, x, layer(x))."
        )
    if watcher.original_tensor:
        raise InputError(
            f"The model, its loss or a hook reads {watcher.original_tensor} through another "
            "variable. A job trains a copy of that weight, which the variable does not follow. "
            "Read the parameter from self in forward, or make the loss an nn.Module that holds the "
            "model."
        )


def _check_equal(
    objective: nn.Module, shipped: _ShippedLoop, moved: str | None, watcher: Watcher
) -> None:
    found = [
        (math.inf, "the loss")
        if each.loss > TOLERANCE
        else (each.gradient, f"the gradient of {_key(each.weight)}")
        for each in shipped.errors
    ]
    largest, what = max(found, default=(0, ""))
    # Code that ran in the backward pass may change a gradient only a little.
    flips = 0 if watcher.backward_code else _FLIPS_WHEN_WIDE * usual_error(shipped.narrow_errors)
    usual, allowed = usual_error(shipped.errors), max(TOLERANCE, min(flips, _MOST_FLIPS))
    is_close = largest <= _TOLERANCE_OF_ONE_STEP and usual <= allowed
    if is_close and moved is None:
        return
    encoders = (each for each in objective.modules() if isinstance(each, nn.TransformerEncoder))
    if watcher.backward_code and not is_close and what != "the loss":
        fix = (
            f"Tracing drops the hook or autograd.Function{watcher.backward_code}. Write it with "
            "plain operators and detach(), or use the job's clip."
        )
    elif usual < flips and not moved:
        fix = (
            "Its values differ too much in size for a job's arithmetic. Bring its features to like "
            "sizes, as [data] normalize = true does."
        )
    elif not moved and any(each.use_nested_tensor and not each.training for each in encoders):
        fix = (
            "A frozen nn.TransformerEncoder in eval() gives zeros for padding, and a job's does "
            "not. Build it with enable_nested_tensor=False."
        )
    else:
        what = _key(moved) if moved else what
        fix = (
            "Change a weight or buffer only in place, as in self.mean.lerp_(new, 0.1). Do not seed "
            "torch in forward. If the module sets itself up in its first call, call it once first."
        )
    raise InputError(f"The exported model does not train like the module: {what} differs. {fix}")


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if is_shared(tensor) else tensor.clone()


def _loss_scale(number: int) -> int:
    return _LOSS_SCALES[number % len(_LOSS_SCALES)]


def _key(name: str) -> str:
    return repr(name.removeprefix(MODEL_PREFIX))
