"""Builds, on the caller, a tiny stage whose calls show whether two machines compute alike."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from market.base.blobs import ReadBlob, WriteBlob
from market.compute.program.graph import Node, Part, Value
from market.compute.program.tensors import Array, Arrays, TensorSpec
from market.compute.stages import calls
from market.compute.stages.calls import Action, Backward, Extend, Forward, LayerSpan
from market.compute.stages.frames import write_frame
from market.compute.stages.runner import StageSession, first_state
from market.compute.stages.work import Holding, Language, StageWork, write_weights
from market.compute.training.learning import Optimizer

_WIDTH, _ROWS = 192, 24
_LLAMA = {
    **{"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": 1},
    **{"num_attention_heads": 3, "num_key_value_heads": 1, "vocab_size": _ROWS},
    "attention_dropout": 0.1,
}
_ADAMW = Optimizer(name="adamw", lr=0.01, weight_decay=0.01, clip=0)


@dataclass(frozen=True)
class Probe:
    holding: Holding
    code: LayerSpan | str
    inputs: Arrays

    @classmethod
    def of(cls, language: Language | None, write_blob: WriteBlob) -> "Probe":
        """A language model's probe also shows that a miner has the job's `transformers`."""
        code: LayerSpan | str
        if language is None:
            specs, code = [_spec("weight", _WIDTH, _WIDTH)], _graph().model_dump_json()
            inputs = {"input": _noise((_ROWS, _WIDTH))}
        else:
            from market.compute.stages.language import Skeleton

            language = language.model_copy(update={"family": "llama", "config": json.dumps(_LLAMA)})
            specs = [spec for layer in Skeleton(language).specs for spec in layer.values()]
            code, inputs = LayerSpan(start=0, stop=3), {calls.IDS: np.arange(_ROWS)[None]}
        total = sum(spec.bytes for spec in specs)
        blobs = write_weights((_noise(spec.shape) for spec in specs), total, write_blob)
        return cls(Holding(parameters=tuple(specs), blobs=blobs, language=language), code, inputs)

    def calls(self, work: StageWork, read_blob: ReadBlob) -> list[tuple[bytes, int]]:
        """Return each call with its units, which are found by answering it here."""
        stage = len(work.stages) - 1
        frames = [
            write_frame(calls.StageCall(stage=stage, action=action), arrays)
            for action, arrays in self._actions(work.training)
        ]
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            session = StageSession(work, first_state(stage), read_blob, torch.device("cpu"))
            return [(frame, session.answer(frame)[1]) for frame in frames]

    def _actions(self, is_training: bool) -> Iterator[tuple[Action, Arrays]]:
        code, trained = self.code, tuple(range(len(self.holding.parameters)))
        if is_training:
            yield Forward(code=code, seed=0, training=True, ticket=0, trained=trained), self.inputs
            shape = (_ROWS, _WIDTH) if isinstance(code, str) else (1, _ROWS, _ROWS)
            yield Backward(ticket=0), {calls.LOGITS: _noise(shape)}
            rule = calls.Rule(optimizer=_ADAMW, lr=0.01, number=1, indices=trained)
            yield calls.Step(rules=(rule,)), {}
        yield Forward(code=code, seed=0), self.inputs
        if isinstance(code, LayerSpan):
            yield Extend(span=code, cache=0, past=0), self.inputs
            yield Extend(span=code, cache=0, past=_ROWS), {calls.IDS: np.ones((1, 1), np.int64)}


def _graph() -> Part:
    steps: dict[str, dict[str, object]] = {
        "linear.default": {"input": Value(value=0), "weight": Value(value=1)},
        "layer_norm.default": {"input": Value(value=2), "normalized_shape": (_WIDTH,)},
        "gelu.default": {"self": Value(value=3)},
        "dropout.default": {"input": Value(value=4), "p": 0.1, "train": True},
        "softmax.int": {"self": Value(value=5), "dim": -1},
    }
    nodes = (
        Node.model_validate({"operator": name, "arguments": given, "shapes": [(_ROWS, _WIDTH)]})
        for name, given in steps.items()
    )
    return Part(
        batch=(_spec("input", _ROWS, _WIDTH),),
        tensors=(_spec("weight", _WIDTH, _WIDTH),),
        nodes=tuple(nodes),
        outputs={calls.LOGITS: Value(value=6)},
    )


def _spec(name: str, *shape: int) -> TensorSpec:
    return TensorSpec(name=name, dtype="float32", shape=shape)


def _noise(shape: tuple[int, ...]) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32) / 8
