"""Reads a Hugging Face model's structure, and then its weights one tensor at a time."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import safe_open
from torch import Tensor, nn

from market.base.errors import InputError
from market.base.text import printable
from market.compute.program.tensors import Array
from node.poster.models.capture import named_tensors
from node.poster.models.hub import find_file, loading, quietly, save_processors
from node.poster.usercode import user_errors

# isort: split
# This import follows that of `hub`, whose error says how to install the library.
import transformers

from node.poster.stages.model.families import fill_buffers

log = logging.getLogger(__name__)

_FILES = ("model.safetensors", "pytorch_model.bin")
Stored = dict[str, tuple[tuple[int, ...], Callable[[], Tensor]]]
"""This maps each stored key to its shape and to a function that reads it."""


def open_pretrained(
    name: str, changes: Mapping[str, Any]
) -> tuple[nn.Module, Callable[[str], Array]]:
    """Return the model without weights, and a reader of them. `changes` apply to its config."""
    fix = "Check the name or folder. A model that needs its own code is not supported."
    with loading(name, fix):
        model = _build(name, changes)
        stored = _renamed(model, _stored(name))
        own = model.state_dict(keep_vars=True)
        # A tied tensor may be stored under any of its keys.
        keys = {id(own[key]): key for key in reversed(own) if key in stored}
        names = named_tensors(model)
        readers = {
            name: stored[keys[id(tensor)]][1]
            for name, tensor in names.items()
            if id(tensor) in keys and stored[keys[id(tensor)]][0] == tensor.shape
        }
        missing = [key for key, _ in model.named_parameters() if key not in readers]
        fresh = _start_afresh(model, name, missing)

    def read(key: str) -> Array:
        with user_errors(f"Reading {key} of {printable(name)}", "Download or save it again."):
            tensor = readers[key]() if key in readers else fresh.get(key, names[key])
            return tensor.detach().to(names[key].dtype, copy=True).numpy()

    return model, read


def save_description(model: Any, origin: str | None, folder: Path) -> None:
    """Write everything in a model's folder except its weights."""
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.float32
    with quietly():
        model.config.save_pretrained(folder)
        if model.can_generate():
            # `save_pretrained` refuses some configs that the library reads without complaint.
            model.generation_config.to_json_file(folder / "generation_config.json")
        with suppress(OSError, ValueError, ImportError):  # The origin may be out of reach by now.
            if origin:
                save_processors(origin, folder)


def _build(name: str, changes: Mapping[str, Any]) -> Any:
    config, unused = transformers.AutoConfig.from_pretrained(
        name, trust_remote_code=False, return_unused_kwargs=True, **changes
    )
    if unknown := sorted(unused.keys() & changes.keys()):
        raise InputError(f"The config of {name} has no {unknown[0]!r}. Check `config`.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantised. Use the model that it was made from.")
    kinds = [getattr(transformers, each, None) for each in config.architectures or ()]
    kind = kinds[0] if kinds else transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise InputError(
            f"{name} names no class that transformers has. "
            'Name one with config={"architectures": ["..."]}.'
        )
    with torch.device("meta"):
        model = kind._from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
    fill_buffers(model)
    if model.can_generate() and find_file(name, "generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model.eval()


def _stored(name: str) -> Stored:
    for file in _FILES:
        if whole := find_file(name, file):
            return _contents(whole)
        if index := find_file(name, f"{file}.index.json"):
            stored: Stored = {}
            for part in sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values())):
                if Path(part).name != part or not (path := find_file(name, part)):
                    raise InputError(f"{name} lacks {printable(part)}. Download or save it again.")
                stored |= _contents(path)
            return stored
    raise InputError(f"{name} has no {' or '.join(_FILES)}. Save the model with save_pretrained.")


def _contents(path: str) -> Stored:
    """Each read maps the file anew, so that what was read before does not stay in memory."""
    if path.endswith(".bin"):
        load = partial(torch.load, path, map_location="cpu", weights_only=True, mmap=True)
        return {key: (t.shape, partial(lambda key: load()[key], key)) for key, t in load().items()}

    def read(key: str) -> Tensor:
        with safe_open(path, "pt") as file:
            return cast(Tensor, file.get_tensor(key))

    with safe_open(path, "pt") as file:
        keys = file.keys()
        return {key: (tuple(file.get_slice(key).get_shape()), partial(read, key)) for key in keys}


def _renamed(model: Any, stored: Stored) -> Stored:
    """Rename the stored keys to the model's own, by the library's rules for older files."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, dot_natural_key, rename_source_key

    rules = [
        rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)
    ]
    own, renamed = model.state_dict(), {}
    for key in sorted(stored, key=dot_natural_key):
        names = (
            rename_source_key(key, r, [], model.base_model_prefix, own)[0] for r in (rules, [])
        )
        renamed[next((name for name in names if name in own), key)] = stored[key]
    return renamed


def _start_afresh(model: Any, name: str, missing: Iterable[str]) -> dict[str, Tensor]:
    """Initialise a missing head. If a tensor of the body is missing, the files do not fit."""
    fresh: dict[str, Tensor] = {}
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    for key in missing:
        if key.startswith(body) and ".pooler." not in f".{key}":
            raise InputError(
                f"The files of {name} have no {key!r} of the shape that its config gives. "
                "Load it with transformers, and pass the module."
            )
        owner, _, last = key.rpartition(".")
        layer = model.get_submodule(owner)
        shapes = dict(layer._parameters)
        layer._parameters |= {
            each: nn.Parameter(torch.zeros(shape.shape))
            for each, shape in shapes.items()
            if shape is not None
        }
        with torch.no_grad():
            model._init_weights(layer)
        fresh[key] = layer._parameters[last]
        layer._parameters |= shapes
    if fresh:
        log.warning("%s has no weights for %s, which start afresh.", name, ", ".join(fresh))
    return fresh
