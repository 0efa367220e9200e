"""Measure a step against a reference, and decide whether a model needs wide products.

A narrow product rounds each factor to 14 bits of its row's largest element. That suits a model
whose values are of like size, and loses a feature of 0.01 that lies beside one of 100,000.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from market.compute.program.machines.interface import Loaded
from market.compute.program.tensors import Array, Arrays, TensorSpec
from market.compute.training.plan import WeightLayout
from market.compute.training.programs import LOSS, gradient_name

MOST_NARROW_ERROR = 0.1
"""A narrow program's loss, gradients and features may usually be wrong by this share."""
_SMALL_GRADIENT = 0.01
"""A weight's gradient is compared as if it had at least this share of the whole one's norm."""
_SMALL_LOSS = 0.01


@dataclass(frozen=True)
class StepResult:
    loss: float
    gradients: Arrays
    """Only the weights that the loss reaches have a gradient here."""
    written: Arrays
    """A program's step gives these tensors new values."""

    @classmethod
    def of(cls, program: Loaded, layout: WeightLayout, inputs: Arrays) -> "StepResult":
        """Take a step on a processor's machine."""
        found = program(inputs)
        gradients = {spec.name: found.pop(gradient_name(spec.name)) for spec in layout.weights}
        return cls(float(found.pop(LOSS)), gradients, found)

    @property
    def norm(self) -> float:
        return math.hypot(*map(norm, self.gradients.values()))


@dataclass(frozen=True)
class Errors:
    """These are a step's errors, each as a share of the reference's size."""

    loss: float
    gradient: float
    """This is the largest error in one weight's gradient."""
    weight: str
    features: Arrays
    """Each matrix that may read the data's own numbers has an error for each of its columns."""


def feature_counts(columns: Iterable[TensorSpec]) -> set[int]:
    """Return how many numbers lie side by side in each column of the data that has several."""
    return {spec.shape[-1] for spec in columns if spec.shape}


def compare(found: StepResult, expected: StepResult, features: Collection[int] = ()) -> Errors:
    # PyTorch's mean over no labels is NaN, and a job's is zero. Neither has a gradient.
    loss = abs(found.loss - expected.loss) / max(abs(expected.loss), _SMALL_LOSS)
    loss = _known(loss) if math.isfinite(expected.loss) else 0
    floor, none = max(_SMALL_GRADIENT * expected.norm, 1e-12), np.zeros((), np.float32)
    errors, columns = [], {}
    for name in found.gradients | expected.gradients:
        theirs = expected.gradients.get(name, none)
        with np.errstate(all="ignore"):
            wrong, size = found.gradients.get(name, none) - theirs, norm(theirs)
            errors.append((_known(norm(wrong) / max(size, floor)), name))
            if theirs.ndim == 2 and theirs.shape[1] in features and size >= floor:
                sizes = np.abs(theirs).max(0)
                columns[name] = np.where(sizes > 0, np.abs(wrong).max(0) / sizes, 0)
    largest, weight = max(errors, default=(0, ""))
    return Errors(loss, largest, weight, columns)


def usual_error(steps: Iterable[Errors]) -> float:
    """Return the median, since rounding can put a ReLU on its other side in any one step."""
    return median_low([max(each.loss, each.gradient) for each in steps] or [0])


def needs_wide(steps: Collection[Errors]) -> bool:
    """Whether the errors of a narrow program's steps would change what a job learns."""
    worst = usual_error(steps)
    for name in {name for each in steps for name in each.features}:
        rows = [each.features[name] for each in steps if name in each.features]
        worst = max(worst, float(np.quantile(rows, 0.5, axis=0, method="lower").max()))
    return worst > MOST_NARROW_ERROR


def norm(array: Array) -> float:
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def _known(error: float) -> float:
    return math.inf if math.isnan(error) else error
