"""Where a model's structure and first weights come from."""

import copy
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from market.base.errors import InputError
from market.compute.program.tensors import Array
from market.settings.request import rewording
from node.poster.models.capture import named_tensors, spec_of, to_array
from node.poster.models.copying import check_no_shared_memory
from node.poster.models.weights import load_weights
from node.poster.records.adapter_folder import CONFIG_FILE
from node.poster.usercode import user_errors

_WEIGHT_FILES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")


class ModelSource:
    def __init__(
        self, module: nn.Module, origin: str | None, read: Callable[[str], Array] | None = None
    ) -> None:
        """With `read`, the module's parameters have shapes and no values."""
        self.name, self.module = origin or type(module).__name__, module
        self.origin = origin
        """The name or folder of a Hugging Face model, where its tokenizer is."""
        self.has_values = read is None
        tensors = named_tensors(module)
        self.parameters = [name for name, _ in module.named_parameters()]
        self.buffers = [name for name, _ in module.named_buffers()]
        if not self.parameters or any(map(is_lazy, tensors.values())):
            raise InputError("The model has no weights yet. If it has lazy layers, call it once.")
        if odd := [name for name in self.parameters if tensors[name].dtype != torch.float32]:
            raise InputError(
                f"The parameter {odd[0]!r} is {tensors[odd[0]].dtype}. Call module.float() first."
            )
        if read is None and any(tensor.is_meta for tensor in tensors.values()):
            raise InputError("The module is on the meta device. Give it one that has weights.")
        self.specs = {name: spec_of(name, tensor) for name, tensor in tensors.items()}
        self._read = read or (lambda name: to_array(name, tensors[name]))
        self._replaced: dict[str, Path] = {}
        self._folder: TemporaryDirectory[str] | None = None

    def read(self, name: str) -> Array:
        """Return the tensor's value as a new array."""
        array: Array = np.load(self._replaced[name]) if name in self._replaced else self._read(name)
        return np.require(array, requirements=["C", "W"])

    def replace(self, name: str, array: Array) -> None:
        """Keep a new value on disk, since the caller may lack the memory for the whole model."""
        self._folder = self._folder or TemporaryDirectory(prefix="tensorbid-weights-")
        path = self._replaced.get(name, Path(self._folder.name) / f"{len(self._replaced)}.npy")
        np.save(path, array, allow_pickle=False)
        self._replaced[name] = path


def open_source(
    model: object, module: nn.Module | None, config: Mapping[str, Any] | None
) -> ModelSource:
    if isinstance(model, nn.Module) and module is None and config is None:
        return _from_module(model, None)
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            "The model must be a Hugging Face name, a path or an nn.Module. "
            "`module` goes with the path of a weights file, and `config` with a name or a folder."
        )
    path = Path(model).expanduser()
    if module is not None:
        if config is not None or not isinstance(module, nn.Module):
            raise InputError("Give `module` an nn.Module, and no `config` with it.")
        return _from_module(module, path / "model.safetensors" if path.is_dir() else path)
    if path.is_file() or (path.suffix in _WEIGHT_FILES and not path.is_dir()):
        raise InputError(
            f"{path} can only hold weights. Give their module too: "
            "DistributedModel(path, module=MyModule())."
        )
    from node.poster.stages.model.pretrained import open_pretrained

    is_path = isinstance(model, os.PathLike) or model.startswith((".", "/", "~"))
    if is_path and not path.is_dir():
        raise InputError(f"There is no folder {path}. Check the model's path.")
    if (path / CONFIG_FILE).is_file():
        return _from_adapters(path, config)
    name = str(path if path.is_dir() else model)
    module, read = open_pretrained(name, config or {})
    return ModelSource(module, name, read)


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a Hugging Face model. This never imports `transformers`."""
    library = sys.modules.get("transformers")
    return library is not None and isinstance(module, library.PreTrainedModel)


def is_peft(module: nn.Module) -> bool:
    """Whether it is a `PeftModel`. This never imports `peft`."""
    library = sys.modules.get("peft")
    return library is not None and isinstance(module, library.PeftModel)


def pretrained_in(module: Any) -> Any:
    """Return the Hugging Face model that it is, or that it wraps as a `PeftModel`, or None."""
    inner = module.get_base_model() if is_peft(module) else module
    return inner if is_pretrained(inner) else None


def has_gradient_hook(parameter: Tensor, own: int = 0) -> bool:
    """Whether it has more hooks than the `own` that Tensorbid gave it."""
    hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return sum(len(each or ()) for each in hooks) > own


def _from_adapters(folder: Path, config: Mapping[str, Any] | None) -> ModelSource:
    from node.poster.models.merging import open_merged

    if config:
        raise InputError(
            f"{folder} holds adapters, which take no `config`. Use the folder that "
            f"`tensorbid job export {shlex.quote(str(folder))} --merged merged` writes."
        )
    model, origin = open_merged(folder)
    source = ModelSource(model, origin)
    source.name = model.name_or_path = str(folder)
    return source


def _from_module(module: nn.Module, weights: Path | None) -> ModelSource:
    """Copy the module, so that the user's own is left as it is and may go on changing."""
    if hooked := [name for name, each in module.named_parameters() if has_gradient_hook(each)]:
        raise InputError(
            f"{hooked[0]} has a gradient hook, which would never run, since miners compute its "
            "gradient. Remove it, and change the gradient after backward()."
        )
    check_no_shared_memory(module)
    with user_errors("Copying the model", "It must work with copy.deepcopy."):
        module = copy.deepcopy(getattr(module, "_orig_mod", module)).cpu()
    if weights:
        with rewording({"model.weights": "the file"}):
            load_weights(module, weights)
    return ModelSource(module, str(getattr(pretrained_in(module), "name_or_path", "")) or None)
