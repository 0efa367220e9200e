"""Add LoRA adapters to a Hugging Face model, and write the files that load them again."""

import json
import logging
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from market.base.errors import InputError
from market.base.extras import require_extra
from market.settings.jobfile import Lora
from node.poster.models.hub import quietly
from node.poster.models.model import Model
from node.poster.models.weights import few, read_weights
from node.poster.records.adapter_folder import ADAPTERS_FILE, BASE_PREFIX, CONFIG_FILE, place_of
from node.poster.records.model_folder import MODEL_FILE, MODULE_KEYS
from node.poster.usercode import user_errors

require_extra("huggingface", "peft", "LoRA")
import peft  # noqa: E402
from transformers.pytorch_utils import Conv1D  # noqa: E402

log = logging.getLogger(__name__)

_TASKS = {
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
}


def whole_layers(module: Any, fresh: set[str], *, has_classes: bool) -> list[str]:
    """Return the layers that train whole: those with `fresh` weights, and a classifier's head."""
    body = f"{module.base_model_prefix}."
    heads = {key for key in module.state_dict() if has_classes and not key.startswith(body)}
    layers = {key.partition(".")[0] for key in (heads | fresh) if not key.startswith(body)}
    return sorted(layers | {key.rpartition(".")[0] for key in fresh if key.startswith(body)})


def save_base(module: Any, state: dict[str, Tensor], folder: Path, *, has_classes: bool) -> None:
    """Add a base model with the weights in `state`, and the config and tokenizer in `folder`.

    PEFT needs the base in a folder without adapters. `transformers` finds it from the config
    beside the adapters, which still holds after the output is moved.
    """
    for file in [file for file in folder.iterdir() if file.is_file()]:
        shutil.copy(file, folder / f"{BASE_PREFIX}{file.name}")
    if has_classes:
        # The adapters' file has the real head. Where peft is not installed, `transformers` skips
        # that file without a word, and must then give no scores in place of wrong ones.
        heads = [key for key in state if not key.startswith(f"{module.base_model_prefix}.")]
        state = state | {key: torch.full_like(state[key], math.nan) for key in heads}
    weights = f"{BASE_PREFIX}{MODEL_FILE}"
    tensors = {key: tensor.contiguous() for key, tensor in state.items()}
    safetensors.torch.save_file(tensors, folder / weights, {"format": "pt"})
    config = json.loads((folder / "config.json").read_bytes())
    config["transformers_weights"] = place_of(weights)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def add_adapters(module: Any, lora: Any, head: str, whole: list[str]) -> Any:
    """Return the module inside a PEFT wrapper that trains adapters and the `whole` layers.

    `lora` is the job's `Lora`, or the PEFT config of adapters that it goes on from.
    """
    if _has_batch_norm(module):
        raise InputError("Adapters cannot hold BatchNorm's statistics. Use freeze, not lora.")
    config = lora
    if isinstance(lora, Lora):
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha or 2 * lora.rank,
            lora_dropout=lora.dropout,
            target_modules=list(lora.targets) or _linear_layers(module, head),
        )
    kept = sorted({*whole, *(config.modules_to_save or ())}) or None
    config = replace(config, task_type=_TASKS.get(head), modules_to_save=kept, inference_mode=False)
    with user_errors("Adding adapters", "Check [model] lora.targets."), quietly():
        return peft.get_peft_model(module, config)


def _linear_layers(module: Any, head: str) -> list[str] | str:
    """Name the layers of the body by their last part, as adapter configs usually do."""
    body = module.get_decoder() if head == "ImageTextToText" else module.base_model
    linear = (name for name, layer in body.named_modules() if isinstance(layer, nn.Linear | Conv1D))
    names = sorted({name.rpartition(".")[2] for name in linear} - {"lm_head"})
    if head != "ImageTextToText":
        return names
    prefix = next(name for name, each in module.named_modules() if each is body)
    return rf"{re.escape(prefix)}\..*\.({'|'.join(names)})"


def load_adapters(module: Any, folder: Path) -> dict[str, Tensor]:
    """Give the adapters the weights in an output folder, and return those that were taken."""
    if not (folder / ADAPTERS_FILE).is_file():
        raise InputError(
            f"{folder} is no folder of adapters, and adapters must name their base. Save those "
            "weights as a model folder, and name that as the model."
        )
    found, own = read_weights(folder / ADAPTERS_FILE), adapter_state(module)
    assert isinstance(found, dict)
    taken = {k: v for k, v in found.items() if k in own and own[k].shape == v.shape}
    if odd := sorted(key for key in own.keys() ^ taken.keys() | found.keys() - own.keys()):
        if any(".lora_" in key for key in odd):
            raise InputError(
                f"The adapters in {folder} differ from this job's, at {few(odd)}. Name that "
                "folder as the model, with no [model] lora, to go on with them as they are."
            )
        log.warning("%s has another head, so %s start afresh.", folder, few(odd))
    with torch.no_grad():
        for key, tensor in taken.items():
            own[key].copy_(tensor)
    return taken


def as_adapter_folder(model: Model, folder: Path) -> Model:
    """Have a user's own PEFT model saved as adapters, if those hold all that training changes."""
    module: Any = model.module
    with quietly():
        saved = adapter_state(module)
    trained = {id(weight) for weight in module.parameters() if weight.requires_grad}
    is_whole = set(map(id, saved.values())) == trained and not _has_batch_norm(module)
    if not is_whole or len(module.peft_config) > 1:
        return model
    names = {id(tensor): key for key, tensor in module.state_dict(keep_vars=True).items()}
    config = module.active_peft_config
    save_adapter_config(module, folder, config.base_model_name_or_path, config.revision)
    return replace(
        model,
        file=ADAPTERS_FILE,
        saved=adapter_state,
        origin={MODULE_KEYS: {key: names[id(tensor)] for key, tensor in saved.items()}},
        files={CONFIG_FILE: (folder / CONFIG_FILE).read_bytes()},
    )


def _has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in module.modules())


def save_adapter_config(module: Any, folder: Path, base: str, revision: str | None) -> None:
    kind = type(module.get_base_model())
    config = replace(
        module.active_peft_config,
        inference_mode=True,
        base_model_name_or_path=base,
        revision=revision,
    )
    # `AutoPeftModel` finds the class of a model that has no PEFT task, such as an image's, here.
    mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else mapping)


def adapter_state(module: Any) -> dict[str, Tensor]:
    state = module.state_dict(keep_vars=True)
    options = {"adapter_name": module.active_adapter, "save_embedding_layers": False}
    return dict(peft.get_peft_model_state_dict(module, state, **options))
