"""Writes a model's weights as safetensors files, holding one file's worth at a time."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from market.base.errors import InputError
from market.compute.program.tensors import write_safetensors
from node.poster.stages.model.mirror import Mirror
from node.poster.stages.model.remote_tensors import RemoteTensors
from node.poster.stages.model.sources import is_peft, is_pretrained
from node.poster.stages.model.transfers import TensorRef, in_batches

FILE_ELEMENTS = 32 << 20
_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PARTS = "model-*-of-*.safetensors"


def state_of(remote: RemoteTensors, keys: Mapping[str, str]) -> dict[str, Tensor]:
    """Return an ordinary tensor for each key, from its name on the stages. It is not audited."""
    arrays = remote.values(dict.fromkeys(keys.values()))
    tensors = {name: torch.from_numpy(array) for name, array in arrays}
    return {key: tensors[name] for key, name in keys.items()}


def save(remote: RemoteTensors, mirror: Mirror, folder: Path) -> None:
    """An earlier save in `folder` stays whole until this one is written and audited."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
            _write(remote, mirror, Path(scratch))
            remote.require_audited()
            files = sorted(filter(Path.is_file, Path(scratch).rglob("*")))
            new = [folder / file.relative_to(scratch) for file in files]
            for file, place in zip(files, new, strict=True):
                place.parent.mkdir(exist_ok=True)
                file.replace(place)
        earlier = {folder / _WHOLE, folder / _INDEX, *folder.glob(_PARTS)}
        for old in () if is_peft(mirror.module) else earlier.difference(new):
            old.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot save to {folder}: {error.strerror}. Choose another folder."
        ) from None


def _write(remote: RemoteTensors, mirror: Mirror, folder: Path) -> None:
    module: Any = mirror.module
    if is_peft(module):
        module.save_pretrained(str(folder), state_dict=state_of(remote, mirror.state_keys()))
    elif not is_pretrained(module):
        state = {key: t.numpy() for key, t in state_of(remote, mirror.state_keys()).items()}
        (folder / _WHOLE).write_bytes(write_safetensors(state, format="pt"))
    elif mirror.has_setting("peft_config"):
        raise InputError(
            "The model has adapters. Save the PeftModel that get_peft_model returned, "
            "or what its merge_and_unload() returns."
        )
    else:
        _write_pretrained(remote, mirror.state_keys(), folder)


def _write_pretrained(remote: RemoteTensors, keys: Mapping[str, str], folder: Path) -> None:
    """A tied tensor is written once, and `from_pretrained` ties it again."""
    from node.poster.stages.model.pretrained import save_description

    first_keys = {name: key for key, name in reversed(list(keys.items()))}
    specs = [remote.source.specs[name] for name in dict.fromkeys(keys.values())]
    files = list(in_batches((TensorRef("value", spec) for spec in specs), FILE_ELEMENTS))
    places: dict[str, str] = {}
    for number, items in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else _WHOLE
        arrays = {first_keys[n]: array for n, array in remote.values(i.spec.name for i in items)}
        (folder / file).write_bytes(write_safetensors(arrays, format="pt"))
        places |= dict.fromkeys(arrays, file)
    if len(files) > 1:
        size = sum(spec.bytes for spec in specs)
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))
    save_description(remote.source.module, remote.source.origin, folder)
