"""A causal language model that the miners build from its options, and run on any length."""

import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import CausalLMOutput

from market.base.errors import InputError, TensorbidError
from market.compute.program.tensors import TensorSpec
from market.compute.stages import calls
from market.compute.stages.calls import EMBEDDED, IDS, LOGITS, LOSS, MASK, POSITIONS, TARGETS
from market.compute.stages.language.spans import Layers, Skeleton
from market.compute.stages.units import units_of
from market.compute.stages.work import Holding
from market.compute.training.columns import IGNORED_LABEL
from node.poster.models.capture import spec_of
from node.poster.stages.model.adapters import are_adapters_off, with_adapters
from node.poster.stages.model.client import FalseWorkError, ModelSplit, StageClient
from node.poster.stages.model.families import (
    FAMILIES,
    UndescribedError,
    build_empty,
    describe,
    model_class,
)
from node.poster.stages.model.mirror import Mirror, is_as_built, validate_unaltered
from node.poster.stages.model.passes import Hop, HopCode, MicroBatch, Passes
from node.poster.stages.model.remote_tensors import RemoteTensors
from node.poster.stages.model.sources import ModelSource, pretrained_in
from node.poster.stages.splitting import Run, TensorGroup, split, tensor_memory
from node.poster.usercode import user_errors

log = logging.getLogger(__name__)

WORKER_MEMORY = 256 << 20
"""This covers the worker itself, an arriving blob, and one pass's intermediate results."""
PROMPT_TOKENS = 256
"""One call carries at most this many tokens of a prompt."""
_CACHED_TOKENS = 2048
_MOST_CACHED_TOKENS = 16384
_TRAINED_TOKENS = 512
_KEPT_WIDTHS = 40
"""For each token, a block keeps about this many vectors for its backward pass."""
_MICRO_BATCHES = 4
_UNUSED = {"use_cache": (None, True, False), "return_dict": (None, True)}
_Route = list[tuple[int, Layers]]


def language_of(source: ModelSource, mirror: Mirror) -> "LanguageModel | None":
    """Return None if miners cannot build the model from its config, so that it must be traced."""
    model = pretrained_in(source.module)
    config = model.config
    if config.model_type not in FAMILIES or type(model) is not model_class(config):
        return None
    try:
        language = LanguageModel(mirror)
    except (UndescribedError, InputError) as error:
        log.warning("The model is traced, and cannot generate: %s.", str(error).rstrip("."))
        return None
    # A module may have been altered since it was built.
    own = {name: source.specs[name] for name in source.parameters}
    return language if language.specs == own and is_as_built(model, language.built) else None


class LanguageModel:
    def __init__(self, mirror: Mirror) -> None:
        self._model = model = pretrained_in(mirror.module)
        """This is the model as the caller sees and changes it."""
        name = next(name for name, each in mirror.module.named_modules() if each is model)
        self._outer = name and f"{name}."
        with user_errors("Building the model from its config", "Check the config."):
            self.built = build_empty(model.config)
        self._plain = describe(self.built)
        self.language = with_adapters(self._plain, model, self._outer)
        self.skeleton = Skeleton(self.language)
        self.specs = {spec.name: spec for layer in self.skeleton.specs for spec in layer.values()}
        self._spans: list[tuple[int, int, int]] = []
        """The stage, the first layer and the end of each run of layers."""
        self._layers = cache(self._build_layers)
        self.room = min(_CACHED_TOKENS, 2 * self.language.positions)
        """The tokens that a replica's KV caches may hold together."""

    def validate(self) -> None:
        """Raise if the caller has changed the model in a way that the stages would ignore."""
        validate_unaltered(self._model, self.built)
        with suppress(UndescribedError):
            if with_adapters(self._plain, self._model, self._outer) == self.language:
                return
        raise InputError(
            "An adapter was added, removed or changed, and miners keep those that the model had "
            "at first. Undo that, and make the change before the model is distributed."
        )

    def split(
        self, offers: Sequence[int], stages: int | None, replicas: int, remote: RemoteTensors
    ) -> ModelSplit:
        """A head that is tied to the embedding stays with it, so each pass ends where it began.

        Weights that never change may be on two stages instead, which saves a pass one round trip.
        """

        def fit(together: list[list[int]], room: int, count: int | None) -> list[Run]:
            groups = {self._group(layers, trained, room): layers for layers in together}
            layers_of.update(groups)
            return split(list(groups), offers, WORKER_MEMORY, count, replicas)

        # Without adapters, there is room to train a frozen weight later.
        training, trained = remote.is_training, None
        if training:
            trained = remote.trained() if self.language.adapters else set(self.specs)
        head, positions = self.skeleton.head, self.language.positions
        layers_of: dict[TensorGroup, list[int]] = {}
        is_tied = self.language.is_tied
        apart = [[layer] for layer in range(head + 1)]
        together = [[0, head], *apart[1:-1]] if is_tied else apart
        runs = fit(together, self.room, stages)
        if is_tied and not training and len(runs) > 1:
            with suppress(InputError):
                runs, together = fit(apart, self.room, len(runs)), apart
        # The caches get what memory these stages have to spare.
        with suppress(InputError):
            while 2 * self.room <= min(_MOST_CACHED_TOKENS, 16 * positions):
                runs = fit(together, 2 * self.room, len(runs))
                self.room *= 2
        stage_of = {layer: n for n, run in enumerate(runs) for g in run for layer in layers_of[g]}
        self._spans = []
        for stage, run in itertools.groupby(range(head + 1), stage_of.__getitem__):
            layers = list(run)
            self._spans.append((stage, layers[0], layers[-1] + 1))
        largest = max(sum(group.effort for group in run) for run in runs)
        # One call must be able to take the longest likely sequence, forward or backward.
        longest = min(positions, _CACHED_TOKENS)
        effort = (4 if training else 2) * largest * longest // _TRAINED_TOKENS
        cached = self._cached_units()
        return ModelSplit(runs, replicas, WORKER_MEMORY, effort, cached, language=self.language)

    def forward(
        self,
        passes: Passes,
        micro_batches: int | None,
        training: bool,
        /,
        input_ids: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        logits_to_keep: int = 0,
        return_logits: bool | None = None,
        **others: object,
    ) -> CausalLMOutput:
        for name, value in others.items():
            if not any(value is each for each in _UNUSED.get(name, (None, False))):
                raise InputError(f"A distributed language model takes no {name}. Leave it out.")
        inputs = self._inputs(input_ids, inputs_embeds, attention_mask, position_ids, labels)
        is_count = isinstance(logits_to_keep, int) and logits_to_keep >= 0
        if not is_count or (logits_to_keep and labels is not None):
            raise InputError(
                "logits_to_keep must be a count of positions, and goes without labels."
            )
        if return_logits is None:
            return_logits = not (training and torch.is_grad_enabled())
        gives_logits = labels is None or return_logits
        wanted = [LOGITS] * gives_logits + [LOSS] * (labels is not None)
        rows, client = len(next(iter(inputs.values()))), passes.client
        count = client.replicas * (micro_batches or (_MICRO_BATCHES if client.stages > 1 else 1))
        columns = [tensor.tensor_split(min(count, rows)) for tensor in inputs.values()]
        parts = [dict(zip(inputs, part, strict=True)) for part in zip(*columns, strict=True)]
        route, draws = (
            self.route(logits_to_keep, gives_logits),
            training and self.language.drops_out,
        )
        batches = [MicroBatch(self._hops(part, route, draws), part, wanted) for part in parts]
        found = dict(zip(wanted, zip(*passes.run(batches, training), strict=True), strict=True))
        output: dict[str, Any] = {}
        if labels is not None:
            if num_items_in_batch is None:
                num_items_in_batch = (inputs[TARGETS] != IGNORED_LABEL).sum()
            output[LOSS] = torch.stack(found[LOSS]).sum() / num_items_in_batch
        if gives_logits:
            output[LOGITS] = torch.cat(found[LOGITS]) if len(parts) > 1 else found[LOGITS][0]
        return CausalLMOutput(**output)

    def route(self, last: int, gives_logits: bool = True) -> _Route:
        """Return each stage that a pass visits, in order, with the layers that it runs."""
        head = self.skeleton.head
        options = {"last": last, "gives_logits": gives_logits}
        route, skips = [], are_adapters_off(self._model)
        for stage, start, stop in self._spans:
            own = options if stop > head else {}
            span = calls.LayerSpan(start=start, stop=stop, skips_adapters=skips, **own)
            route.append((stage, self._layers(span)))
        return route

    def check_tokens(self, tokens: Sequence[int], length: int) -> None:
        language, least, most = self.language, min(tokens), max(tokens)
        if not 0 <= least <= most < language.vocabulary:
            raise InputError(
                f"The model knows tokens 0 to {language.vocabulary - 1}, and was given "
                f"{least if least < 0 else most}. Use its own tokenizer."
            )
        if length > language.positions:
            raise InputError(
                f"The model reads at most {language.positions} tokens, and was given {length}. "
                "Shorten the text."
            )

    def _cached_units(self) -> int:
        """Return the most that a stage can earn on the requests that are open at one moment.

        They have `room` tokens at most, which on average follow half of the longest context.
        """
        past = min(self.room, self.language.positions) // 2
        given: tuple[TensorSpec, ...] = (TensorSpec(name=IDS, dtype="int64", shape=(1, 1)),)
        units = Counter[int]()
        for stage, layers in self.route(last=1):
            units[stage] += units_of(layers.effort(given, past), given[0].bytes)
            given = layers.outputs(given)
        return self.room * max(units.values())

    def _build_layers(self, span: calls.LayerSpan) -> Layers:
        return Layers(self.skeleton, span, Holding(parameters=tuple(self.specs.values()), blobs=()))

    def _group(self, layers: Sequence[int], trained: set[str] | None, room: int) -> TensorGroup:
        """`trained` is None if no weight can change, and each is then held only as digits.

        Any other weight also has digits while it generates.
        """
        skeleton, language, training = self.skeleton, self.language, trained is not None
        specs = {spec.name: spec for layer in layers for spec in skeleton.specs[layer].values()}
        size = sum(spec.bytes for spec in specs.values())
        memory = sum(tensor_memory(s.bytes, name in (trained or ())) for name, s in specs.items())
        memory += training * size // 2
        if not 0 < layers[0] < skeleton.head:
            memory += size  # The vocabulary's matrix is held twice while it is loaded.
        if 0 < layers[0] < skeleton.head:
            # A cache has up to a quarter to spare, and a saved state holds a copy of it.
            memory += 9 * room * skeleton.cached_bytes // 4
            memory += training * _TRAINED_TOKENS * _KEPT_WIDTHS * 4 * language.width
        elif layers[-1] == skeleton.head:
            memory += training * _TRAINED_TOKENS * 3 * 4 * language.vocabulary
        effort = sum(skeleton.layer_effort(layer, 1, _TRAINED_TOKENS) for layer in layers)
        return TensorGroup(tuple(specs), memory, effort)

    def _hops(self, inputs: Mapping[str, Tensor], route: _Route, draws: bool) -> list[Hop]:
        first, *others = (spec_of(name, tensor) for name, tensor in inputs.items())
        hops = []
        for stage, layers in route:
            given = (first, *(spec for spec in others if spec.name != TARGETS or layers.has_head))
            outputs, prepare = layers.outputs(given), partial(self._prepare, layers, given, draws)
            hops.append(Hop(stage, given, outputs, layers.reads, (), prepare))
            first = outputs[0]
        return hops

    def _prepare(
        self,
        layers: Layers,
        given: tuple[TensorSpec, ...],
        draws: bool,
        trained: frozenset[str],
        _: object,
    ) -> HopCode:
        return HopCode(layers.span, layers.efforts(given, [self.specs[n] for n in trained]), draws)

    def _inputs(
        self,
        ids: Tensor | None,
        embedded: Tensor | None,
        mask: Tensor | None,
        positions: Tensor | None,
        labels: Tensor | None,
    ) -> dict[str, Tensor]:
        """Check the inputs here, since a stage that refuses a call has to be rebuilt."""
        first, width = ids if embedded is None else embedded, self.language.width
        extra = () if embedded is None else (width,)
        if (ids is None) == (embedded is None) or not (
            isinstance(first, Tensor)
            and first.ndim >= 2
            and first.numel()
            and first.shape[2:] == extra
            and first.is_floating_point() == bool(extra)
        ):
            raise InputError(
                "Give input_ids as an integer tensor of rows by tokens, "
                f"or inputs_embeds of rows by tokens by {width}."
            )
        size = first.shape[:2]
        inputs = {EMBEDDED: first.float()} if extra else {IDS: first.long()}
        self.check_tokens([0] if extra else _extremes(first), size[1])
        if isinstance(positions, Tensor) and positions.shape == (1, size[1]):
            positions = positions.expand(size)
        for name, tensor in ((MASK, mask), (POSITIONS, positions), ("labels", labels)):
            if tensor is not None and not (isinstance(tensor, Tensor) and tensor.shape == size):
                raise InputError(
                    f"{name} must be a tensor of shape {tuple(size)}, as the tokens are."
                )
        if mask is not None:
            inputs[MASK] = mask.bool()
        if positions is not None:
            if not 0 <= positions.min() <= positions.max() < self.language.positions:
                raise InputError(f"position_ids must be from 0 to {self.language.positions - 1}.")
            inputs[POSITIONS] = positions.long()
        if labels is not None:
            self.check_tokens(_extremes(labels.masked_fill(labels == IGNORED_LABEL, 0)), 0)
            inputs[TARGETS] = functional.pad(labels[:, 1:].long(), (0, 1), value=IGNORED_LABEL)
        return inputs


def _extremes(tokens: Tensor) -> list[int]:
    return [int(each) for each in tokens.aminmax()]


class StageDecoder:
    """Gives each request to the replica that has the fewest."""

    def __init__(self, language: LanguageModel, remote: RemoteTensors) -> None:
        model = pretrained_in(remote.source.module)
        self.config, self.generation_config = model.config, model.generation_config
        self._language, self._remote = language, remote
        self.room = language.room
        self._requests: list[dict[int, int]] = [{} for _ in range(remote.hired().replicas)]
        """For each replica, the length of each open request."""
        self._numbers = itertools.count(1)

    def open(self) -> "StageRequest":
        with self._remote.lock:
            self._remote.synchronise()
            replica = min(range(len(self._requests)), key=lambda n: len(self._requests[n]))
            number, others = next(self._numbers), self._requests[replica]
            others[number] = 0
            return StageRequest(self._language, self._remote.hired(), replica, number, others)


class StageRequest:
    def __init__(
        self,
        language: LanguageModel,
        client: StageClient,
        replica: int,
        number: int,
        requests: dict[int, int],
    ) -> None:
        self._language, self._client = language, client
        self._number, self._label, self._requests = number, f"request {number}", requests
        self._route = [(client.shard(n, replica), layers) for n, layers in language.route(last=1)]
        self._past = 0

    def extend(self, tokens: Sequence[int]) -> Tensor:
        if not tokens:
            raise InputError("A prompt needs at least one token.")
        self._language.check_tokens(tokens, self._past + len(tokens))
        self._requests[self._number] = self._past + len(tokens)
        if sum(self._requests.copy().values()) > self._language.room:
            raise InputError(
                f"The miners' caches hold {self._language.room:,} tokens in all. Generate fewer "
                "rows or tokens at once, or use more stages."
            )
        for start in range(0, len(tokens), PROMPT_TOKENS):
            logits = self._pass(tokens[start : start + PROMPT_TOKENS])
        if found := [each for each in self._client.false_calls() if self._label in each.calls]:
            raise FalseWorkError(found)
        return logits

    def close(self) -> None:
        if self._requests.pop(self._number, None) is not None:
            for shard in (shard for shard, layers in self._route if layers.blocks):
                with suppress(TensorbidError):
                    self._client.send(shard, calls.Release(caches=(self._number,)), self._label)

    def _pass(self, tokens: Sequence[int]) -> Tensor:
        client, arrays = self._client, {IDS: np.array([tokens], np.int64)}
        given: tuple[TensorSpec, ...] = (TensorSpec.of(IDS, arrays[IDS]),)
        for shard, layers in self._route:
            action = calls.Extend(span=layers.span, cache=self._number, past=self._past)
            effort = layers.effort(given, self._past)
            future = client.send(shard, action, self._label, arrays, effort)
            given = layers.outputs(given)
            arrays = client.receive(shard, future, given)[1]
        self._past += len(tokens)
        return torch.tensor(arrays[LOGITS][0, 0])
