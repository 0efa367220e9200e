"""Trace a long job again for a part of its batch, so that a rig's ranks can share its steps.

Ordinary miners never run that program. It is left out unless its parts add up to the whole batch.
"""

import numpy as np

from market.base.blobs import WriteBlob
from market.base.errors import InputError
from market.compute.program import cost
from market.compute.program.building.randomness import SEED
from market.compute.program.devices import open_machine
from market.compute.program.encoding import encode_program
from market.compute.program.primitives import Program
from market.compute.program.tensors import Array, Arrays
from market.compute.training.batches import cut
from market.compute.training.columns import IGNORED_LABEL, LABEL
from market.compute.training.frozen import write_frozen
from market.compute.training.parts import common_effort, is_affordable
from market.compute.training.plan import Parted, Training, WeightLayout
from market.compute.training.steps import step_effort
from market.protocol.rigs import Pace, Split
from node.poster.models.capture import capture, named_tensors
from node.poster.models.compiling import LoweredStep
from node.poster.models.dataset import Dataset
from node.poster.models.editing import without_dropout
from node.poster.models.fidelity import TOLERANCE
from node.poster.models.objective import Objective
from node.poster.models.precision import StepResult, norm

MOST_PARTS = 8
MOST_PREPARING = 0.01
"""Preparing the parts may take this share of one shard's work. A shorter job is not worth it."""
_MOST_WASTE = 0.15
"""Each part pays again for dispatch and a pass over the weights. That may add this share."""
_LEAST_GAIN = 1.3
_CORE_SPEED = 100 * 10**9
_PREPARING_A_NODE = 15_000_000
"""Tracing, lowering and loading take this much effort for each node of the program."""
_CHECKED_STEPS = 3
_PASSES_OVER_A_WEIGHT = 6
"""Each part turns the weights into digits, packs them, and scales and adds their gradients."""


def write_parted(
    objective: Objective,
    dataset: Dataset,
    whole: LoweredStep,
    arrays: Arrays,
    training: Training,
    write: WriteBlob,
) -> Parted | None:
    """Write the program for a part, if one is worthwhile. `objective` must be in training mode.

    `arrays` holds the tensors that `whole` reads.
    """
    batch, layout = dataset.batch(training.batch_size), training.layout
    count = _count_parts(whole.program(layout), training)
    if count is None or _is_entangled(dataset, training):
        return None
    batches = list(cut(batch, training.batch_size // count))
    try:
        part = capture(objective, batches[0])
        is_written = not part.graph.written.keys().isdisjoint(named_tensors(objective))
        if is_written or not layout.names <= part.arrays.keys():
            return None
        step = LoweredStep(part.graph, layout.names, is_wide=whole.is_wide)
        program = step.program(layout)
    except InputError:
        return None
    paid = step_effort(whole.program(layout), training.frozen_names, layout)
    effort = step_effort(program, part.arrays.keys() - layout.names, layout)
    if not is_affordable(paid, effort, count, layout):
        return None
    expected = _gradient(whole, arrays, layout, [batch])
    if not norm(_gradient(step, part.arrays, layout, batches) - expected) < TOLERANCE * norm(
        expected
    ):
        return None
    # Reuse the job's frozen weights, and write the constants that follow the batch's shape.
    frozen = tuple(each for each in training.frozen if part.arrays.keys() >= set(each.names))
    known = layout.names.union(*(each.names for each in frozen))
    if rest := {name: array for name, array in part.arrays.items() if name not in known}:
        frozen += write_frozen(rest, write)
    return Parted(parts=count, graph=write(encode_program(program)), frozen=frozen)


def _count_parts(program: Program, training: Training) -> int | None:
    """Return the most parts that pay off. Only counts decide, so every machine agrees."""
    parameters, nodes = training.layout.parameters, len(program.nodes)
    whole = step_effort(program, training.frozen_names, training.layout)
    preparing = _PREPARING_A_NODE * nodes + _CHECKED_STEPS * whole
    if training.accumulate > 1 or preparing > MOST_PREPARING * training.steps * whole:
        return None
    common = common_effort(training.layout)
    frozen = sum(program.inputs[name].size for name in training.frozen_names & {*program.inputs})
    repeated = cost.NODE * nodes + cost.ELEMENT * (_PASSES_OVER_A_WEIGHT * parameters + frozen)
    for count in range(MOST_PARTS, 1, -1):
        waste = (count - 1) * repeated
        if training.batch_size % count == 0 and waste <= _MOST_WASTE * whole:
            split = Split(
                parts=count,
                part_effort=(whole - common + waste) // count,
                common_effort=common,
                whole_effort=whole,
                size=4 * parameters,
                is_optional=True,
            )
            speed = Pace(ranks=count, speed=_CORE_SPEED).speed_on(split)
            return count if speed >= _LEAST_GAIN * _CORE_SPEED else None
    return None


def _is_entangled(dataset: Dataset, training: Training) -> bool:
    """Whether rows affect each other, through batch statistics or a count of scored labels."""
    labels = dataset.extremes.get(LABEL)
    has_ignored = labels is not None and labels.min() <= IGNORED_LABEL
    return bool(training.layout.buffers or training.means or has_ignored)


def _gradient(
    step: LoweredStep, arrays: Arrays, layout: WeightLayout, batches: list[Arrays]
) -> Array:
    """Return the mean gradient of `batches`. Dropout is off, as each part draws its own masks."""
    if (graph := without_dropout(step.graph)) != step.graph:
        step = LoweredStep(graph, layout.names, is_wide=step.is_wide)
    program = open_machine("cpu").load(step.program(layout))
    total = np.zeros(layout.parameters, np.float32)
    for batch in batches:
        found = StepResult.of(program, layout, arrays | batch | {SEED: np.array(0)})
        total += np.concatenate([each.reshape(-1) for each in found.gradients.values()])
    return total / len(batches)
