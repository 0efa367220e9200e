"""Writes a model's weights as safetensors files, holding one file's worth at a time."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from market.base.errors import InputError
from market.compute.program.tensors import write_safetensors
from node.poster.stages.model.remote_tensors import RemoteTensors
from node.poster.stages.model.sources import is_pretrained
from node.poster.stages.model.transfers import TensorRef, in_batches

FILE_ELEMENTS = 32 << 20
_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PARTS = "model-*-of-*.safetensors"


def state_keys(remote: RemoteTensors) -> dict[str, str]:
    """Map each key of the module's `state_dict` to the first name of its tensor."""
    module = remote.source.module
    names = {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}
    state = module.state_dict(keep_vars=True)
    return {key: names[id(tensor)] for key, tensor in state.items() if id(tensor) in names}


def save(remote: RemoteTensors, folder: Path) -> None:
    """An earlier save in `folder` stays whole until this one is written and audited."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
            if is_pretrained(remote.source.module):
                _write_pretrained(remote, Path(scratch))
            else:
                keys = state_keys(remote)
                arrays = dict(remote.values(dict.fromkeys(keys.values())))
                state = {key: arrays[name] for key, name in keys.items()}
                (Path(scratch) / _WHOLE).write_bytes(write_safetensors(state, format="pt"))
            remote.require_audited()
            new = sorted(file.name for file in Path(scratch).iterdir())
            for name in new:
                (Path(scratch) / name).replace(folder / name)
        for old in (folder / _WHOLE, folder / _INDEX, *folder.glob(_PARTS)):
            if old.name not in new:
                old.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot save to {folder}: {error.strerror}. Choose another folder."
        ) from None


def _write_pretrained(remote: RemoteTensors, folder: Path) -> None:
    """A tied tensor is written once, and `from_pretrained` ties it again."""
    from node.poster.stages.model.pretrained import save_description

    specs = [remote.source.specs[name] for name in dict.fromkeys(state_keys(remote).values())]
    files = list(in_batches((TensorRef("value", spec) for spec in specs), FILE_ELEMENTS))
    places: dict[str, str] = {}
    for number, items in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else _WHOLE
        arrays = dict(remote.values(item.spec.name for item in items))
        (folder / file).write_bytes(write_safetensors(arrays, format="pt"))
        places |= dict.fromkeys(arrays, file)
    if len(files) > 1:
        size = sum(spec.bytes for spec in specs)
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))
    save_description(remote.source.module, remote.source.origin, folder)
