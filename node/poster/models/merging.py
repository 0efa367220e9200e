"""Open a folder of LoRA adapters as one plain model. No code that the folder names is run."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from market.base.errors import InputError
from market.base.extras import require_extra
from market.base.text import printable
from node.poster.models.hub import has_processor, loading
from node.poster.models.weights import few
from node.poster.records.adapter_folder import ADAPTERS_FILE, BASE_FOLDER, CONFIG_FILE
from node.poster.records.model_folder import DESCRIPTION_FILE

require_extra("huggingface", "peft", "LoRA")
import peft  # noqa: E402
import transformers  # noqa: E402

_WRAPPED = "base_model.model."
_TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_LAST_LAYER = re.compile(r"(classifier|score|classification_head)(\.out_proj|\.\d+)?\.weight")


def open_merged(folder: Path) -> tuple[Any, str]:
    """Return the float32 model, and the name or folder that has its tokenizer or processor."""
    fix = "Check the folder. A model that needs its own code is not supported."
    with loading(str(folder), fix):
        adapters, shapes = read_config(folder), _read_shapes(folder)
        base, options = find_base(folder, adapters)
    with loading(base, fix), torch.random.fork_rng(devices=[]):
        config = transformers.AutoConfig.from_pretrained(base, **options)
        if getattr(config, "quantization_config", None):
            raise InputError(
                f"{printable(base)} is quantised. Name the model that it was made from as "
                f"base_model_name_or_path in {folder / CONFIG_FILE}."
            )
        _fit_head(config, shapes, folder)
        model, report = _class_of(adapters, config, folder).from_pretrained(
            base,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    fresh = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    with loading(str(folder), fix), torch.random.fork_rng(devices=[]):
        adapted: Any = peft.get_peft_model(model, adapters)
        found = adapted.load_adapter(str(folder), adapted.active_adapter, torch_device="cpu")
        if odd := sorted({*found.missing_keys, *found.unexpected_keys, *(fresh - shapes.keys())}):
            raise InputError(
                f"The adapters in {folder} do not fit {printable(base)}, at {few(odd)}. Name the "
                f"model that they were trained on as base_model_name_or_path in {CONFIG_FILE}."
            )
        _untie_adapted(model)
        model = adapted.merge_and_unload()
        if model.can_generate() and (folder / "generation_config.json").is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.requires_grad_().eval(), str(folder) if has_processor(str(folder)) else base


def read_config(folder: Path) -> Any:
    values = json.loads((folder / CONFIG_FILE).read_bytes())
    # With `megatron_config`, PEFT imports whichever module the file names.
    if values.get("peft_type") != "LORA" or values.get("megatron_config"):
        raise InputError(
            f"{folder} holds adapters that are not plain LoRA. Open it with peft, and save "
            "what merge_and_unload() returns, with its tokenizer, in another folder."
        )
    return peft.LoraConfig.from_pretrained(str(folder))


def _read_shapes(folder: Path) -> dict[str, list[int]]:
    """Return the shape of each stored tensor, under the name that it has in a plain model."""
    if not (folder / ADAPTERS_FILE).is_file():
        raise InputError(
            f"{folder} has {CONFIG_FILE} and no {ADAPTERS_FILE}. Copy the whole folder."
        )
    with safe_open(folder / ADAPTERS_FILE, "pt") as file:
        keys = file.keys()
        return {key.removeprefix(_WRAPPED): file.get_slice(key).get_shape() for key in keys}


def find_base(folder: Path, adapters: Any) -> tuple[str, dict[str, Any]]:
    """Return the base and the options that load it. The folder's own is found after a move too."""
    base, revision = str(adapters.base_model_name_or_path or ""), adapters.revision
    if (folder / BASE_FOLDER / "config.json").is_file():
        base, revision = str(folder / BASE_FOLDER), None
    elif not base or (base.startswith((".", "/")) and not Path(base).is_dir()):
        raise InputError(
            f"The adapters need their base model, and there is no folder {printable(base)!r}. "
            f"Correct base_model_name_or_path in {folder / CONFIG_FILE}."
        )
    return base, {"revision": revision, "trust_remote_code": False}


def _class_of(adapters: Any, config: Any, folder: Path) -> Any:
    if adapters.task_type in _TASKS:
        return getattr(transformers, _TASKS[adapters.task_type])
    name = (adapters.auto_mapping or {}).get("base_model_class")
    if name is None and type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return transformers.AutoModelForImageClassification
    kind = getattr(transformers, str(name or next(iter(config.architectures or ()), "")), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise InputError(
            f"{folder / CONFIG_FILE} names no class that transformers has. "
            f"Set its task_type to one of {', '.join(_TASKS)}."
        )
    return kind


def _fit_head(config: Any, shapes: Mapping[str, list[int]], folder: Path) -> None:
    """Describe the adapters' head in the base's config, where no config was saved for it."""
    counts = [shape[0] for key, shape in shapes.items() if _LAST_LAYER.fullmatch(key)]
    if not counts or (folder / "config.json").is_file():
        return
    config.num_labels = count = counts[-1]
    described = folder / DESCRIPTION_FILE
    classes = json.loads(described.read_bytes()).get("classes") if described.is_file() else None
    if classes and count in (1, len(classes)):  # A single output scores the second class.
        config.id2label = dict(enumerate(classes[-count:]))
        config.label2id = {name: number for number, name in config.id2label.items()}
        config.problem_type = f"{'single' if count > 1 else 'multi'}_label_classification"
    elif described.is_file() and count == 1:
        config.problem_type = "regression"
    if (folder / "tokenizer_config.json").is_file():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if tokenizer.pad_token_id is not None:
            config.get_text_config().pad_token_id = tokenizer.pad_token_id


def _untie_adapted(model: Any) -> None:
    """Give an adapted layer a weight of its own, or merging would change the layers tied to it."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    layers = [each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
    for layer in (each.get_base_layer() for each in layers):
        if uses[id(weight := getattr(layer, "weight", None))] > 1 and weight is not None:
            layer.weight = nn.Parameter(weight.detach().clone())
            model.config.tie_word_embeddings = False
