"""Run some layers of a causal language model with `transformers`' own classes.

The whole model is built with no weights. Its own `forward` makes the masks and the positions,
passes over the layers that are elsewhere, and is left after the last that is here.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from market.base.errors import TaskError
from market.base.text import printable
from market.compute.program.effort import CALL, ELEMENT
from market.compute.program.interpreter import torch_errors
from market.compute.program.tensors import TensorSpec
from market.compute.stages import calls
from market.compute.stages.calls import EMBEDDED, HIDDEN, IDS, LOGITS, LOSS, TARGETS, LayerSpan
from market.compute.stages.segments import Tensors
from market.compute.stages.units import BYTE
from market.compute.stages.work import Holding, Language

_LARGEST_SETTING = 1 << 32
_LARGEST_BUFFER = 1 << 16
_DEPTHS = ("num_hidden_layers", "n_layer")
_UNDECLARED = ("head_dim",)
"""Some families read these settings without declaring them."""
_ROPES = ("default", "linear", "llama3", "yarn")
"""Only these are allowed. The others remember the longest sequence that they have seen."""
_NOTHING = torch.empty(0, device="meta")
_BLOCK_CALLS = 60
_LOADED_WEIGHT = 3 * ELEMENT
"""Reading a weight costs this much. With few tokens, memory is slower than the arithmetic."""


def describe(config: Any) -> Language:
    """Return what miners are told of a config: its family's own settings, and no choice of code."""
    settings = config.to_dict()
    kept = {name: settings[name] for name in sorted(_settings_of(type(config)) & settings.keys())}
    version = transformers.__version__
    return Language(family=config.model_type, library=version, config=json.dumps(kept))


def model_class(config: Any) -> Any:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


class _LeftError(Exception):
    """This carries a span's result out of the model's `forward`."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class _KeysAndValues(transformers.Cache):
    """This cache keeps every position, and leaves sliding windows to the attention mask."""

    def __init__(self, tensors: Tensors, past: int) -> None:
        super().__init__(layers=[])
        self._tensors, self._past = tensors, past

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *_: Any, **__: Any) -> Any:
        for name, new in zip(_cache_names(layer_idx), (key_states, value_states), strict=True):
            old = self._tensors.get(name, new[:, :, :0])
            self._tensors[name] = torch.cat([old, new], -2).contiguous()
        return tuple(self._tensors[name] for name in _cache_names(layer_idx))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._past + query_length, 0


class Skeleton:
    def __init__(self, language: Language, device: torch.device | str = "cpu") -> None:
        if language.library != transformers.__version__:
            needed = f"the job needs transformers {language.library}"
            raise TaskError(printable(f"{needed}, and this node has {transformers.__version__}"))
        with _library_errors("building the model"):
            self.model = _build(language, device)
            config, body = self.model.config, self.model.base_model
            self.width, self.vocabulary = int(config.hidden_size), int(config.vocab_size)
            self.positions: int = config.max_position_embeddings
            self.heads: int = config.num_attention_heads
            self.head_width: int = getattr(config, "head_dim", None) or self.width // self.heads
            self.cached_heads: int = getattr(config, "num_key_value_heads", None) or self.heads
            (blocks,) = (child for child in body.children() if isinstance(child, nn.ModuleList))
        self.head: int = len(blocks) + 1
        """This is the number of the last layer."""
        self.specs: list[dict[str, TensorSpec]] = [{} for _ in range(self.head + 1)]
        """These are each layer's parameters. A tied one is in two layers, under its first name."""
        self.products = [0] * (self.head + 1)
        """This counts, for each layer, the weights that multiply each token."""
        self._slots: dict[str, list[tuple[dict[str, Any], str]]] = {}
        self._span, self._given = LayerSpan(start=0, stop=1), _NOTHING
        self._survey(blocks)
        self._sides = [sum(sum(spec.shape) for spec in layer.values()) for layer in self.specs]

    def layers(self, span: LayerSpan, holding: Holding) -> "Layers":
        return Layers(self, span, holding)

    @contextmanager
    def running(self, span: LayerSpan, given: Tensor, tensors: Tensors) -> Iterator[None]:
        """Lend the model its tensors. Its reference cycles would keep any that stayed alive."""
        self._span, self._given = span, given
        places = [(*slot, tensor) for name, tensor in tensors.items() for slot in self._slots[name]]
        for parameters, key, tensor in places:
            parameters[key] = tensor
        try:
            with _library_errors("running the model"):
                yield
        finally:
            self._given = _NOTHING
            for parameters, key, _ in places:
                parameters[key] = _NOTHING

    def layer_effort(self, layer: int, rows: int, length: int, past: int) -> int:
        tokens, weights = rows * length, self.products[layer]
        sides = self._sides[layer] if weights else 0
        effort = (2 * tokens + _LOADED_WEIGHT) * weights
        effort += 4 * ELEMENT * tokens * (sides + self.width)
        if not 0 < layer < self.head:
            return effort
        scores = tokens * (past + length) * self.heads * 4 * (self.head_width + ELEMENT)
        return effort + scores + _BLOCK_CALLS * CALL + ELEMENT * past * self.cached_bytes

    @property
    def cached_bytes(self) -> int:
        """One token takes this many bytes in one block's cache."""
        return 2 * 4 * self.cached_heads * self.head_width

    def _survey(self, blocks: nn.ModuleList) -> None:
        numbers = {id(m): n for n, block in enumerate(blocks, 1) for m in block.modules()}
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        for module in self.model.modules():
            is_table = isinstance(module, nn.Embedding)
            layer = numbers.get(id(module), 0 if is_table else self.head)
            for key, parameter in module.named_parameters(recurse=False):
                name, shape = names[id(parameter)], tuple(parameter.shape)
                self.specs[layer][name] = TensorSpec(name=name, dtype="float32", shape=shape)
                self._slots.setdefault(name, []).append((module._parameters, key))
                self.products[layer] += 0 if is_table or len(shape) < 2 else math.prod(shape)
            if is_table:
                module.sparse = True  # A dense gradient would fill a table for each micro-batch.
                module.forward = partial(self._look_up, module.forward)
        for number, block in enumerate(blocks, 1):
            block.forward = partial(self._pass_through, number, block.forward)

    def _look_up(self, table: Callable[..., Tensor], indices: Tensor) -> Tensor:
        return table(indices) if self._span.start == 0 else self._given.new_zeros(())

    def _pass_through(
        self, number: int, block: Callable[..., Tensor], hidden: Tensor, *rest: Any, **options: Any
    ) -> Tensor:
        start, stop = self._span.start, self._span.stop
        if number == min(start, self.head - 1):
            hidden = self._given
        if start <= number < stop:
            hidden = block(hidden, *rest, **options)
        if stop <= self.head and number >= stop - 1:
            raise _LeftError(hidden)
        return hidden


@dataclass
class Layers:
    """This is a span of a skeleton's layers. A stage runs it as it does a `GraphSegment`."""

    skeleton: Skeleton
    span: LayerSpan
    holding: Holding
    reads: dict[str, int] = field(init=False)
    writes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        span, specs = self.span, self.skeleton.specs
        needed = {spec for layer in specs[span.start : span.stop] for spec in layer.values()}
        if not (span.start < span.stop <= len(specs) and needed <= set(self.holding.parameters)):
            raise TaskError("the call names layers that the stage does not hold")
        names = {spec.name for spec in needed}
        self.reads = {name: n for name, n in self.holding.indices().items() if name in names}

    @property
    def has_head(self) -> bool:
        return self.span.stop > self.skeleton.head

    @property
    def blocks(self) -> range:
        """These are the span's blocks, numbered as the model numbers them."""
        return range(max(self.span.start, 1) - 1, min(self.span.stop, self.skeleton.head) - 1)

    def effort(self, inputs: tuple[TensorSpec, ...], past: int = 0) -> int:
        skeleton, span = self.skeleton, self.span
        rows, length = self._size(inputs, past)
        effort = (_BLOCK_CALLS + skeleton.head) * CALL + ELEMENT * rows * length * (past + length)
        for layer in range(span.start, span.stop):
            scored = min(span.last or length, length) if layer == skeleton.head else length
            effort += skeleton.layer_effort(layer, rows, scored, past)
        return effort + BYTE * sum(spec.bytes for spec in self.outputs(inputs))

    def outputs(self, inputs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        rows, length = self._size(inputs, 0)
        shapes: dict[str, tuple[int, ...]] = {}
        if not self.has_head:
            shapes[f"{HIDDEN}.{self.span.stop}"] = (rows, length, self.skeleton.width)
        elif self.span.gives_logits:
            shapes[LOGITS] = (rows, min(self.span.last or length, length), self.skeleton.vocabulary)
        if self.has_head and any(spec.name == TARGETS for spec in inputs):
            shapes[LOSS] = ()
        return tuple(TensorSpec(name=name, dtype="float32", shape=s) for name, s in shapes.items())

    def cache_specs(self, length: int) -> Iterator[TensorSpec]:
        skeleton = self.skeleton
        shape = (1, skeleton.cached_heads, length, skeleton.head_width)
        for block in self.blocks:
            for name in _cache_names(block):
                yield TensorSpec(name=name, dtype="float32", shape=shape)

    def extend(
        self, inputs: Tensors, tensors: Tensors, cached: Tensors, past: int
    ) -> tuple[Tensors, int]:
        """Add to `cached`, and return the outputs and the sequence's new length."""
        first, *others = inputs.values()
        if others or len(first) != 1:
            raise TaskError("a cache is for one sequence, with no mask")
        with torch.inference_mode():
            outputs = self.run(inputs, tensors, False, _KeysAndValues(cached, past))
        length = past + first.shape[1]
        shape = (1, self.skeleton.cached_heads, length, self.skeleton.head_width)
        # A state that held keys of another shape could not be opened.
        if any(tensor.shape != shape for tensor in cached.values()):
            raise TaskError("the model's keys have another shape than its config states")
        return outputs, length

    def _size(self, inputs: tuple[TensorSpec, ...], past: int) -> tuple[int, int]:
        """Return the number of rows and their length, or refuse inputs that do not fit."""
        skeleton, start = self.skeleton, self.span.start
        size = inputs[0].shape[:2] if inputs else ()
        tokens, vectors = ("int64", size), ("float32", (*size, skeleton.width))
        firsts = {f"{HIDDEN}.{start}": vectors} if start else {IDS: tokens, EMBEDDED: vectors}
        others = {calls.MASK: ("bool", size), calls.POSITIONS: tokens, TARGETS: tokens}
        if len(size) != 2 or any(
            (others if place else firsts).get(spec.name) != (spec.dtype, spec.shape)
            for place, spec in enumerate(inputs)
        ):
            raise TaskError("the call's arrays are not those that the layers take")
        if not (size[0] and 0 < size[1] <= skeleton.positions - past):
            raise TaskError(f"a sequence must have from 1 to {skeleton.positions} tokens")
        return size[0], size[1]

    def run(self, inputs: Tensors, tensors: Tensors, training: bool, cache: Any = None) -> Tensors:
        skeleton, span, model = self.skeleton, self.span, self.skeleton.model
        if model.training != training:
            model.train(training)
        (name, first), *_ = inputs.items()
        arguments = {key: inputs[key] for key in (calls.MASK, calls.POSITIONS) if key in inputs}
        arguments |= {EMBEDDED: first.detach()} if span.start else {name: first}
        with skeleton.running(span, first, tensors):
            try:
                logits = model(
                    **arguments, cache=cache, use_cache=cache is not None, logits_to_keep=span.last
                ).logits
            except _LeftError as left:
                return {f"{HIDDEN}.{span.stop}": left.hidden}
        outputs = {LOGITS: logits} if span.gives_logits else {}
        if TARGETS in inputs:
            scores, targets = logits.flatten(0, 1), inputs[TARGETS].flatten()
            outputs[LOSS] = functional.cross_entropy(scores, targets, reduction="sum")
        return outputs


def _cache_names(block: int) -> tuple[str, str]:
    return f"keys.{block}", f"values.{block}"


def _settings_of(kind: Any) -> set[str]:
    """Return a family's own settings. The shared ones choose outputs, types and kernels."""
    own, shared = (dataclasses.fields(each) for each in (kind, transformers.PreTrainedConfig))
    return {each.name for each in own}.union(_UNDECLARED) - {each.name for each in shared}


def _build(language: Language, device: torch.device | str) -> Any:
    kind, settings = transformers.CONFIG_MAPPING[language.family], json.loads(language.config)
    if unknown := sorted(settings.keys() - _settings_of(kind)):
        raise ValueError(f"{unknown[0]!r:.60} is not a setting of {language.family}")
    if any(not 1 <= settings.get(name, 1) <= calls.MAX_BLOCKS for name in _DEPTHS):
        raise ValueError(f"it must have from 1 to {calls.MAX_BLOCKS} blocks")
    _check_settings(settings, depth=3)
    config = kind(**settings)
    # The fused kernel cannot cap attention's scores.
    is_capped = getattr(config, "attn_logit_softcapping", None) is not None
    config._attn_implementation = "eager" if is_capped else "sdpa"
    with torch.device("meta"):
        model = model_class(config)(config)
    if any(buffer.numel() > _LARGEST_BUFFER for buffer in model.buffers()):
        raise ValueError("it has too large a buffer")
    fill_buffers(model)
    for module in model.modules():
        ropes = getattr(module, "rope_type", "default")
        if not set(ropes.values() if isinstance(ropes, dict) else [ropes]) <= set(_ROPES):
            raise ValueError(f"its rope_type is not one of {', '.join(_ROPES)}")
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = buffer.to(device)
    return model.eval()


def fill_buffers(model: Any) -> None:
    """Give the buffers of a model on the meta device the values that follow from its config."""
    for module in model.modules():
        for name, buffer in (buffers := dict(module.named_buffers(recurse=False))).items():
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
        if buffers:
            model._init_weights(module)


def _check_settings(value: object, depth: int) -> None:
    if isinstance(value, dict | list):
        if not depth:
            raise ValueError("its settings are nested too deeply")
        for each in value.values() if isinstance(value, dict) else value:
            _check_settings(each, depth - 1)
    elif isinstance(value, int) and abs(value) > _LARGEST_SETTING:
        raise ValueError("a setting is too large")


@contextmanager
def _library_errors(doing: str) -> Iterator[None]:
    try:
        with torch_errors(doing):
            yield
    except (TaskError, MemoryError, OSError, ImportError):
        raise  # All but `TaskError` are this machine's fault.
    except Exception as error:  # noqa: BLE001 - a stranger's config can make it raise anything
        reason = " ".join(str(error).split())
        raise TaskError(printable(f"{doing} failed: {type(error).__name__}: {reason}")) from None
