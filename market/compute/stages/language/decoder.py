"""Run spans of a language model's layers on a stage, one layer's program after another."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from market.base.errors import TaskError
from market.compute.program.building.randomness import SEED
from market.compute.program.machines.interface import Buffer, Fixed
from market.compute.program.tensors import Array, Arrays, TensorSpec
from market.compute.stages import calls
from market.compute.stages.calls import HIDDEN, IDS, LOGITS, LOSS, TARGETS, Forward
from market.compute.stages.language.caches import Cache, extent_for
from market.compute.stages.language.programs import TABLES, LayerRecipe, Part, build
from market.compute.stages.language.spans import Layers, Skeleton
from market.compute.stages.recent import Recent
from market.compute.stages.segments import Pass
from market.compute.stages.stage_tensors import StageTensors
from market.compute.stages.two_way import GIVEN, HELD, Buffers, LoadedTwoWay, Tape
from market.compute.stages.units import Efforts
from market.compute.training.columns import IGNORED_LABEL

_SHARED_PROGRAMS = 64
_PROGRAMS_A_LAYER = 12
_SHORT_PIECE, _LONG_PIECE = 16, 64
"""A prompt is cut and padded to these lengths, since each length is planned anew for each block."""
MOST_JOINED = _LONG_PIECE


class Decoder:
    """This keeps the programs that a stage has loaded, and the digits of its weights."""

    def __init__(self, skeleton: Skeleton, held: StageTensors) -> None:
        self.skeleton, self.held = skeleton, held
        self._language = skeleton.language
        self._shared = Recent[LayerRecipe, LoadedTwoWay](_SHARED_PROGRAMS)
        self._own: dict[int, tuple[Fixed, Recent[LayerRecipe, LoadedTwoWay]]] = {}
        self._settings = [
            {"scale": np.array(block.scale, np.float32), "window": np.array(block.window)}
            for block in self._language.blocks
        ]

    def forget_weights(self) -> None:
        self._own.clear()

    def indices(self, layer: int) -> dict[str, int]:
        """Return the stage's index for each key of a layer's tensors."""
        return {key: self.held.indices[s.name] for key, s in self.skeleton.specs[layer].items()}

    def run(self, layer: int, recipe: LayerRecipe, given: Buffers, *, seed: int) -> Tape:
        """Run a layer of a forward pass. Blocks whose weights may change share one program."""
        # A seed's neighbours draw other numbers, so each layer takes one of them.
        inputs = {SEED: np.array(seed ^ layer)}
        if self.held.is_fixed:
            return self._with_weights(layer, recipe).forward(given, inputs)
        inputs |= {HELD + key: self.held.value(n) for key, n in self.indices(layer).items()}
        return self._without_weights(recipe).forward(given, inputs)

    def block_inputs(self, layers: range, positions: Array) -> list[Buffers]:
        """Return what sets each of these blocks apart: its scale, its window and its angles."""
        language, turned = self._language, dict[int | None, Buffers]()
        rotations = [language.blocks[layer - 1].rotation for layer in layers]
        for number in set(rotations) if language.rotations else ():
            given = {"frequencies": np.zeros(language.rotated_width // 2), "amplitude": np.ones(())}
            if number is not None:
                rotation = language.rotations[number]
                given = {name: np.array(getattr(rotation, name), np.float32) for name in given}
            recipe = LayerRecipe("angles", len(positions), positions.shape[1])
            angles = self._without_weights(recipe)
            turned[number] = angles.forward(given | {"positions": positions}).results
        pairs = zip(layers, rotations, strict=True)
        return [self._settings[layer - 1] | turned.get(number, {}) for layer, number in pairs]

    def extend(
        self, layers: Layers, first: Array, cache: Cache, *, skips_head: bool = False
    ) -> Arrays:
        """Add the next tokens of a sequence to its cache, and return the span's output for them."""
        machine, length, hidden = self.held.machine, first.shape[1], first
        if not layers.span.start:
            positions = np.arange(cache.length, cache.length + length)[None]
            part, given = self.embedding_inputs(first, positions)
            embed = self._with_weights(0, LayerRecipe(part, 1, length))
            hidden = machine.get(embed.forward(given).results["hidden"])
        if layers.blocks:
            start, pieces = cache.length, []
            while (done := cache.length - start) < length:
                pieces.append(self._extend_blocks(layers, hidden[:, done:], cache))
            hidden = np.concatenate(pieces, 1)
        if skips_head or not layers.has_head:
            return {f"{HIDDEN}.{layers.span.stop}": hidden}
        scored = layers.scored(length)
        recipe = LayerRecipe("head", 1, scored, scored=scored, results=(LOGITS,))
        head = self._with_weights(self.skeleton.head, recipe)
        return {LOGITS: machine.get(head.forward({"hidden": hidden[:, -scored:]}).results[LOGITS])}

    def extend_each(self, layers: Layers, first: Array, cache: Cache) -> list[Arrays]:
        """Return what `extend` gives for each of these tokens in turn, from one pass over them all.

        The cache's length stays, and what follows it is filled in. The list is empty if a number is
        not finite, since that one could have changed those before it.
        """
        past, count, machine = cache.length, first.shape[1], self.held.machine
        (name, found), *_ = self.extend(layers, first, cache, skips_head=True).items()
        if layers.has_head:
            size = _SHORT_PIECE if count <= _SHORT_PIECE else _LONG_PIECE
            padded = np.zeros((1, size, found.shape[2]), np.float32)
            padded[:, :count] = found
            recipe = LayerRecipe("head", 1, size, scored=size, results=(LOGITS,))
            head = self._with_weights(self.skeleton.head, recipe).forward({"hidden": padded})
            name, found = LOGITS, machine.get(head.results[LOGITS])[:, :count]
        cache.length = past
        if np.isfinite(found).all() and cache.is_finite(slice(past, past + count)):
            return [{name: found[:, place, None]} for place in range(count)]
        cache.clear_from(past)
        return []

    def embedding_inputs(self, first: Array, positions: Array) -> tuple[Part, Buffers]:
        if first.ndim > 2:
            return "vectors", {"hidden": first, "positions": positions}
        _require_below(first, self._language.vocabulary, IDS)
        return "tokens", {"tokens": first, "positions": positions}

    def _extend_blocks(self, layers: Layers, waiting: Array, cache: Cache) -> Array:
        """Take one piece from the start of `waiting` through the blocks."""
        blocks, left, past = layers.blocks, waiting.shape[1], cache.length
        size = 1 if left == 1 else _SHORT_PIECE if left <= 2 * _SHORT_PIECE else _LONG_PIECE
        count, extent = min(size, left), extent_for(past + size)
        hidden: Buffer = np.zeros((1, size, waiting.shape[2]), np.float32)
        hidden[:, :count] = waiting[:, :count]
        cache.reserve(extent)
        project = LayerRecipe("project", 1, size, skips_adapters=layers.span.skips_adapters)
        finish = project._replace(part="finish")
        attend = self._without_weights(LayerRecipe("attend", 1, size, keys=extent))
        shared = {"past": np.array(past), "count": np.array(count)}
        settings = self.block_inputs(blocks, np.arange(past, past + size)[None])
        for layer, own in zip(blocks, settings, strict=True):
            cached = {name: cache.buffers[f"{name}.{layer}"] for name in ("keys", "values")}
            new = {name: buffer[past : past + size] for name, buffer in cached.items()}
            given = shared | own | {"hidden": hidden}
            given |= self._with_weights(layer, project).forward(given, into=new).results
            given |= {name: buffer[:extent] for name, buffer in cached.items()}
            given |= attend.forward(given).results
            hidden = self._with_weights(layer, finish).forward(given).results["hidden"]
        cache.length += count
        return self.held.machine.get(hidden)[:, :count]

    def _without_weights(self, recipe: LayerRecipe) -> LoadedTwoWay:
        return self._shared.get(recipe, partial(self._load, None))

    def _with_weights(self, layer: int, recipe: LayerRecipe) -> LoadedTwoWay:
        if layer not in self._own:
            self._own[layer] = self.held.fixed(self.indices(layer)), Recent(_PROGRAMS_A_LAYER)
        fixed, programs = self._own[layer]
        return programs.get(recipe, partial(self._load, fixed))

    def _load(self, fixed: Fixed | None, recipe: LayerRecipe) -> LoadedTwoWay:
        return LoadedTwoWay(self.held.machine, build(self._language, recipe), fixed)


@dataclass(frozen=True)
class LayerSegment:
    """A stage runs this span as it does a `ProgramSegment`."""

    decoder: Decoder
    layers: Layers
    buffers: tuple[int, ...] = ()

    def efforts(self, action: Forward, inputs: tuple[TensorSpec, ...]) -> Efforts:
        return self.layers.efforts(inputs, [self.decoder.held.specs[n] for n in action.trained])

    def forward(self, action: Forward, arrays: Arrays, buffers: Mapping[int, Buffer]) -> Pass:
        decoder, layers, span = self.decoder, self.layers, self.layers.span
        (name, first), *_ = arrays.items()
        rows, length = first.shape[:2]
        given = self._shared_inputs(arrays, rows, length)
        hidden: Buffer = first
        own = decoder.block_inputs(layers.blocks, given["positions"])
        trained = set(action.trained) if action.ticket is not None else set()
        learns, tapes = action.ticket is not None and name in action.wanted, {}
        for layer in range(span.start, span.stop):
            learning = [key for key, index in decoder.indices(layer).items() if index in trained]
            recipe = LayerRecipe("block", rows, length, is_training=action.training)
            recipe = recipe._replace(learning=frozenset(learning + ["hidden"] * learns))
            inputs = {"hidden": hidden}
            if layer in layers.blocks:
                recipe = recipe._replace(skips_adapters=span.skips_adapters)
                inputs |= own[layer - layers.blocks.start]
            elif layer:
                results = (LOGITS,) * span.gives_logits + (LOSS,) * (TARGETS in arrays)
                recipe = recipe._replace(part="head", scored=layers.scored(length), results=results)
            else:
                part, inputs = decoder.embedding_inputs(first, given["positions"])
                recipe = recipe._replace(part=part)
                inputs |= {f"{n}.slots": _slots(inputs[n])[1] for n in TABLES if n in inputs}
            tape = decoder.run(layer, recipe, given | inputs, seed=action.seed)
            hidden = tape.results.get("hidden")
            if learns := bool(tape.differentiable):
                tapes[layer] = tape
        names = {n: f"{HIDDEN}.{span.stop}" if n == "hidden" else n for n in tape.results}
        outputs = {names[n]: decoder.held.machine.get(each) for n, each in tape.results.items()}
        differentiable = {names[n]: shape for n, shape in tape.differentiable.items()}
        return Pass(outputs, {}, differentiable, partial(self._backward, tapes, name))

    def _backward(
        self, tapes: dict[int, Tape], first: str, gradients: Arrays, accumulates: bool
    ) -> Arrays:
        held = self.decoder.held
        found: Buffers = {name.partition(".")[0]: each for name, each in gradients.items()}
        for layer, tape in reversed(tapes.items()):
            indices = self.decoder.indices(layer)
            totals = partial(held.gradient_of, indices) if accumulates else None
            found = tape.backward(found, totals)
            for role in (role for role in TABLES if role in found and accumulates):
                skipped = self.decoder.skeleton.language.padding_token if role == "tokens" else None
                rows = _slots(tape.inputs[GIVEN + role])[0].tolist()
                held.add_rows(indices[f"{role}.weight"], rows, found[role], skipped)
        return {first: held.machine.get(found["hidden"])} if "hidden" in found else {}

    def _shared_inputs(self, arrays: Arrays, rows: int, length: int) -> Buffers:
        """Without a mask, a break in the positions begins another text, as in `transformers`."""
        language = self.decoder.skeleton.language
        positions = arrays.get(calls.POSITIONS, np.tile(np.arange(length), (rows, 1)))
        _require_below(positions, language.positions, calls.POSITIONS)
        given = {"positions": positions}
        if calls.MASK in arrays:
            queries, keys = np.ones_like(positions), arrays[calls.MASK].astype(np.int64)
        else:
            queries = keys = np.cumsum(np.diff(positions, prepend=0) != 1, -1)
        if (targets := arrays.get(TARGETS)) is not None:
            _require_below(targets[targets != IGNORED_LABEL], language.vocabulary, TARGETS)
            given["targets"] = targets
        return given | {"query_groups": queries, "key_groups": keys}


def _slots(rows: Array) -> tuple[Array, Array]:
    """Return the distinct rows that are looked up, and each lookup's place among them."""
    distinct = np.unique(rows)
    return distinct, np.searchsorted(distinct, rows)


def _require_below(numbers: Array, limit: int, name: str) -> None:
    if numbers.size and not 0 <= numbers.min() <= numbers.max() < limit:
        raise TaskError(f"the call's {name} must be from 0 to {limit - 1}")
