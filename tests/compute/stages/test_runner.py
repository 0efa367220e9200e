"""The runner as miners and verifiers meet it: with a stranger's work, states and calls."""

import base64
import gc
import json
import random
import subprocess
import sys
import weakref
import zlib
from functools import cache

import numpy as np
import pytest

from market.base.blobs import digest_of
from market.base.errors import TaskError
from market.compute.program.building.builder import Builder
from market.compute.program.building.layers import standardize
from market.compute.program.building.products import linear
from market.compute.program.building.randomness import dropout
from market.compute.program.building.tensor import finish, iota, placeholder
from market.compute.program.machines.torch_machine import TorchMachine
from market.compute.program.primitives import CANONICAL_NAN
from market.compute.program.tensors import TensorSpec
from market.compute.stages import runner, segments, stage_tensors
from market.compute.stages import work as works
from market.compute.stages.calls import (
    Adjust,
    Backward,
    Cached,
    Extend,
    Forward,
    Get,
    LayerSpan,
    Measure,
    Put,
    Release,
    Reply,
    Rule,
    StageCall,
    StageState,
    Step,
    TensorPiece,
)
from market.compute.stages.frames import read_frame, write_frame
from market.compute.stages.runner import StageRunner, StageSession, first_state
from market.compute.stages.segments import to_text
from market.compute.stages.two_way import LoadedTwoWay, with_gradients
from market.compute.stages.work import Holding, StageWork, write_weights
from market.compute.training.learning import Optimizer
from node.poster.stages.probe import LANGUAGE, Probe

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((5, 3), np.float32)
TENSORS = {
    "weight": RANDOM.standard_normal((3, 3), np.float32),
    "left": np.ones(3, np.float32),
    "right": np.ones(3, np.float32),
    "mean": np.zeros(3, np.float32),
    "variance": np.ones(3, np.float32),
}
SPECS = tuple(TensorSpec.of(*item) for item in TENSORS.items())
WHOLE, IDS = LayerSpan(start=0, stop=3), {"input_ids": np.array([[1, 2]])}


class Job:
    def __init__(self, language=None, training=True):
        """`language` has changes to the probe's language model."""
        self.blobs, self.language = {}, language
        if language is not None:
            holding = Probe.of(True, self.write).holding
        else:
            blobs = write_weights(TENSORS.values(), sum(s.bytes for s in SPECS), self.write)
            holding = Holding(parameters=SPECS[:3], buffers=SPECS[3:], blobs=blobs)
        self.work = StageWork(training=training, stages=(holding,))

    def write(self, blob):
        self.blobs[digest_of(blob)] = blob
        return digest_of(blob)

    def open(self, state=None):
        work = json.loads(self.work.encode())
        if self.language:
            work["stages"][0]["language"] |= self.language
        opener = StageRunner(json.dumps(work).encode(), self.blobs.__getitem__, "cpu")
        return opener.open(state or first_state(0))


def call(action, arrays=None, stage=0):
    return write_frame(StageCall(stage=stage, action=action), arrays or {})


def inputs_of(builder):
    held = {s.name: placeholder(builder, f"held/{s.name}", s.dtype, s.shape) for s in SPECS}
    return held | {"x": placeholder(builder, "given/x", "float32", X.shape)}


def program(function):
    """`function` takes a builder and the inputs by name, and returns the outputs by full name."""
    builder = Builder()
    return to_text(finish(function(builder, **inputs_of(builder))))


@cache
def layers(training, trained=(), wanted=()):
    inputs, written = inputs_of(builder := Builder()), {}
    learning = {f"held/{SPECS[n].name}" for n in trained} | {f"given/{name}" for name in wanted}
    leaves = {name: inputs[name.partition("/")[2]].learning() for name in sorted(learning)}
    weight, left, right, mean, variance, x = (
        inputs | {name.partition("/")[2]: leaf for name, leaf in leaves.items()}
    ).values()
    x = linear(x, weight)
    if training:
        x, new_mean, new_variance = standardize(x, 0, 1e-5)
        written = {"mean": (mean + new_mean[0]) / 2, "variance": (variance + new_variance[0]) / 2}
    else:
        x = (x - mean) / variance
    # Both get one gradient.
    y = dropout(x, 0.5) * (left + right) + written.get("mean", mean)
    return to_text(with_gradients(builder, {"y": y}, leaves, written))


def forward(code, **options):
    return call(Forward(code=code, seed=0, **options), {"x": X})


def piece(shelf, index, size=3):
    return TensorPiece(shelf=shelf, index=index, size=size, start=0, stop=3)


def rule(name, number, indices):
    optimizer = Optimizer(name=name, lr=1, weight_decay=0.1, clip=0, momentum=0.5)
    return Rule(optimizer=optimizer, lr=0.1, number=number, indices=indices)


def any_call(choose):
    ticket, some = choose([0, 1]), choose([(0, 1, 2), (1,), (0, 2)])
    match choose(["forward", "backward"] * 3 + ["step", "put", "other"]):
        case "forward":
            ticket, wanted = choose([ticket, ticket, None]), choose([(), ("x",)])
            code = layers(choose([True, False]), some, wanted)
            return forward(code, trained=some, ticket=ticket, wanted=wanted)
        case "backward":
            return call(Backward(ticket=ticket, retains=choose([True, False])), {"y": X[::-1]})
        case "step":
            name = choose(["adamw", "sgd", "adafactor"])
            return call(Step(rules=(rule(name, choose([1, 2]), some),)))
        case "put":
            place = choose([("value", 1), ("value", 3), ("gradient", 1), ("mean", 2)])
            return call(Put(pieces=(piece(*place),), adds=True), {"0": X[0]})
    action = choose(
        [
            Release(tickets=(0,)),
            Adjust(dropped=(0,), scaled=(1,)),
            Measure(indices=(1, 2), order="2"),
            Get(pieces=(piece("gradient", 2), piece("value", 3))),
        ]
    )
    return call(action, {"factors": np.float32([0.3])})


def outcome(session, each):
    try:
        return session.answer(each), session.state()
    except TaskError:
        return None


@pytest.mark.slow
def test_no_run_of_calls_sets_a_live_session_apart_from_its_replay():
    job, kinds = Job(), set()
    for seed in range(20):
        miner, answered, choose = job.open(), [], random.Random(seed).choice
        for each in (any_call(choose) for _ in range(30)):
            expected = outcome(job.open(miner.state()), each)
            assert outcome(miner, each) == expected
            if expected:
                answered.append(each)
                kinds.add(read_frame(StageCall, each)[0].action.do)
            else:
                miner = job.open()
                for earlier in answered:
                    miner.answer(earlier)
    assert len(kinds) == 8


def language_calls():
    trained, gradient = tuple(range(12)), {"logits": np.ones((1, 2, 24), np.float32)}
    inputs = IDS | {"attention_mask": np.ones((1, 2), bool), "position_ids": np.array([[0, 1]])}
    return [
        call(Extend(span=WHOLE, cache=0, past=0), IDS),
        call(Forward(code=WHOLE, seed=0, ticket=0, trained=trained, training=True), inputs),
        call(Extend(span=WHOLE, cache=0, past=2), IDS),
        call(Backward(ticket=0), gradient),
        call(Step(rules=(rule("adamw", 1, trained),))),
        call(Forward(code=WHOLE, seed=0), inputs | {"targets": np.array([[2, -100]])}),
        call(Extend(span=WHOLE, cache=0, past=4), IDS),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("language", [None, {}], ids=["program", "language"])
def test_torchs_machine_gives_the_same_replies_and_states(language):
    job, choose = Job(language), random.Random(1).choice
    ours, machine = job.open(), TorchMachine("cpu", "float64")
    theirs, answered = StageSession(job.work, ours.state(), job.blobs.__getitem__, machine), 0
    for each in [any_call(choose) for _ in range(60)] if language is None else language_calls():
        if expected := outcome(job.open(ours.state()), each):
            assert outcome(ours, each) == outcome(theirs, each) == expected
            answered += 1
    assert answered >= 7


def test_a_backward_pass_reads_what_its_forward_pass_saved(monkeypatch):
    session = Job().open()
    session.answer(forward(layers(True, (0,)), ticket=0, trained=(0,)))
    monkeypatch.delattr(LoadedTwoWay, "forward")
    for retains in (True, False):
        reply = session.answer(call(Backward(ticket=0, retains=retains), {"y": X}))[0]
        assert read_frame(Reply, reply)[0].reached == (0,)


def test_a_backward_pass_may_have_nothing_to_compute():
    session = Job().open()
    session.answer(forward(layers(False, (0,)), ticket=0, trained=(0,)))
    reply = session.answer(call(Backward(ticket=0, accumulates=False), {"y": X}))[0]
    assert read_frame(Reply, reply) == (Reply(), {})


def test_every_nan_that_leaves_a_stage_is_the_canonical_one(monkeypatch):
    odd = np.uint32([0xFFC00001, 0x7F800001, 0x7FFFFFFF]).view(np.float32)
    monkeypatch.setitem(TENSORS, "left", odd)
    session = Job().open(write_frame(StageState(stage=0), {"value/2": odd, "gradient/1": odd}))
    session.answer(call(Put(pieces=(piece("gradient", 2),)), {"0": odd}))
    session.answer(call(Adjust(scaled=(2,)), {"factors": odd[:1]}))
    get = call(Get(pieces=(piece("value", 1), piece("value", 2), piece("gradient", 2))))
    calls = get, forward(layers(False)), call(Measure(indices=(1,), order="inf"))
    frames = [read_frame(Reply, session.answer(each)[0]) for each in calls]
    for _, arrays in (*frames, read_frame(StageState, session.state())):
        assert arrays
        assert all((each.view(np.uint32) == CANONICAL_NAN).all() for each in arrays.values())


@pytest.mark.parametrize("order", ["1", "2", "inf"])
def test_a_gradient_is_measured_in_each_norm(order):
    session, whole = Job().open(), TensorPiece(shelf="gradient", index=0, size=9, start=0, stop=9)
    session.answer(call(Put(pieces=(whole,)), {"0": X[:3].ravel()}))
    reply = session.answer(call(Measure(indices=(0,), order=order)))[0]
    expected = np.linalg.norm(X[:3].ravel(), float(order))
    assert read_frame(Reply, reply)[1]["norms"] == pytest.approx([expected], rel=1e-6)


def test_fixed_weights_are_kept_only_as_digits_and_a_decode_step_loads_nothing(monkeypatch):
    monkeypatch.setattr(stage_tensors, "_LEAST_LENT", 100)
    job = Job({}, training=False)
    session, one = job.open(), {"input_ids": np.array([[3]])}
    session.answer(call(Extend(span=WHOLE, cache=0, past=0), IDS))
    session.answer(call(Extend(span=WHOLE, cache=0, past=2), one))
    held = session._held
    assert [held.specs[index].name for index in held._lent] == ["tokens.weight"]
    step = call(Extend(span=WHOLE, cache=0, past=3), one)
    expected = job.open(session.state()).answer(step)
    with monkeypatch.context() as patch:
        patch.delattr(type(held.machine), "load")
        assert session.answer(step) == expected
    size, index = 48 * 48, held.indices["blocks.0.up.weight"]
    get = call(
        Get(pieces=(TensorPiece(shelf="value", index=index, size=size, start=0, stop=size),))
    )
    assert session.answer(get) == Job({}).open().answer(get)


def test_a_sessions_memory_goes_with_it_and_waits_for_no_collection():
    session = Job({}).open()
    for each in language_calls()[:3]:
        session.answer(each)
    held = weakref.ref(session._held)
    gc.disable()
    try:
        del session
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_probes_cost_what_is_stated_and_need_neither_torch_nor_transformers():
    script = """if True:
        import sys
        sys.modules.update(torch=None, transformers=None)
        from market.base.blobs import digest_of
        from market.compute.stages.runner import StageRunner, first_state
        from market.compute.stages.work import StageWork
        from node.poster.stages.probe import Probe
        blobs = {}
        def write(blob):
            blobs[digest_of(blob)] = blob
            return digest_of(blob)
        for probe in (Probe.of(False, write), Probe.of(True, write)):
            for training in (False, True):
                work = StageWork(training=training, stages=(probe.holding,))
                session = StageRunner(work.encode(), blobs.get, "cpu").open(first_state(0))
                print(sum(session.answer(each)[1] == units for each, units in probe.calls(work)))
    """
    printed = subprocess.check_output([sys.executable, "-c", script], timeout=120)
    assert printed.split() == [b"1", b"4", b"3", b"6"]


def test_parameters_that_get_one_gradient_each_have_their_own():
    session = Job().open()
    for _ in range(2):
        session.answer(forward(layers(False, (1, 2)), ticket=0, trained=(1, 2)))
        session.answer(call(Backward(ticket=0), {"y": X}))
    session.answer(call(Adjust(scaled=(1,)), {"factors": np.float32([2])}))
    reply = session.answer(call(Get(pieces=(piece("gradient", 1), piece("gradient", 2)))))[0]
    left, right = read_frame(Reply, reply)[1].values()
    assert right.any()
    assert (left == 2 * right).all()


def seed_of(builder):
    return placeholder(builder, "gradient/result/y", "float32", X.shape)


def packed(blob):
    return base64.b64encode(zlib.compress(blob)).decode()


BAD_CALLS = {
    "cut short, or is of another format": [b"", b"\xff" * 99],
    "does not hold the arrays": [forward(layers(True))[:-1], forward(layers(True)) + b"\0"],
    "malformed": [b"\0\0\0\x02{}"],
    "not compressed JSON": [forward("[é"), forward("AAAA")],
    "program is cut short": [forward(layers(True)[:40])],
    "is not JSON": [forward(packed(b"[" * 10_000))],
    "is no primitive": [
        forward(packed(b'{"version":1,"nodes":[["eval","bool",1,[],[],[],""]],"outputs":{}}'))
    ],
    "has version 2": [call(Release()).replace(b'"version":1', b'"version":2')],
    "is for stage 1": [call(Release(), stage=1)],
    "not those that the program takes": [call(Forward(code=layers(True), seed=0), {"x": X[:4]})],
    "does not hold": [
        forward(program(lambda b, **_: {"result/y": placeholder(b, "held/other", "bool", ())})),
        forward(program(lambda _, x, **__: {"held/mean": x})),
        forward(program(lambda b, **_: {"gradient/held/left": seed_of(b)})),
        call(Measure(indices=(5,), order="2")),
    ],
    "writes to a parameter": [forward(program(lambda _, right, **__: {"held/left": right}))],
    "belongs to nothing": [
        forward(program(lambda _, x, **__: {"saved/0": x})),
        forward(program(lambda b, **_: {"result/y": placeholder(b, ".seed", "float32", ())})),
    ],
    "fits no result": [forward(program(lambda b, **_: {"gradient/given/x": seed_of(b)}))],
    "depends on a gradient": [forward(program(lambda b, **_: {"result/y": seed_of(b)}))],
    "a reply cannot hold": [
        forward(program(lambda _, x, **__: {"result/": x})),
        forward(program(lambda _, x, **__: {"result/y": x[(None,) * 11]})),
    ],
    "does not ask for": [forward(layers(True, (0,))), forward(layers(True, (), ("x",)))],
    "does not train": [
        forward(layers(True), ticket=0, trained=(3,)),
        call(Put(pieces=(piece("gradient", 3),)), {"0": X[0]}),
    ],
    "an array that it does not have": [forward(layers(True), ticket=0, wanted=("z",))],
    "no forward pass awaits": [call(Backward(ticket=0), {"y": X})],
    "has no gradient": [call(Step(rules=(rule("adamw", 1, (0,)),)))],
    "larger than its parameter": [call(Put(pieces=(piece("mean", 1, 10**12),)), {"0": X[0]})],
    "not part of its tensor": [call(Get(pieces=(piece("value", 0),)))],
    "begin with its first piece": [
        call(
            Put(pieces=(TensorPiece(shelf="mean", index=0, size=9, start=6, stop=9),)), {"0": X[0]}
        )
    ],
    "does not fit its piece": [call(Put(pieces=(piece("value", 1),)), {"0": np.zeros(3)})],
    "not of a language model": [call(Extend(span=WHOLE, cache=0, past=0), IDS)],
}


@pytest.mark.parametrize("complaint", BAD_CALLS)
def test_a_bad_call_is_refused(complaint):
    for each in BAD_CALLS[complaint]:
        with pytest.raises(TaskError, match=complaint):
            Job().open().answer(each)


def test_a_call_that_is_worth_more_than_was_ordered_is_refused_before_it_runs():
    # It reads no input, so `cost.effort` alone would take it to be free.
    huge = program(lambda builder, **_: {"result/y": iota(builder, 1 << 32).sum()})
    with pytest.raises(TaskError, match="and 1,000 were ordered"):
        Job().open().answer(forward(huge), 1000)


def test_a_program_is_refused_before_it_is_unpacked_past_its_limit(monkeypatch):
    monkeypatch.setattr(segments, "MAX_PROGRAM_BYTES", 100)
    with pytest.raises(TaskError, match="has over 100 bytes"):
        Job().open().answer(forward(layers(True)))


def test_a_gradient_must_fit_an_output_that_has_one():
    for gradients in ({"y": X[:4]}, {"z": X}, {"y": X.astype(np.float64)}):
        session = Job().open()
        session.answer(forward(layers(False, (0,)), ticket=0, trained=(0,)))
        with pytest.raises(TaskError, match="fits no output"):
            session.answer(call(Backward(ticket=0), gradients))


def test_the_call_that_makes_a_state_too_large_to_save_is_the_one_that_fails(monkeypatch):
    session, first = Job().open(), forward(layers(False, (0,)), ticket=0, trained=(0,))
    monkeypatch.setattr(runner, "MAX_BLOB_BYTES", 2 * len(first))
    session.answer(first)
    with pytest.raises(TaskError, match="state would be too large"):
        session.answer(forward(layers(False, (0,)), ticket=1, trained=(0,)))


def test_a_bad_state_is_refused():
    waiting = StageState(stage=0, tickets=(0,))
    for head, arrays, complaint in [
        (StageState(stage=1), {}, "a stage that this job does not have"),
        (StageState(stage=0), {"value/1": X}, "wrong shape or type"),
        (StageState(stage=0), {"gradient/1": np.zeros(3)}, "wrong shape or type"),
        (StageState(stage=0), {"value/9": X}, "belong to nothing"),
        (waiting, {}, "cut short"),
        (waiting, {"call/0": np.frombuffer(call(Release()), np.uint8)}, "no forward pass"),
        (
            waiting,
            {"call/0": np.frombuffer(forward(layers(True), trained=(9,)), np.uint8)},
            "train",
        ),
    ]:
        with pytest.raises(TaskError, match=complaint):
            Job().open(write_frame(head, arrays))


def test_without_training_no_state_can_swap_the_weights_for_ones_that_make_work_free():
    with pytest.raises(TaskError, match="does not train"):
        Job(training=False).open(
            write_frame(StageState(stage=0), {"value/1": np.zeros(3, "float32")})
        )


def test_weights_are_read_across_blobs_that_must_have_their_size(monkeypatch):
    monkeypatch.setattr(works, "LEAST_BLOB_BYTES", 10)
    job = Job()
    assert len(job.work.stages[0].blobs) == 9
    pieces = (TensorPiece(shelf="value", index=0, size=9, start=0, stop=9), piece("value", 4))
    weight, variance = read_frame(Reply, job.open().answer(call(Get(pieces=pieces)))[0])[1].values()
    assert (weight == TENSORS["weight"].ravel()).all()
    assert (variance == 1).all()
    blob = job.blobs[first := job.work.stages[0].blobs[0]]
    for job.blobs[first] in (blob + b"\0", bytes(len(blob))):
        with pytest.raises(TaskError, match="wrong size or format"):
            job.open()


MODULES = [module.model_dump() for module in LANGUAGE.modules]


@pytest.mark.parametrize(
    ("language", "complaint"),
    [
        ({"auto_map": {"AutoConfig": "own.Config"}}, "auto_map.*not permitted"),
        ({"blocks": [{"scale": 1}] * 257}, "at most 256 items"),
        ({"vocabulary": 10**30}, "vocabulary"),
        ({"heads": 0}, "heads"),
        ({"cached_heads": 2}, "equal groups"),
        ({"is_interleaved": True}, "equal groups"),
        ({"activation": "os.system"}, "activation"),
        ({"dropout": {"mlp": 2}}, "dropout.mlp"),
        ({"rotations": []}, "rotation is missing"),
        ({"rotations": [{"frequencies": [1] * 9}]}, "wider than a head"),
        ({"rotations": [{"frequencies": [1]}, {"frequencies": [1, 1]}]}, "differ in width"),
        ({"modules": MODULES[1:]}, "do not make a model"),
        ({"modules": [*MODULES, {"role": "gate_up", "name": "x"}]}, "do not make a model"),
        ({"modules": [each | {"name": "x"} for each in MODULES]}, "share a tensor"),
        ({"inner_width": 1 << 18}, "layers that the stage does not hold"),
    ],
)
def test_bad_options_are_refused(language, complaint):
    with pytest.raises(TaskError, match=complaint):
        Job(language).open().answer(call(Forward(code=WHOLE, seed=0), IDS))


def test_a_language_stage_refuses_what_does_not_fit_its_model():
    job, whole = Job({"positions": 4}), Forward(code=WHOLE, seed=0)
    mute, short = (WHOLE.model_copy(update=each) for each in ({"gives_logits": False}, {"last": 1}))
    for action, arrays, complaint in [
        (Forward(code=LayerSpan(start=2, stop=9), seed=0), IDS, "does not hold"),
        (Forward(code=WHOLE, seed=0), {"input_ids": X}, "not those that the layers take"),
        (Forward(code=WHOLE, seed=0), {}, "not those that the layers take"),
        (
            Forward(code=WHOLE, seed=0),
            {"input_ids": np.array([[99]])},
            "input_ids must be from 0 to 23",
        ),
        (whole, IDS | {"position_ids": np.array([[0, 4]])}, "position_ids must be from 0 to 3"),
        (whole, IDS | {"targets": np.array([[0, -1]])}, "targets must be from 0 to 23"),
        (Forward(code=mute, seed=0), IDS, "must give logits"),
        (Forward(code=short, seed=0), IDS | {"targets": IDS["input_ids"]}, "every position"),
        (Extend(span=WHOLE, cache=0, past=3), IDS, "from 1 to 4 tokens"),
        (Extend(span=WHOLE, cache=0, past=1), IDS, "does not go on from its cache"),
        (Extend(span=WHOLE, cache=0, past=0), {"input_ids": np.ones((2, 1), int)}, "one sequence"),
    ]:
        with pytest.raises(TaskError, match=complaint):
            job.open().answer(call(action, arrays))
    caches = (Cached(number=0, start=0, stop=3, length=1 << 30),)
    with pytest.raises(TaskError, match="cache of the wrong shape"):
        job.open(write_frame(StageState(stage=0, caches=caches), {}))
