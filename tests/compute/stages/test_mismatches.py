"""Seeded lies about shapes in calls, states and works, and states that are forged but well formed.

Each must be refused with a `TaskError`, or answered as a replay answers it and at the price that
was stated. Any other error would be taken for the machine's fault.
"""

import base64
import random
import zlib

import numpy as np
import pytest

from market.base.errors import TaskError
from market.compute.program.encoding import decode_program
from market.compute.program.primitives import Program
from market.compute.stages.calls import Backward, StageCall, StageState
from market.compute.stages.frames import read_frame, write_frame
from market.compute.stages.segments import to_text
from market.compute.stages.work import StageWork
from tests.compute.stages.test_runner import (
    Job,
    X,
    any_call,
    call,
    forward,
    language_calls,
    layers,
    outcome,
)

pytestmark = pytest.mark.slow
DTYPES = ("float32", "int64", "bool", "uint8")
VALUES = (0, 1, -1, 1e30, 1e-40, np.inf, np.nan)


@pytest.fixture(scope="module", params=["program", "language"])
def run(request):
    """A job, and the calls of an honest run, each with the state that it met."""
    is_program, choose = request.param == "program", random.Random(0).choice
    job, steps = Job(None if is_program else {}), []
    state = job.open().state()
    for each in [any_call(choose) for _ in range(60)] if is_program else language_calls():
        if answered := outcome(job.open(state), each):
            steps.append((state, each))
            state = answered[1]
    assert len(steps) >= 7
    return job, steps, 300 if is_program else 60


def other_shape(shape, choose):
    shape = list(shape)
    match choose(["resize", "resize", "reverse", "add", "drop"]) if shape else "add":
        case "resize":
            axis = choose(range(len(shape)))
            shape[axis] = choose([0, 1, max(shape[axis] - 1, 0), shape[axis] + 1, 2 * shape[axis]])
        case "reverse":
            shape.reverse()
        case "add":
            shape.insert(choose(range(len(shape) + 1)), choose([1, 2]))
        case "drop":
            shape.pop()
    return tuple(shape)


def mismatched(kind, frame, choose):
    """Return the frame, still well formed, with one array reshaped, retyped or left out."""
    head, arrays = read_frame(kind, frame)
    if arrays:
        array = arrays[name := choose(list(arrays))]
        match choose(["shape", "shape", "shape", "type", "absent"]):
            case "shape":
                arrays[name] = np.resize(array, other_shape(array.shape, choose))
            case "type":
                arrays[name] = np.ones(array.shape, choose(DTYPES))
            case "absent":
                del arrays[name]
    return write_frame(head, arrays)


def answered_twice(job, state, each):
    """Return the units, or None for a refusal. An answer must leave a state that can be opened."""
    try:
        first, second = (outcome(job.open(state), each) for _ in range(2))
    except TaskError:
        return None
    assert first == second
    if first:
        assert job.open(first[1]).state() == first[1]
    return first and first[0][1]


def test_a_call_with_mismatched_arrays_is_refused_or_answered_repeatably(run):
    (job, steps, count), choose = run, random.Random(1).choice
    found = []
    for state, each in (choose(steps) for _ in range(count)):
        found.append(answered_twice(job, state, mismatched(StageCall, each, choose)))
    assert found.count(None) > count // 2


def rewired(program, choose):
    """Return a program with a few operands or outputs read from other values, or outputs gone."""
    nodes, outputs = list(program.nodes), dict(program.outputs)

    def moved(view, before):
        alike = [n for n in range(before) if nodes[n][1:3] == nodes[view.value][1:3]]
        return view._replace(value=choose(alike))

    for _ in range(3):
        number, name = choose(range(len(nodes))), choose(list(outputs))
        operands = tuple(moved(view, number) for view in nodes[number].operands)
        nodes[number] = nodes[number]._replace(operands=operands)
        if choose([True, False]):
            outputs[name] = moved(outputs[name], len(nodes))
        elif choose([True, False]):
            del outputs[name]
    return Program(tuple(nodes), outputs)


def test_a_rewired_program_is_refused_or_its_backward_pass_is_answered_repeatably():
    job, choose, answered = Job(), random.Random(5).choice, 0
    learning = {"trained": (0, 1, 2), "wanted": ("x",)}
    program = decode_program(zlib.decompress(base64.b64decode(layers(True, **learning))))
    for _ in range(40):
        miner, code = job.open(), to_text(rewired(program, choose))
        if first := outcome(miner, forward(code, ticket=0, **learning)):
            backward = call(Backward(ticket=0, accumulates=choose([True, False])), {"y": X})
            second = outcome(miner, backward)
            assert outcome(job.open(first[1]), backward) == second
            answered += second is not None
    assert 10 < answered < 40


def test_a_state_with_a_mismatched_array_is_refused_or_answered_repeatably(run):
    (job, steps, count), choose = run, random.Random(2).choice
    found = []
    for state, each in (choose(steps[1:]) for _ in range(count)):
        found.append(answered_twice(job, mismatched(StageState, state, choose), each))
    assert found.count(None) > count // 2


def test_a_forged_state_changes_no_price_and_is_answered_repeatably(run):
    """A replay of the task that forged the state is therefore enough to convict."""
    (job, steps, count), choose = run, random.Random(3).choice
    for state, each in (choose(steps[1:]) for _ in range(count // 3)):
        head, arrays = read_frame(StageState, state)
        for name, array in arrays.items():
            if array.dtype.kind == "f" and choose([True, False]):
                arrays[name] = np.full_like(array, choose(VALUES))
        units = job.open(state).answer(each)[1]
        assert answered_twice(job, write_frame(head, arrays), each) == units


def test_a_work_that_misstates_a_tensors_shape_is_refused_or_answered_repeatably(run):
    (job, steps, count), choose = run, random.Random(4).choice
    (true,), liar, found = job.work.stages, Job(), []
    liar.blobs = job.blobs
    for _ in range(count // 3):
        specs = list(true.parameters)
        place = choose(range(len(specs)))
        specs[place] = specs[place].model_copy(
            update={"shape": other_shape(specs[place].shape, choose)}
        )
        liar.work = StageWork(
            training=True, stages=(true.model_copy(update={"parameters": tuple(specs)}),)
        )
        found.append(answered_twice(liar, *choose(steps)))
    assert found.count(None) > len(found) // 2
