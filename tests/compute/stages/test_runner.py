"""The runner as miners and verifiers meet it: with a stranger's work, states and calls."""

import json
import random

import numpy as np
import pytest
import transformers

from market.base.blobs import digest_of
from market.base.errors import TaskError
from market.compute.program.graph import Node, Part, Value
from market.compute.program.tensors import TensorSpec
from market.compute.stages import runner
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
from market.compute.stages.runner import StageRunner, first_state
from market.compute.stages.work import Holding, Language, StageWork, write_weights
from market.compute.training.learning import Optimizer
from node.poster.stages.probe import Probe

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
INPUT, WEIGHT, LEFT, RIGHT, MEAN, VARIANCE = (Value(value=number) for number in range(6))
LLAMA = Language(family="llama", library=transformers.__version__, config="{}")
WHOLE, IDS = LayerSpan(start=0, stop=3), {"input_ids": np.array([[1, 2]])}


class Job:
    def __init__(self, language=None, training=True):
        self.blobs = {}
        if language:
            holding = Probe.of(LLAMA, self.write).holding
            config = json.loads(holding.language.config) | json.loads(language.config)
            language = language.model_copy(update={"config": json.dumps(config)})
            holding = holding.model_copy(update={"language": language})
        else:
            blobs = write_weights(TENSORS.values(), sum(s.bytes for s in SPECS), self.write)
            holding = Holding(parameters=SPECS[:3], buffers=SPECS[3:], blobs=blobs)
        self.work = StageWork(training=training, stages=(holding,))

    def write(self, blob):
        self.blobs[digest_of(blob)] = blob
        return digest_of(blob)

    def open(self, state=None):
        return StageRunner(self.work.encode(), self.blobs.__getitem__, "cpu").open(
            state or first_state(0)
        )


def call(action, arrays=None, stage=0):
    return write_frame(StageCall(stage=stage, action=action), arrays or {})


def graph(*steps):
    """Each step's result is the next value from 6, and the last is the output."""
    nodes = tuple(
        Node(operator=operator, arguments=arguments, shapes=(shape,), grad="no_grad" not in rest)
        for operator, arguments, shape, *rest in steps
    )
    outputs = {"y": Value(value=5 + len(nodes))}
    part = Part(batch=(TensorSpec.of("x", X),), tensors=SPECS, nodes=nodes, outputs=outputs)
    return part.model_dump_json()


def norm(source, training, mean=MEAN):
    statistics = {"running_mean": mean, "running_var": VARIANCE, "training": training}
    rest = {"weight": None, "bias": None, "momentum": 0.5, "eps": 1e-5, "cudnn_enabled": False}
    return "batch_norm.default", {"input": source, **statistics, **rest}, X.shape


def layers(training):
    return graph(
        ("linear.default", {"input": INPUT, "weight": WEIGHT}, X.shape),
        norm(Value(value=6), training),
        ("dropout.default", {"input": Value(value=7), "p": 0.5, "train": True}, X.shape),
        # Both get one gradient, through views.
        ("unsqueeze.default", {"self": LEFT, "dim": 0}, (1, 3)),
        ("unsqueeze.default", {"self": RIGHT, "dim": 0}, (1, 3)),
        ("add.Tensor", {"self": Value(value=9), "other": Value(value=10)}, (1, 3)),
        ("mul.Tensor", {"self": Value(value=8), "other": Value(value=11)}, X.shape),
        ("add.Tensor", {"self": Value(value=12), "other": MEAN}, X.shape),
    )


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
            options = {"ticket": choose([ticket, ticket, None]), "wanted": choose([(), ("x",)])}
            return forward(layers(choose([True, False])), trained=some, **options)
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


def test_parameters_that_autograd_gave_one_gradient_each_have_their_own():
    session = Job().open()
    for _ in range(2):
        session.answer(forward(layers(False), ticket=0, trained=(1, 2)))
        session.answer(call(Backward(ticket=0), {"y": X}))
    session.answer(call(Adjust(scaled=(1,)), {"factors": np.float32([2])}))
    reply = session.answer(call(Get(pieces=(piece("gradient", 1), piece("gradient", 2)))))[0]
    left, right = read_frame(Reply, reply)[1].values()
    assert right.any()
    assert (left == 2 * right).all()


def hidden_view(tensor):
    return "einsum.default", {"equation": "i->i", "tensors": (tensor,)}, (3,)


ZERO = ("zero_.default", {"self": Value(value=6)}, (3,), "no_grad")
BAD_CALLS = {
    "cut short, or is of another format": [b"", b"\xff" * 99],
    "does not hold the arrays": [forward(layers(True))[:-1], forward(layers(True)) + b"\0"],
    "malformed": [b"\0\0\0\x02{}", forward("[" * 10_000)],
    "has version 2": [call(Release()).replace(b'"version":1', b'"version":2')],
    "is for stage 1": [call(Release(), stage=1)],
    "not those that the graph takes": [call(Forward(code=layers(True), seed=0), {"x": X[:4]})],
    "does not hold": [
        forward(layers(True).replace('"left"', '"other"')),
        call(Measure(indices=(5,), order="2")),
    ],
    "unknown operators": [forward(graph(("from_file.default", {"filename": "x"}, (3,))))],
    "writes to a parameter": [forward(graph(("zero_.default", {"self": LEFT}, (3,))))],
    "through a hidden view": [forward(graph(hidden_view(each), ZERO)) for each in (LEFT, MEAN)],
    "statistics outside a buffer": [
        forward(graph(norm(INPUT, True, LEFT))),
        forward(graph(hidden_view(MEAN), norm(INPUT, True, Value(value=6)))),
    ],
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
    huge = graph(("ones.default", {"size": (1 << 39,)}, (1 << 39,)))
    with pytest.raises(TaskError, match="and 1,000 were ordered"):
        Job().open().answer(forward(huge), 1000)


def test_the_call_that_makes_a_state_too_large_to_save_is_the_one_that_fails(monkeypatch):
    monkeypatch.setattr(runner, "MAX_BLOB_BYTES", 4000)
    session = Job().open()
    session.answer(forward(layers(False), ticket=0, trained=(0,)))
    with pytest.raises(TaskError, match="state would be too large"):
        session.answer(forward(layers(False), ticket=1, trained=(0,)))


def test_a_bad_state_is_refused():
    waiting = StageState(stage=0, tickets=(0,))
    for head, arrays, complaint in [
        (StageState(stage=1), {}, "a stage that this job does not have"),
        (StageState(stage=0), {"value/1": X}, "wrong shape or type"),
        (StageState(stage=0), {"gradient/1": np.zeros(3)}, "wrong shape or type"),
        (StageState(stage=0), {"value/9": X}, "belong to nothing"),
        (waiting, {}, "cut short"),
        (waiting, {"call/0": np.frombuffer(call(Release()), np.uint8)}, "no forward pass"),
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


def llama(**changes):
    return LLAMA.model_copy(update={"config": json.dumps(changes)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "complaint"),
    [
        (llama(attn_implementation="someone/kernel"), "'attn_implementation' is not a setting"),
        (llama(auto_map={"AutoConfig": "own.Config"}), "'auto_map' is not a setting"),
        (llama(num_hidden_layers=10**9), "from 1 to 256 blocks"),
        (llama(vocab_size=10**30), "too large"),
        (llama(head_dim=1 << 30), "too large a buffer"),
        (llama(rope_parameters={"a": {"b": {"c": []}}}), "nested too deeply"),
        (llama(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "rope_type is not"),
        (llama(num_attention_heads=0), "building the model failed"),
        (llama(hidden_act="os.system"), "building the model failed"),
        (llama(intermediate_size=1 << 30), "layers that the stage does not hold"),
        (
            LLAMA.model_copy(update={"library": "4.0"}),
            r"needs transformers 4\.0, and this node has",
        ),
    ],
)
def test_a_bad_config_is_refused(language, complaint):
    with pytest.raises(TaskError, match=complaint):
        Job(language).open().answer(call(Forward(code=WHOLE, seed=0), IDS))


@pytest.mark.slow
def test_a_language_stage_refuses_what_does_not_fit_its_model():
    job = Job(llama(max_position_embeddings=4))
    for action, arrays, complaint in [
        (Forward(code=LayerSpan(start=2, stop=9), seed=0), IDS, "does not hold"),
        (Forward(code=WHOLE, seed=0), {"input_ids": X}, "not those that the layers take"),
        (Forward(code=WHOLE, seed=0), {}, "not those that the layers take"),
        (Forward(code=WHOLE, seed=0), {"input_ids": np.array([[99]])}, "index out of range"),
        (Extend(span=WHOLE, cache=0, past=3), IDS, "from 1 to 4 tokens"),
        (Extend(span=WHOLE, cache=0, past=1), IDS, "does not go on from its cache"),
        (Extend(span=WHOLE, cache=0, past=0), {"input_ids": np.ones((2, 1), int)}, "one sequence"),
    ]:
        with pytest.raises(TaskError, match=complaint):
            job.open().answer(call(action, arrays))
    caches = (Cached(number=0, start=0, stop=3, length=1 << 30),)
    with pytest.raises(TaskError, match="cache of the wrong shape"):
        job.open(write_frame(StageState(stage=0, caches=caches), {}))
