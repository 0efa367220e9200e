"""Load starting weights from a file, and freeze the chosen ones. No file's code is ever run."""

import logging
import pickle
import struct
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from market.base.errors import InputError
from market.base.text import printable
from node.poster.records.adapter_folder import CONFIG_FILE
from node.poster.records.model_folder import MODEL_FILE

log = logging.getLogger(__name__)

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = ("module.", "_orig_mod.", "model.")
"""DataParallel, torch.compile and Lightning put these before each key."""
_UNREADABLE = (RuntimeError, EOFError, ValueError, LookupError, struct.error, SafetensorError)


def load_weights(module: nn.Module, path: Path) -> set[str]:
    """Load the weights, and return the keys left as they were: a last layer of another shape."""
    if (path / CONFIG_FILE).is_file():
        raise InputError(f"{path} holds adapters. Name it as the model, or set [model] lora.")
    own, path = module.state_dict(keep_vars=True), path / MODEL_FILE if path.is_dir() else path
    found = _unwrapped(read_weights(path), own)
    reshaped = [
        key for key in own if key in found and not is_lazy(own[key])
        if own[key].shape != found[key].shape
    ]  # fmt: skip
    names = [name for name, _ in module.named_parameters()]
    last_layer = names[-1].rpartition(".")[0] if names else ""
    head = {name for name in names if name.rpartition(".")[0] == last_layer}
    if wrong := [key for key in reshaped if key not in head or len(head) == len(own)]:
        raise InputError(
            f"{path} has {wrong[0]!r} with shape {tuple(found[wrong[0]].shape)}, and the model has "
            f"{tuple(own[wrong[0]].shape)}. Give the weights of this very model."
        )
    # A tied tensor may be saved under just one of its keys.
    loaded = {id(own[key]) for key in found if key in own}
    missing = [k for k in own if id(own[k]) not in loaded and not k.endswith("batches_tracked")]
    extra = [key for key in found if key not in own]
    if missing or extra:
        fault = f"lacks {few(missing)}" if missing else f"has {few(extra)}, which the model lacks"
        raise InputError(f"{path} {fault}. Give the weights of this very model.")
    fresh = head if reshaped else set()
    if fresh:
        log.warning("%s has another last layer, so %s start afresh.", path, few(sorted(fresh)))
    module.load_state_dict({k: v for k, v in found.items() if k not in fresh}, strict=False)
    return fresh


def freeze(module: nn.Module, patterns: Sequence[str]) -> None:
    """Freeze each parameter whose name, or the name of a module that holds it, fits a pattern."""
    for parameter in matching(module, patterns, "[model] freeze"):
        parameter.requires_grad_(False)


def matching(module: nn.Module, patterns: Sequence[str], setting: str) -> Iterator[nn.Parameter]:
    named = dict(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        names = [n for n in named if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not names:
            raise InputError(
                f"{setting} has {pattern!r:.80}, which matches no parameter. "
                f"The model has {few(list(named))}."
            )
        yield from map(named.__getitem__, names)


def read_weights(path: Path) -> object:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check [model] weights.") from None
    except (pickle.UnpicklingError, *_UNREADABLE):
        raise InputError(
            f"{path} is damaged, or holds more than weights, or is in a format from before PyTorch "
            "1.6 that this torch refuses. Save it with torch.save(module.state_dict(), path), or "
            "as safetensors."
        ) from None


def _unwrapped(found: object, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if isinstance(found, Mapping):
        found = next((found[k] for k in _CONTAINERS if isinstance(found.get(k), Mapping)), found)
    if not isinstance(found, Mapping) or not all(map(torch.is_tensor, found.values())):
        raise InputError("[model] weights is not a state_dict(). Save module.state_dict() alone.")
    state = {str(key): tensor for key, tensor in found.items()}
    for prefix in _WRAPPERS:
        if not state.keys() & own.keys() and all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): tensor for key, tensor in state.items()}
    return state


def few(names: Sequence[str]) -> str:
    """Return the first names for a message, and how many more there are."""
    shown = ", ".join(repr(printable(name, 80)) for name in names[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
