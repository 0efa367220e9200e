"""Compare a traced model's program with its module, and refuse one that differs.

Tracing silently drops custom backward passes, and freezes counters and Python's random numbers.
Both sides draw the same random numbers. Where narrow products round too much to tell, the pass is
made again with wide ones.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from market.base.errors import InputError
from market.compute.program.tensors import Array, Arrays
from market.compute.stages.two_way import HELD, named
from node.poster.models.capture import Traced, without_shortcuts
from node.poster.models.fidelity import TOLERANCE
from node.poster.models.precision import (
    StepResult,
    compare,
    feature_counts,
    needs_wide,
    norm,
)
from node.poster.models.python_state import check_nothing_is_carried, take_snapshot
from node.poster.models.watching import Watcher
from node.poster.stages.model.parts import LoweredPart, to_array, to_arrays
from node.poster.usercode import user_errors

_MOST_NARROW_ERROR = 0.01
"""A result that is wrong by more than this share calls for wide products."""
_FLIPS_WHEN_WIDE, _MOST_FLIPS = 0.125, 0.01
"""Rounding puts a few of many ReLUs on their other side, even with wide products. That may leave
this share of the narrow gradient's error, up to a limit. A real difference would leave it all."""


@dataclass(frozen=True)
class _Measured:
    values: list[Array]
    """These are the outputs, and then the buffers."""
    gradients: Arrays
    """These are the gradients of a random mix of the outputs."""

    def errors(self, expected: "_Measured") -> tuple[float, float]:
        """Return the largest relative error of a value, and that of the whole gradient."""
        if [each.shape for each in self.values] != [each.shape for each in expected.values]:
            return np.inf, np.inf
        pairs = zip(self.values, expected.values, strict=True)
        values = max((_error([ours], [theirs]) for ours, theirs in pairs), default=0)
        names, none = self.gradients | expected.gradients, np.zeros((), np.float32)
        ours, theirs = ([each.gradients.get(n, none) for n in names] for each in (self, expected))
        return values, _error(ours, theirs)


def check_trace(flat: nn.Module, traced: Traced, examples: Mapping[str, Tensor]) -> bool:
    """Return whether the model needs wide products.

    `flat` maps the `examples`, in order, to a list of tensors. Its buffers do not change.
    """
    leaves = dict(flat.named_parameters()) | {n: x for n, x in examples.items() if x.requires_grad}
    given, held = to_arrays(examples), to_arrays(traced.tensors)

    def run_eagerly(
        drawing: AbstractContextManager[None] | None = None,
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        buffers = {name: buffer.clone() for name, buffer in flat.named_buffers()}
        inputs = tuple(example.clone() for example in examples.values())
        torch.default_generator.manual_seed(0)
        fix = "Check that it runs in plain PyTorch on these inputs."
        with user_errors("Running the model", fix), without_shortcuts(), drawing or nullcontext():
            return torch.func.functional_call(flat, buffers, inputs), buffers

    def run_shipped(part: LoweredPart) -> _Measured:
        tape, totals = part.run(given, held), dict[str, Array]()
        buffers = to_arrays(dict(flat.named_buffers())) | named(HELD, tape.outputs)
        seeds = {name: _mix(name, shape) for name, shape in tape.differentiable.items()}
        found = tape.backward(
            seeds, lambda n: totals.setdefault(n, np.zeros_like(held[n], order="C"))
        )
        return _Measured([*tape.results.values(), *buffers.values()], totals | found)

    narrow = LoweredPart(traced.part, leaves, is_wide=False)
    outputs, buffers = run_eagerly(narrow.drawing(given, held))
    with user_errors("The backward pass", "Check that the model trains in plain PyTorch."):
        gradients = _eager_gradients(outputs, leaves)
    eager = _Measured(list(map(to_array, (*outputs, *buffers.values()))), gradients)
    (module,) = flat.children()
    first, watcher = take_snapshot(module), Watcher({})
    with watcher.watching():
        run_eagerly()
    if watcher.outside_value:
        raise InputError(
            f"The model reads {watcher.outside_value}. Its stages would keep one value for good. "
            "Pass it to forward in a tensor, or draw with torch and choose with torch.where."
        )
    check_nothing_is_carried(module, [first, take_snapshot(module)], run_eagerly)
    rounded = run_shipped(narrow)
    if max(errors := rounded.errors(eager)) > TOLERANCE:
        wide = run_shipped(LoweredPart(traced.part, leaves, is_wide=True)).errors(eager)
        flips = min(_FLIPS_WHEN_WIDE * errors[1], _MOST_FLIPS)
        if wide[0] > TOLERANCE or wide[1] > max(TOLERANCE, flips):
            raise InputError(
                "The exported model does not compute like the module. Remove any custom "
                "autograd.Function or backward hook, change buffers only in place, and scale "
                "features that differ in size by over 100,000 times."
            )
    steps = (StepResult(0, _finite_arrays(each.gradients), {}) for each in (rounded, eager))
    by_weight = compare(next(steps), next(steps), feature_counts(traced.part.batch))
    return errors[0] > _MOST_NARROW_ERROR or needs_wide([by_weight])


def _eager_gradients(outputs: list[Tensor], leaves: Mapping[str, Tensor]) -> Arrays:
    terms = [
        (each * torch.from_numpy(_mix(str(place), each.shape))).sum()
        for place, each in enumerate(outputs)
        if each.requires_grad
    ]
    found = torch.autograd.grad(terms, [*leaves.values()], allow_unused=True) if terms else ()
    pairs = zip(leaves, found, strict=False)
    return {name: to_array(each.to_dense()) for name, each in pairs if each is not None}


def _mix(output: str, shape: tuple[int, ...]) -> Array:
    """Return the weights of an output, whose name is its position."""
    return np.random.default_rng(int(output)).random(shape, np.float32)


def _error(found: list[Array], expected: list[Array]) -> float:
    pairs = [(_finite(ours), _finite(theirs)) for ours, theirs in zip(found, expected, strict=True)]
    wrong = norm(np.array([norm(np.asarray(ours - theirs)) for ours, theirs in pairs]))
    return wrong and wrong / (norm(np.array([norm(theirs) for _, theirs in pairs])) or 1e-12)


def _finite(array: Array) -> Array:
    return np.nan_to_num(array.astype(np.float32), nan=0, posinf=0, neginf=0)


def _finite_arrays(arrays: Arrays) -> Arrays:
    return {name: _finite(array) for name, array in arrays.items()}
