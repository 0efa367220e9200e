"""Trace a long job again for a part of its batch, so that a rig's ranks can share its steps.

Ordinary miners never run that graph. It is left out unless its parts add up to the whole batch.
"""

import torch
from torch import Tensor, nn

from market.base.blobs import WriteBlob
from market.base.errors import InputError, TaskError
from market.compute.program import effort
from market.compute.program.graph import Graph, Node
from market.compute.program.interpreter import Program, seed_device, to_tensor, torch_errors
from market.compute.program.operators import RECURRENT
from market.compute.program.tensors import Arrays
from market.compute.training.batches import cut
from market.compute.training.columns import IGNORED_LABEL, LABEL
from market.compute.training.frozen import write_frozen
from market.compute.training.parts import common_effort, is_affordable
from market.compute.training.plan import Parted, Training, WeightLayout
from market.compute.training.trainer import gradient_pieces
from market.protocol.rigs import Pace, Split
from node.poster.models.capture import Captured, capture
from node.poster.models.dataset import Dataset
from node.poster.models.editing import without_dropout
from node.poster.models.fidelity import CPU, TOLERANCE

MOST_PARTS = 8
MOST_PREPARING = 0.01
"""Preparing the parts may take this share of one shard's work. A shorter job is not worth it."""
_MOST_WASTE = 0.15
"""Each part pays again for dispatch and a pass over the weights. That may add this share."""
_LEAST_GAIN = 1.3
_CORE_SPEED = 100 * 10**9
_TRACE = 150_000_000
"""Tracing one call takes this much effort."""
_CHECKED_STEPS = 3


def write_parted(
    objective: nn.Module, dataset: Dataset, whole: Captured, training: Training, write: WriteBlob
) -> Parted | None:
    """Write the graph for a part, if one is worthwhile. `objective` must be in training mode."""
    count = _count_parts(whole.graph, training)
    if count is None or _is_entangled(dataset, training):
        return None
    batch, layout = dataset.batch(training.batch_size), training.layout
    batches = list(cut(batch, training.batch_size // count))
    try:
        part = capture(objective, batches[0])
        efforts = [effort.step_effort(each.graph, layout.names) for each in (whole, part)]
        is_same_model = not part.written and layout.names <= part.arrays.keys()
        if not (is_same_model and is_affordable(efforts[0], efforts[1], count, layout)):
            return None
        expected, found = _gradient(whole, layout, [batch]), _gradient(part, layout, batches)
    except (InputError, TaskError):
        return None
    if not (found - expected).norm() < TOLERANCE * expected.norm():
        return None
    # Reuse the job's frozen weights, and write the constants that follow the batch's shape.
    frozen = tuple(each for each in training.frozen if part.arrays.keys() >= set(each.names))
    known = layout.names.union(*(each.names for each in frozen))
    if rest := {name: array for name, array in part.arrays.items() if name not in known}:
        frozen += (write_frozen(rest, write),)
    return Parted(parts=count, graph=write(part.graph.encode()), frozen=frozen)


def _count_parts(graph: Graph, training: Training) -> int | None:
    """Return the most parts that pay off. Only counts decide, so every machine agrees."""
    parameters, calls = training.layout.parameters, sum(map(_calls, graph.nodes))
    whole = effort.step_effort(graph, training.layout.names)
    preparing = _TRACE * calls + _CHECKED_STEPS * whole
    if training.accumulate > 1 or preparing > MOST_PREPARING * training.steps * whole:
        return None
    common = common_effort(training.layout)
    passed_over = parameters + sum(spec.size for spec in graph.tensors)
    repeated = effort.PASSES * (effort.CALL * calls + effort.ELEMENT * passed_over)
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


def _calls(node: Node) -> int:
    """Count a node's calls. A recurrent layer makes one for each weight at each time step."""
    weights = node.arguments.get("params")
    if node.operator in RECURRENT and isinstance(weights, tuple):
        return len(weights) * node.shapes[0][bool(node.arguments["batch_first"])]
    return 1


def _is_entangled(dataset: Dataset, training: Training) -> bool:
    """Whether rows affect each other, through batch statistics or a count of scored labels."""
    labels = dataset.extremes.get(LABEL)
    has_ignored = labels is not None and labels.min() <= IGNORED_LABEL
    return bool(training.layout.buffers or training.means or has_ignored)


def _gradient(captured: Captured, layout: WeightLayout, batches: list[Arrays]) -> Tensor:
    """Return the mean gradient of `batches`. Dropout is off, as each part draws its own masks."""
    program = Program(without_dropout(captured.graph), CPU)
    tensors = {name: to_tensor(array, CPU) for name, array in captured.arrays.items()}
    weights = [tensors[spec.name].requires_grad_() for spec in layout.weights]
    total = torch.zeros(layout.parameters)
    for batch in batches:
        seed_device(CPU, 0)
        with torch_errors("the backward pass"):
            total += torch.cat(gradient_pieces(program(batch, tensors)[0], weights))
    return total / len(batches)
