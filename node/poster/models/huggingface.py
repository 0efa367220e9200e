"""Open a Hugging Face model by name or folder. Only `transformers`' own classes are built.

It is traced like any other module, so miners need neither the library nor the hub.
"""

import copy
import logging
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn

from market.base.errors import InputError
from market.settings.jobfile import Builtin, JobFile, Lora
from node.poster.data.examples import Examples, Reading
from node.poster.data.texts import LONGEST_DEFAULT_CONTEXT
from node.poster.models.dataset import Dataset
from node.poster.models.heads import describe_outputs, in_head_order, reading_of_outputs
from node.poster.models.hub import loading, resolve_commit
from node.poster.models.model import Loss, Model, digest_weights
from node.poster.models.processors import PretrainedImages, PretrainedTokenizer
from node.poster.models.weights import few, freeze, load_weights
from node.poster.records.adapter_folder import CONFIG_FILE, OWN_BASE
from node.poster.usercode import user_errors

# isort: split
# This comes after `hub`, whose import says how to install the library if it is missing.
import transformers

log = logging.getLogger(__name__)

FULL_LR = 5e-5
LORA_LR = 5e-4
_CAUSAL, _TEXT, _IMAGE = "CausalLM", "SequenceClassification", "ImageClassification"
_NO_LIMIT = 1 << 30
"""A tokenizer that knows of no limit states one above this."""


class Pretrained:
    """A model opens in two steps: its tokenizer reads the data, whose classes size its head."""

    def __init__(self, job: JobFile) -> None:
        self._job = job
        self._name = str(job.model.huggingface)
        self._options: dict[str, Any] = {"trust_remote_code": False}
        with self._loading():
            self.revision = self._options["revision"] = self._resolve(job.model.revision)
            self._stored = transformers.AutoConfig.from_pretrained(self._name, **self._options)
            self._config = copy.deepcopy(self._stored)
            self._task = self._choose_task()
            kind = "AutoImageProcessor" if self._task == _IMAGE else "AutoTokenizer"
            self._processor = getattr(transformers, kind).from_pretrained(
                self._name, **self._options
            )
            self._images = PretrainedImages(self._processor) if self._task == _IMAGE else None

    def reading(self, plain: Reading) -> Reading:
        """Return how to read the job's data with the model's own tokenizer or image processor."""
        if self._images:
            if plain.image_size:
                raise InputError(
                    "The model's own processor sizes its images. Remove [data] image_size."
                )
            return replace(plain, resize=self._images.resize)
        if self._processor.vocab_size <= len(self._processor.all_special_ids):
            raise InputError(f"{self._name} has no tokenizer. Save one there with save_pretrained.")
        limit = self._token_limit()
        if limit and (plain.context or 0) > limit:
            raise InputError(f"The model reads at most {limit} tokens. Lower [data] context.")
        if self._task == _TEXT:
            self._set_padding(plain.context or limit or LONGEST_DEFAULT_CONTEXT)
        return replace(plain, tokenizer=PretrainedTokenizer(self._processor, limit))

    def in_own_order(self, examples: Examples) -> Examples:
        """Number the classes as the model's head does, where it already has them."""
        return in_head_order(examples, self._stored)

    def build(self, dataset: Dataset, loss: Loss, scratch: Path) -> Model:
        settings, folder = self._job.model, scratch / "pretrained"
        if settings.lora and settings.weights:
            raise InputError("Adapters must name their base. Save those weights as a model folder.")
        if self._task != _CAUSAL:
            describe_outputs(self._config, dataset, loss, str(self._job.data.label))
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
        body = f"{module.base_model_prefix}."  # Only a head or a pooler is expected to be new.
        if gaps := sorted(key for key in fresh if key.startswith(body) and ".pooler." not in key):
            log.warning("%s has no weights for %s, which start afresh.", self._name, few(gaps))
        freeze(module, settings.freeze)
        if self._task == _TEXT:
            self._check_padding(module)
        model = Model(
            module,
            loss,
            floats=("uint8",),
            scaling=self._images.scaling if self._images else None,
            saved=_without_ties,
            origin={"huggingface": self._name, "revision": self.revision},
            digest=digest_weights({k: v for k, v in module.state_dict().items() if k not in fresh}),
            default_lr=FULL_LR,
        )
        if settings.lora:
            model = self._with_adapters(model, settings.lora, fresh, folder)
        else:
            self._save_configs(module, folder)
        files = filter(Path.is_file, sorted(folder.iterdir()))
        return replace(model, files={file.name: file.read_bytes() for file in files})

    def _with_adapters(self, model: Model, lora: Lora, fresh: set[str], folder: Path) -> Model:
        from node.poster.models import adapters

        module: Any = model.module
        has_classes, base = self._task != _CAUSAL, (self._name, self.revision)
        if not self._loads_by_name(module):
            self._save_configs(module, folder)
            adapters.save_base(module, _without_ties(module), folder, has_classes=has_classes)
            base = (OWN_BASE, None)
        whole = adapters.whole_layers(module, fresh, has_classes=has_classes)
        module = adapters.add_adapters(module, lora, self._task, whole)
        adapters.save_adapter_config(module, folder, *base)
        return replace(
            model,
            module=module,
            file="adapter_model.safetensors",
            saved=adapters.adapter_state,
            default_lr=LORA_LR,
        )

    def _loads_by_name(self, module: Any) -> bool:
        """Whether a loader that is given only the model's name builds the model that trains here.

        Adapters hold no config, and `pipeline` takes the newest revision of their base.
        """
        if self._job.model.revision and not self._is_newest():
            return False
        if self._task == _CAUSAL:
            return True
        stored, own = self._stored, module.config
        pads = {getattr(each.get_text_config(), "pad_token_id", None) for each in (stored, own)}
        return (
            reading_of_outputs(stored) == reading_of_outputs(own)
            and len(pads) == 1
            and stored.dtype in (None, torch.float32)
        )

    def _is_newest(self) -> bool:
        try:
            return self.revision == self._resolve(None)
        except OSError:  # The hub is out of reach, and only the chosen revision is downloaded.
            return False

    def _save_configs(self, module: Any, folder: Path) -> None:
        module.config.architectures = [type(module).__name__]
        module.config.save_pretrained(folder)
        if module.can_generate():
            generation, end = module.generation_config, self._processor.eos_token_id
            stops = generation.eos_token_id
            stops = [stops] if isinstance(stops, int) else list(stops or ())
            if end is not None and end not in stops:  # Each document that it learnt ends so.
                generation.eos_token_id = [*stops, end]
            # `save_pretrained` refuses some configs that the library reads without complaint.
            generation.to_json_file(folder / "generation_config.json")

    def _resolve(self, revision: str | None) -> str | None:
        if Path(self._name, CONFIG_FILE).is_file():
            raise InputError(
                f"{self._name} holds adapters, not a whole model. Open it with peft, and save "
                "what merge_and_unload() returns, with its tokenizer, in another folder."
            )
        if Path(self._name).is_dir():
            return None
        if Path(self._name).is_absolute():
            raise InputError(f"There is no folder {self._name}. Check [model] huggingface.")
        return resolve_commit(self._name, revision)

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
                f"To classify text with {self._name}, name both columns: "
                '[data] text = "..." and [data] label = "...". '
                "Only a causal language model needs no label."
            )
        return _CAUSAL

    def _token_limit(self) -> int | None:
        """Return the most tokens that the model reads at once, if it has a limit."""
        with self._loading(), torch.device("meta"):
            kind = getattr(transformers, f"AutoModelFor{self._task}")
            outline = kind.from_config(copy.deepcopy(self._config), trust_remote_code=False)
        # RoBERTa and its kin number their positions from the one after the padding token's.
        positions = [
            layer.num_embeddings - layer.padding_idx - 1
            for name, layer in outline.named_modules()
            if name.endswith(".position_embeddings")
            and getattr(layer, "padding_idx", None) is not None
        ]
        stated = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        limits = (stated or 0, self._processor.model_max_length, *positions)
        return min((int(limit) for limit in limits if 0 < limit < _NO_LIMIT), default=None)

    def _set_padding(self, longest: int) -> None:
        """Make the saved tokenizer pad and cut texts as the job does.

        A causal model often has no padding token, and its classifier finds a text's end by one.
        """
        tokenizer = self._processor
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        if tokenizer.pad_token is None:
            raise InputError(
                f"The tokenizer of {self._name} has no token to pad with. "
                "Set its pad_token, and save it beside the model with save_pretrained."
            )
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        tokenizer.model_max_length = longest
        if not getattr(self._config, "type_vocab_size", 0):
            # GPT-2 would add a token's embedding for each token type, and the job passes none.
            inputs = ["input_ids", "attention_mask"]
            tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = inputs
        for config in (self._config, self._config.get_text_config()):
            config.pad_token_id = tokenizer.pad_token_id

    def _check_padding(self, module: Any) -> None:
        """Refuse a model that scores a padded row of the job otherwise than the text alone."""
        alone = self._processor("a b", return_tensors="pt", verbose=False)
        tokens, more = alone["input_ids"], (0, 2)
        padded = nn.functional.pad(tokens, more, value=self._processor.pad_token_id)
        mask = nn.functional.pad(torch.ones_like(tokens), more)
        with user_errors(f"Running {self._name}", "Choose another model."), torch.no_grad():
            scores = module(**alone).logits, module(padded, attention_mask=mask).logits
        if not torch.allclose(*scores, rtol=1e-3, atol=1e-3):
            raise InputError(
                f"{self._name} scores a text otherwise when it is padded on the right, so its "
                "predictions would not be the ones that it is trained on. Choose another model."
            )

    def _loading(self) -> AbstractContextManager[None]:
        fix = "Check [model] huggingface; a model that needs its own code is not supported."
        if "/" not in self._name:
            fix = f"If you meant a built-in model, they are {', '.join(get_args(Builtin))}."
        return loading(self._name, fix)


def _without_ties(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's state with each tied tensor once. `from_pretrained` ties them again."""
    first = {id(v): k for k, v in reversed(module.state_dict(keep_vars=True).items())}
    return {k: v for k, v in module.state_dict(keep_vars=True).items() if first[id(v)] == k}
