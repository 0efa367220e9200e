"""Add LoRA adapters to a Hugging Face model, and write the files that load them again."""

import json
import math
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
from node.poster.records.adapter_folder import BASE_PREFIX, place_of
from node.poster.usercode import user_errors

require_extra("huggingface", "peft", "LoRA")
import peft  # noqa: E402
from transformers.pytorch_utils import Conv1D  # noqa: E402

_TASKS = {"CausalLM": "CAUSAL_LM", "SequenceClassification": "SEQ_CLS"}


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
    weights = f"{BASE_PREFIX}model.safetensors"
    tensors = {key: tensor.contiguous() for key, tensor in state.items()}
    safetensors.torch.save_file(tensors, folder / weights, {"format": "pt"})
    config = json.loads((folder / "config.json").read_bytes())
    config["transformers_weights"] = place_of(weights)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def add_adapters(module: Any, lora: Lora, task: str, whole: list[str]) -> Any:
    """Return the module inside a PEFT wrapper that trains adapters and the `whole` layers."""
    if any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in module.modules()):
        raise InputError("Adapters cannot hold BatchNorm's statistics. Use freeze, not lora.")
    body = module.base_model.named_modules()
    linear = [name for name, layer in body if isinstance(layer, nn.Linear | Conv1D)]
    config = peft.LoraConfig(
        task_type=_TASKS.get(task),
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        # Adapter configs usually list layers by the last part of their names.
        target_modules=list(lora.targets) or sorted({name.rpartition(".")[2] for name in linear}),
        modules_to_save=whole or None,
    )
    with user_errors("Adding adapters", "Check [model] lora.targets."), quietly():
        return peft.get_peft_model(module, config)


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
    return dict(peft.get_peft_model_state_dict(module, state, save_embedding_layers=False))
