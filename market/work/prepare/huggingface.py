"""Hugging Face models, by name or folder. Only `transformers`' own classes are built.

They are traced like any other module, so miners need neither the library nor the hub.
"""

import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from market.errors import InputError
from market.extras import require_extra
from market.jobfile import Builtin, JobFile, Lora
from market.text import printable
from market.work.examples import Reading
from market.work.prepare.dataset import Dataset
from market.work.prepare.model import Loss, Model, digest_weights
from market.work.prepare.weights import freeze, load_weights
from market.work.tensors import Array
from market.work.usercode import user_errors

require_extra("huggingface", "transformers", "A Hugging Face model")
import transformers  # noqa: E402

FULL_LR = 5e-5
LORA_LR = 5e-4
_CAUSAL, _TEXT, _IMAGE = "CausalLM", "SequenceClassification", "ImageClassification"
_PEFT_TASKS = {_CAUSAL: "CAUSAL_LM", _TEXT: "SEQ_CLS", _IMAGE: None}


@dataclass(frozen=True)
class _Tokenizer:
    inner: Any

    @property
    def size(self) -> int:
        return len(self.inner)

    @property
    def padding(self) -> int:
        return int(self.inner.pad_token_id or 0)

    @property
    def separator(self) -> Sequence[int]:
        return () if self.inner.eos_token_id is None else (self.inner.eos_token_id,)

    def encode(self, texts: list[str], limit: int | None) -> Sequence[Sequence[int]]:
        is_whole = limit is not None
        encoded = self.inner(
            texts, add_special_tokens=is_whole, truncation=is_whole, max_length=limit, verbose=False
        )
        tokens: Sequence[Sequence[int]] = encoded["input_ids"]
        return tokens


class Pretrained:
    """Opens in two stages: its tokenizer reads the data, whose classes then size its last layer."""

    def __init__(self, job: JobFile) -> None:
        self._job = job
        self._name = str(job.model.huggingface)
        self._options: dict[str, Any] = {"trust_remote_code": False}
        with self._loading():
            self.revision = self._options["revision"] = self._resolve(job.model.revision)
            self._config = transformers.AutoConfig.from_pretrained(self._name, **self._options)
            self._task = self._choose_task()
            kind = "AutoImageProcessor" if self._task == _IMAGE else "AutoTokenizer"
            self._processor = getattr(transformers, kind).from_pretrained(
                self._name, **self._options
            )
        if self._task == _TEXT:
            self._set_padding()

    def reading(self, plain: Reading) -> Reading:
        if self._task == _IMAGE:
            if plain.image_size:
                raise InputError("The model's own processor sizes its images. Remove image_size.")
            return replace(plain, resize=self._resize)
        positions = getattr(self._config, "max_position_embeddings", None) or plain.context
        longest = min(positions, self._processor.model_max_length)
        if plain.context > longest:
            raise InputError(f"The model reads at most {longest} tokens. Lower [data] context.")
        if self._processor.vocab_size <= len(self._processor.all_special_ids):
            raise InputError(f"{self._name} has no tokenizer. Save one there with save_pretrained.")
        return replace(plain, tokenizer=_Tokenizer(self._processor))

    def build(self, dataset: Dataset, loss: Loss, scratch: Path) -> Model:
        settings, folder = self._job.model, scratch / "pretrained"
        if self._task != _CAUSAL:
            self._set_labels(dataset, loss)
        with self._loading():
            module, report = getattr(transformers, f"AutoModelFor{self._task}").from_pretrained(
                self._name,
                config=self._config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **self._options,
            )
            self._processor.save_pretrained(folder)
        fresh = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        if settings.weights:
            fresh = load_weights(module, settings.weights)
        freeze(module, settings.freeze)
        model = Model(
            module,
            loss,
            floats=("uint8",),
            scaling=self._scaling() if self._task == _IMAGE else None,
            saved=_without_ties,
            origin={"huggingface": self._name, "revision": self.revision},
            digest=digest_weights({k: v for k, v in module.state_dict().items() if k not in fresh}),
            default_lr=FULL_LR,
        )
        if settings.lora:
            model = self._with_adapters(model, settings.lora, fresh, folder)
        else:
            module.config.architectures = [type(module).__name__]
            module.config.save_pretrained(folder)
            if module.can_generate():
                with self._loading():
                    module.generation_config.save_pretrained(folder)
        files = {
            file.name: file.read_bytes() for file in sorted(folder.iterdir()) if file.is_file()
        }
        return replace(model, files=files)

    def _with_adapters(self, model: Model, lora: Lora, fresh: set[str], folder: Path) -> Model:
        require_extra("huggingface", "peft", "LoRA")
        import peft

        if any(
            isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.module.modules()
        ):
            raise InputError("Adapters cannot hold BatchNorm's statistics. Use freeze, not lora.")
        if self._job.model.weights:
            raise InputError("Adapters must name their base. Save those weights as a model folder.")
        body = f"{model.module.base_model_prefix}."
        heads = {k.rpartition(".")[0] if k.startswith(body) else k.partition(".")[0] for k in fresh}
        config = peft.LoraConfig(
            task_type=_PEFT_TASKS[self._task],
            r=lora.rank,
            lora_alpha=lora.alpha or 2 * lora.rank,
            lora_dropout=lora.dropout,
            target_modules=list(lora.targets) or _linear_layers(model.module),
            modules_to_save=sorted(heads) or None,
        )
        with user_errors("Adding adapters", "Check [model] lora.targets."), quietly():
            module = peft.get_peft_model(model.module, config, revision=self.revision)
            replace(module.active_peft_config, inference_mode=True).save_pretrained(str(folder))
        return replace(
            model,
            module=module,
            file="adapter_model.safetensors",
            saved=_adapters,
            default_lr=LORA_LR,
        )

    def _resolve(self, revision: str | None) -> str | None:
        """The commit, so that every file comes from one version of the model."""
        if Path(self._name).is_dir():
            return None
        if Path(self._name).is_absolute():
            raise InputError(f"There is no folder {self._name}. Check [model] huggingface.")
        config = transformers.utils.hub.cached_file(self._name, "config.json", revision=revision)
        commit = Path(config or "").parent.name
        return commit if re.fullmatch("[0-9a-f]{40}", commit) else revision

    def _choose_task(self) -> str:
        data = self._job.data
        if data.text and data.label:
            return _TEXT
        if type(self._config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            if not data.path.is_dir():
                raise InputError(
                    f"{self._name} reads images. Give a folder with one folder a class."
                )
            return _IMAGE
        names = self._config.architectures or [_CAUSAL]
        if data.label or not any(name.endswith((_CAUSAL, "LMHeadModel")) for name in names):
            raise InputError(
                f"To classify text with {self._name}, name both columns under [data]: "
                'text = "..." and label = "...". Only a causal language model needs no label.'
            )
        return _CAUSAL

    def _set_padding(self) -> None:
        """A causal model has no padding token, and finds the end of a text by it."""
        tokenizer = self._processor
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        tokenizer.model_max_length = min(tokenizer.model_max_length, self._job.data.context)
        self._config.pad_token_id = tokenizer.pad_token_id

    def _set_labels(self, dataset: Dataset, loss: Loss) -> None:
        names = dataset.source.classes or (str(self._job.data.label),)
        names = names[-1:] if loss == "bce" else names
        self._config.id2label = dict(enumerate(names))
        self._config.label2id = {name: number for number, name in enumerate(names)}

    def _resize(self, image: Image) -> Array:
        pixels = self._processor(image, do_rescale=False, do_normalize=False, return_tensors="np")
        return np.asarray(pixels["pixel_values"][0]).astype(np.uint8)

    def _scaling(self) -> tuple[Array, Array]:
        """The processor's rescaling and normalising, as one step from pixels of 0 to 255."""
        each = self._processor
        factor = each.rescale_factor if each.do_rescale else 1
        mean, std = (each.image_mean, each.image_std) if each.do_normalize else (0, 1)
        shift, scale = (np.reshape(values, (-1, 1, 1)) / factor for values in (mean, std))
        return shift.astype(np.float32), scale.astype(np.float32)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        fix = "Check [model] huggingface; a model that needs its own code is not supported."
        if "/" not in self._name:
            fix = f"If you meant a built-in model, they are {', '.join(get_args(Builtin))}."
        with user_errors(f"Loading {printable(self._name)}", fix), quietly():
            yield


@contextmanager
def quietly() -> Iterator[None]:
    """The libraries report new heads and transposed layers, which are expected here."""
    logs: Any = transformers.utils.logging
    level, has_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    if not sys.stderr.isatty():
        logs.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logs.set_verbosity(level)
        if has_bars:
            logs.enable_progress_bar()


def _linear_layers(module: Any) -> list[str]:
    """All of the body's, by their last names, as adapter configs usually list them."""
    kinds = (nn.Linear, transformers.pytorch_utils.Conv1D)
    names = [name for name, layer in module.base_model.named_modules() if isinstance(layer, kinds)]
    return sorted({n.rpartition(".")[2] for n in names})


def _without_ties(module: nn.Module) -> dict[str, Tensor]:
    """`from_pretrained` ties them again."""
    first = {id(v): k for k, v in reversed(module.state_dict(keep_vars=True).items())}
    return {k: v for k, v in module.state_dict(keep_vars=True).items() if first[id(v)] == k}


def _adapters(module: Any) -> dict[str, Tensor]:
    import peft

    state = module.state_dict(keep_vars=True)
    return dict(peft.get_peft_model_state_dict(module, state, save_embedding_layers=False))
