"""Compare a job's graph with its module in a plain training loop, and refuse one that differs.

Tracing silently drops or freezes what it cannot see: a custom backward pass, a gradient hook,
Python's random numbers, a counter. Both sides take the same steps from the same weights, so that
rounding cannot add up and hide a real difference.
"""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import median_low

import torch
from torch import Tensor, nn

from market.base.errors import InputError
from market.compute.program.effort import step_effort
from market.compute.program.interpreter import Program, seed_device, to_tensor, torch_errors
from market.compute.program.tensors import Arrays
from market.compute.training.batches import cut
from market.compute.training.means import LabelCounter
from market.compute.training.plan import MODEL_PREFIX, Means
from node.poster.models.capture import Captured, named_tensors
from node.poster.models.dataset import Dataset
from node.poster.models.python_state import check_nothing_is_carried, take_snapshot
from node.poster.models.watching import Watcher
from node.poster.usercode import user_errors

TOLERANCE = 1e-3
CPU = torch.device("cpu")
_TOLERANCE_OF_ONE_STEP = 0.1
"""Rounding can now and then put a ReLU on its other side, which changes one step's gradient."""
_SMALL_GRADIENT = 0.01
"""A weight's gradient is compared as if it had at least this share of the whole one's norm."""
_LEAST_STEPS, _MOST_STEPS = 2, 12
_EFFORT = 3 * 10**9
"""A small model takes as many steps as cost each side this much effort."""
_LOSS_SCALES = (1, 2**16)
"""Steps alternate between these scales. Large gradients expose a hook that only clips."""
_STEP_SIZE = 1e-3
_WATCHED_STEP = 1
"""The first step may still import libraries and fill caches."""


@dataclass(frozen=True)
class _StepResult:
    loss: float
    gradients: dict[str, Tensor]
    """Only the weights that the loss reaches have a gradient here."""

    @property
    def norm(self) -> float:
        return math.hypot(*map(_norm, self.gradients.values()))


class _PlainLoop:
    """This runs the module itself, in eager PyTorch."""

    def __init__(self, objective: nn.Module) -> None:
        self._objective = objective
        self.weights = {n: w for n, w in objective.named_parameters() if w.requires_grad}

    def step(self, batch: Arrays, number: int, watcher: Watcher | None = None) -> _StepResult:
        columns = [torch.tensor(array) for array in batch.values()]
        self._objective.zero_grad()
        seed_device(CPU, number)
        with (
            user_errors("A training step", "Check that the model trains in plain PyTorch."),
            torch.enable_grad(),
            watcher.watching() if watcher else nullcontext(),
        ):
            loss = self._objective(*columns)[0]
            if watcher:
                watcher.is_in_backward = True
            torch.autograd.backward(loss * _loss_scale(number), inputs=list(self.weights.values()))
        gradients = {n: w.grad.to_dense() for n, w in self.weights.items() if w.grad is not None}
        self._objective.zero_grad()
        return _StepResult(loss.item(), gradients)


class _ShippedLoop:
    """This runs the graph as miners do."""

    def __init__(self, captured: Captured, means: Means | None, trained: set[str]) -> None:
        self.tensors = {name: to_tensor(array, CPU) for name, array in captured.arrays.items()}
        self.weights = {n: t.requires_grad_() for n, t in self.tensors.items() if n in trained}
        self._program = Program(captured.graph, CPU, as_traced=True)
        self._counter = LabelCounter(means.counter, captured.arrays, CPU) if means else None

    def step(self, batch: Arrays, number: int) -> _StepResult:
        if self._counter:
            (batch,) = self._counter.with_totals([batch])
        seed_device(CPU, number)
        with torch.enable_grad(), torch_errors("the backward pass"):
            loss = self._program(batch, self.tensors)[0]
            weights = list(self.weights.values())
            found = torch.autograd.grad(loss * _loss_scale(number), weights, allow_unused=True)
        pairs = zip(self.weights, found, strict=True)
        return _StepResult(loss.item(), {n: g.to_dense() for n, g in pairs if g is not None})


def check_fidelity(
    objective: nn.Module,
    captured: Captured,
    means: Means | None,
    dataset: Dataset,
    originals: Mapping[int, str],
) -> set[str]:
    """Return the weights that get a gradient. A module that passes keeps its tensors' values.

    `originals` names, by `id`, the tensors that stand for a weight and do not follow it.
    """
    plain, watcher = _PlainLoop(objective), Watcher(originals)
    shipped = _ShippedLoop(captured, means, set(plain.weights))
    start = {
        name: torch.from_numpy(captured.arrays[name]) if name in captured.arrays else t.clone()
        for name, t in named_tensors(objective).items()
    }
    size = captured.graph.batch[0].shape[0]
    steps = min(
        max(_EFFORT // step_effort(captured.graph, plain.weights), _LEAST_STEPS), _MOST_STEPS
    )
    batches = list(cut(dataset.batch(steps * size), size))
    snapshots, errors, learning = [], [], set[str]()
    for number, batch in enumerate(batches):
        expected = plain.step(batch, number, watcher if number == _WATCHED_STEP else None)
        if number in (0, 1, steps - 1):
            snapshots.append(take_snapshot(objective))
        learning |= expected.gradients.keys()
        errors += _take_both_steps(plain, expected, shipped, batch, number)
    _check_watched(watcher)
    moved = _differing_tensor(objective, shipped.tensors, start, captured.written)
    check_nothing_is_carried(objective, snapshots, lambda: plain.step(batches[0], 0))
    _check_equal(objective, errors, moved, watcher)
    with torch.no_grad():
        for name, tensor in named_tensors(objective).items():
            tensor.copy_(start[name])
    return learning


def _take_both_steps(
    plain: _PlainLoop, expected: _StepResult, shipped: _ShippedLoop, batch: Arrays, number: int
) -> list[tuple[float, str]]:
    """Step the graph and update both sides. Return the largest error, if PyTorch's is finite."""
    found = shipped.step(batch, number)
    if not math.isfinite(expected.norm):
        if not math.isfinite(found.norm) and _loss_scale(number) == 1:
            raise InputError(
                f"The gradient is not finite at step {number + 1}, in plain PyTorch too. Look for "
                "a division by zero, or a logarithm or square root of zero, in the model or loss."
            )
        return []
    error = _largest_error(found, expected)
    with torch.no_grad():
        for name, gradient in expected.gradients.items():
            change = gradient.sign().mul_(_STEP_SIZE)
            for weights in (plain.weights, shipped.weights):
                if name in weights:
                    weights[name].sub_(change)
    return [error]


def _largest_error(found: _StepResult, expected: _StepResult) -> tuple[float, str]:
    # PyTorch's mean over no labels is NaN, and a job's is zero. Neither has a gradient.
    if math.isfinite(expected.loss) and not math.isclose(
        found.loss, expected.loss, rel_tol=TOLERANCE, abs_tol=1e-5
    ):
        return math.inf, "the loss"
    floor, none = max(_SMALL_GRADIENT * expected.norm, 1e-12), torch.zeros(())
    errors = []
    for name in found.gradients | expected.gradients:
        ours, theirs = found.gradients.get(name, none), expected.gradients.get(name, none)
        error = _norm(ours - theirs) / max(_norm(theirs), floor)
        errors.append((math.inf if math.isnan(error) else error, f"the gradient of {_key(name)}"))
    return max(errors, default=(0, ""))


def _differing_tensor(
    objective: nn.Module,
    shipped: dict[str, Tensor],
    start: dict[str, Tensor],
    written: frozenset[str],
) -> str | None:
    """Return a weight or buffer that the steps left with another value in the module."""
    differing = []
    for name, tensor in named_tensors(objective).items():
        theirs, ours = tensor.detach(), shipped.get(name, start.get(name))
        if ours is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return name
        if theirs.is_sparse or torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True):
            continue
        is_rounded = name in written and theirs.is_floating_point()
        if not (is_rounded and _norm(ours - theirs) <= TOLERANCE * _norm(theirs) + 1e-6):
            differing.append(name)
    # One that the graph never writes is a cause, and the others may only follow from it.
    return min(differing, key=written.__contains__, default=None)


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
    objective: nn.Module, errors: list[tuple[float, str]], moved: str | None, watcher: Watcher
) -> None:
    largest, what = max(errors, default=(0, ""))
    usual = median_low([error for error, _ in errors] or [0])
    is_close = largest <= _TOLERANCE_OF_ONE_STEP and usual <= TOLERANCE
    if is_close and moved is None:
        return
    encoders = (each for each in objective.modules() if isinstance(each, nn.TransformerEncoder))
    if watcher.backward_code and not is_close and what != "the loss":
        fix = (
            f"Tracing drops the hook or autograd.Function{watcher.backward_code}. Write it with "
            "plain operators and detach(), or use the job's clip."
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


def _loss_scale(number: int) -> int:
    return _LOSS_SCALES[number % len(_LOSS_SCALES)]


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach()))


def _key(name: str) -> str:
    return repr(name.removeprefix(MODEL_PREFIX))
