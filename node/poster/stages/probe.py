"""Builds, on the caller, a tiny stage whose calls show whether two machines compute alike."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from market.base.blobs import WriteBlob
from market.compute.program.building import functions, layers
from market.compute.program.building.builder import Builder
from market.compute.program.building.products import linear
from market.compute.program.building.randomness import dropout
from market.compute.program.building.tensor import placeholder
from market.compute.program.primitives import FLOAT, Program
from market.compute.program.tensors import Array, Arrays, TensorSpec
from market.compute.stages import calls
from market.compute.stages.calls import Action, Backward, Extend, Forward, LayerSpan
from market.compute.stages.frames import write_frame
from market.compute.stages.language.spans import Layers, Skeleton
from market.compute.stages.language_options import Block, Dropout, Language, Module, Role, Rotation
from market.compute.stages.segments import efforts_of, to_text
from market.compute.stages.two_way import GIVEN, HELD, TwoWayProgram, with_gradients
from market.compute.stages.units import Efforts, backward_effort, units_of, upkeep_effort
from market.compute.stages.work import Holding, StageWork, write_weights
from market.compute.training.learning import Optimizer

_WIDTH, _ROWS = 48, 24
_ROLES: tuple[Role, ...] = (
    *("tokens", "before_attention", "query", "key", "value", "output"),
    *("before_mlp", "gate", "up", "down", "before_head", "head"),
)
LANGUAGE = Language(
    vocabulary=_ROWS,
    positions=2 * _ROWS,
    width=_WIDTH,
    inner_width=_WIDTH,
    heads=3,
    cached_heads=1,
    head_width=_WIDTH // 3,
    blocks=(Block(scale=0.25, rotation=0),),
    rotations=(Rotation(frequencies=(1, 0.25, 0.0625, 0.015625)),),
    prefix="blocks",
    modules=tuple(Module(role=role, name=role) for role in _ROLES),
    activation="silu",
    norm="rms",
    eps=1e-6,
    dropout=Dropout(weights=0.1),
)
_WHOLE = LayerSpan(start=0, stop=3)
_ADAMW = Optimizer(name="adamw", lr=0.01, weight_decay=0.01, clip=0)


@dataclass(frozen=True)
class Probe:
    holding: Holding
    inputs: Arrays

    @classmethod
    def of(cls, is_language: bool, write_blob: WriteBlob) -> "Probe":
        """A language model's probe also shows that a miner writes the same programs for one."""
        if is_language:
            specs = [spec for layer in Skeleton(LANGUAGE).specs for spec in layer.values()]
            inputs = {calls.IDS: np.arange(_ROWS)[None]}
        else:
            specs = [TensorSpec(name="weight", dtype="float32", shape=(_WIDTH, _WIDTH))]
            inputs = {"input": _noise((_ROWS, _WIDTH))}
        total, language = sum(spec.bytes for spec in specs), LANGUAGE if is_language else None
        blobs = write_weights((_noise(spec.shape) for spec in specs), total, write_blob)
        return cls(Holding(parameters=tuple(specs), blobs=blobs, language=language), inputs)

    def calls(self, work: StageWork) -> list[tuple[bytes, int]]:
        """Return each call with its units."""
        stage, found = len(work.stages) - 1, []
        for action, arrays, effort in self._actions(work.training):
            frame = write_frame(calls.StageCall(stage=stage, action=action), arrays)
            found.append((frame, units_of(effort, len(frame))))
        return found

    def _actions(self, is_training: bool) -> Iterator[tuple[Action, Arrays, int]]:
        specs, inputs, is_language = self.holding.specs, self.inputs, bool(self.holding.language)
        if is_training:
            (code, efforts), trained = self._code(learns=True), tuple(range(len(specs)))
            forward = Forward(code=code, seed=0, training=True, ticket=0, trained=trained)
            yield forward, inputs, efforts.forward
            shape = (1, _ROWS, _ROWS) if is_language else (_ROWS, _WIDTH)
            yield Backward(ticket=0), {calls.LOGITS: _noise(shape)}, efforts.backward
            rule = calls.Rule(optimizer=_ADAMW, lr=0.01, number=1, indices=trained)
            yield (step := calls.Step(rules=(rule,))), {}, upkeep_effort(step, specs)
        code, efforts = self._code(learns=False, is_fixed=not is_training)
        yield Forward(code=code, seed=0), inputs, efforts.forward
        if is_language:
            for past, arrays in ((0, inputs), (_ROWS, {calls.IDS: np.ones((1, 1), np.int64)})):
                yield Extend(span=_WHOLE, cache=0, past=past), arrays, self._effort(arrays, past)

    def _code(self, *, learns: bool, is_fixed: bool = False) -> tuple[LayerSpan | str, Efforts]:
        if self.holding.language:
            effort = self._effort(self.inputs)
            return _WHOLE, Efforts(effort, backward_effort(effort, self.holding.specs))
        program = _program(learns=learns)
        return to_text(program), efforts_of(TwoWayProgram(program), ["weight"] * is_fixed)

    def _effort(self, arrays: Arrays, past: int | None = None) -> int:
        given = tuple(TensorSpec.of(*item) for item in arrays.items())
        return Layers(Skeleton(LANGUAGE), _WHOLE, self.holding).effort(given, past)


def _program(*, learns: bool) -> Program:
    builder = Builder()
    weight = placeholder(builder, HELD + "weight", FLOAT, (_WIDTH, _WIDTH)).learning()
    x = placeholder(builder, GIVEN + "input", FLOAT, (_ROWS, _WIDTH))
    x = layers.standardize(linear(x, weight if learns else weight.detach()), -1, 1e-5).result
    results = {calls.LOGITS: layers.softmax(dropout(functions.gelu(x), 0.1), -1)}
    return with_gradients(builder, results, {HELD + "weight": weight})


def _noise(shape: tuple[int, ...]) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32) / 8
