"""Write an output folder's model as a plain Hugging Face folder, with any adapters merged."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from market.base.errors import InputError
from market.base.files import writing
from node.poster.records.adapter_folder import CONFIG_FILE
from node.poster.records.model_folder import DESCRIPTION_FILE

_CARD = "README.md"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_DESCRIPTIONS = ("generation_config.json", DESCRIPTION_FILE, "curve.png")
"""These are copied as they are. A model card may show the curve."""


@dataclass(frozen=True)
class Exported:
    out: str
    merged: bool
    """Whether the folder held adapters."""
    files: tuple[str, ...]


def export_model(folder: Path, out: Path) -> Exported:
    """Write the model in `folder` to `out`, which appears whole or not at all.

    Nothing that is already there is replaced.
    """
    has_adapters = _holds_adapters(folder)
    with writing(out):
        if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
            raise InputError(f"{out} already exists. Name a new folder with --merged.")
        place = out.resolve()
        if place == Path.cwd():
            raise InputError("The current folder cannot be replaced. Name a new one with --merged.")
        nearest = next(each for each in place.parents if each.exists())
        with TemporaryDirectory(prefix=".exporting-", dir=nearest) as scratch:
            (new := Path(scratch) / "model").mkdir()
            _write(folder, new, has_adapters)
            files = tuple(sorted(file.name for file in new.iterdir()))
            place.parent.mkdir(parents=True, exist_ok=True)
            new.rename(place)  # This fails if a file has appeared there since.
    return Exported(str(place), has_adapters, files)


def _holds_adapters(folder: Path) -> bool:
    """Raise unless the folder holds either adapters or a whole Hugging Face model."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give a job's output folder.")
    if (folder / CONFIG_FILE).is_file():
        return True
    if not _matching(folder, *_WEIGHTS):
        raise InputError(f"{folder} holds no model. Give a training job's output folder.")
    if not (folder / "config.json").is_file():
        raise InputError(
            f"{folder} holds a PyTorch module's weights, not a Hugging Face model, so there is "
            "nothing to export. Load its model.safetensors with the module's load_state_dict."
        )
    return False


def _write(folder: Path, new: Path, has_adapters: bool) -> None:
    from node.poster.models.hub import loading, save_processors

    copied, origin = _matching(folder, *_DESCRIPTIONS), str(folder)
    if has_adapters:
        origin = _write_merged(folder, new)
    else:
        copied += _matching(folder, "config.json", "*.index.json", _CARD, *_WEIGHTS)
    with loading(origin, "A tokenizer or processor that needs its own code is not supported."):
        save_processors(origin, new)
    for file in copied:
        shutil.copyfile(file, new / file.name)


def _write_merged(folder: Path, new: Path) -> str:
    """Write the weights, configs and card, and return where the tokenizer or processor is."""
    from safetensors import SafetensorError

    from node.poster.models.hub import quietly
    from node.poster.models.merging import open_merged
    from node.poster.using.export_card import plain_card

    card = plain_card(folder / _CARD) if (folder / _CARD).is_file() else None
    model, origin = open_merged(folder)
    if generation := model.can_generate() and model.generation_config:
        # `save_pretrained` refuses some configs that the library reads without complaint.
        model.generation_config = type(generation)()
    try:
        with quietly():
            model.save_pretrained(new)
    except SafetensorError as error:  # This is how the library reports a full disk.
        raise OSError(0, str(error)) from None
    if generation:
        generation.to_json_file(new / "generation_config.json")
    if card:
        (new / _CARD).write_text(card, encoding="utf-8")
    return origin


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]
