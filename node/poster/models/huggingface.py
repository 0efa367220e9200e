"""Open a Hugging Face model by name or folder. Only `transformers`' own classes are built.

It is traced like any other module, so miners need neither the library nor the hub.
"""

import copy
import logging
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn

from market.base.errors import InputError
from market.base.text import read_text
from market.settings.jobfile import Builtin, JobFile, TaskName, TrainSection
from node.poster.data.examples import Examples, Reading
from node.poster.data.texts import LONGEST_DEFAULT_CONTEXT
from node.poster.models.dataset import Dataset
from node.poster.models.eight_bits import round_to_eight_bits
from node.poster.models.heads import describe_outputs, in_head_order, reading_of_outputs
from node.poster.models.hub import has_processor, loading, published_files, quietly, resolve_commit
from node.poster.models.model import Loss, Model, digest_weights
from node.poster.models.processors import NO_TOKEN_LIMIT, PretrainedImages, PretrainedTokenizer
from node.poster.models.tuning import Held, Tuning, read_tuning, recognise
from node.poster.models.tuning.preferences import for_preferences
from node.poster.models.tuning.tasks import TASKS, Chat, TuningTask
from node.poster.models.weights import few, freeze, load_weights
from node.poster.records.adapter_folder import ADAPTERS_FILE, CONFIG_FILE, OWN_BASE
from node.poster.usercode import user_errors

# isort: split
# This comes after `hub`, whose import says how to install the library if it is missing.
import transformers

log = logging.getLogger(__name__)

FULL_LR = 5e-5
LORA_LR = 5e-4
_CAUSAL, _TEXT, _IMAGE = "CausalLM", "SequenceClassification", "ImageClassification"
_TAGS, _SEQ2SEQ = "TokenClassification", "Seq2SeqLM"
_MULTIMODAL = "ImageTextToText"
_NEEDED = {
    _CAUSAL: "causal language model",
    _SEQ2SEQ: "encoder-decoder model",
    _TAGS: "model that can label tokens",
}
_LONGEST_TEMPLATE = 1 << 20
_FOR_TABLES = ("include", "categories")


class Pretrained:
    """A model opens in two steps: its tokenizer reads the data, whose classes size its head."""

    def __init__(self, job: JobFile, reading: Reading) -> None:
        self._job, self._name = job, str(job.model.huggingface)
        self._weights, self._lora = job.model.weights, job.model.lora
        self._options: dict[str, Any] = {"trust_remote_code": False}
        self._adapters: Any = None
        self._tuning: tuple[TuningTask, Tuning] | None = None
        with self._loading():
            revision, described = job.model.revision, self._name
            if Path(self._name, CONFIG_FILE).is_file():
                revision = self._go_on_from_adapters(Path(self._name))
            self.revision = self._options["revision"] = self._resolve(revision)
            self._stored = transformers.AutoConfig.from_pretrained(self._name, **self._options)
        self._config = copy.deepcopy(self._stored)
        self._is_rounded = job.model.base_bits == 8
        if self._is_rounded and not (self._lora or self._adapters):
            raise InputError("[model] base_bits is for the frozen base of adapters. Add lora.")
        self.task = job.model.task or self._recognise(reading)
        """This names the task of a job that fine-tunes on examples of varying length."""
        self._head = self._choose_head()
        with self._loading():
            is_own = described != self._name and has_processor(described)
            source = (described, {}) if is_own else (self._name, self._options)
            self._processor = self._load_processor(*source)
            self._images = PretrainedImages(self._processor) if self._head == _IMAGE else None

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
        limit = self._token_limit
        if limit and (plain.context or 0) > limit:
            raise InputError(f"The model reads at most {limit} tokens. Lower [data] context.")
        if self._head == _TEXT:
            self._set_padding(plain.context or limit or LONGEST_DEFAULT_CONTEXT)
        return replace(plain, tokenizer=PretrainedTokenizer(self._processor, limit))

    def in_own_order(self, examples: Examples) -> Examples:
        """Number the classes as the model's head does, where it already has them."""
        return in_head_order(examples, self._stored)

    def read_tuning(
        self, train: TrainSection, reading: Reading, held: Held, scratch: Path
    ) -> Tuning:
        settings, kind = self._job.model, TASKS[str(self.task)]
        for key in _FOR_TABLES:
            if getattr(reading, key):
                raise InputError(f"[data] {key} is only for a table of features. Remove it.")
        if settings.loss and self.task == "preference":
            raise InputError("Preference pairs bring their own loss. Remove [model] loss.")
        if settings.chat_template:
            self._processor.chat_template = read_text(settings.chat_template, _LONGEST_TEMPLATE)
        limit = reading.context or self._token_limit or LONGEST_DEFAULT_CONTEXT
        if self._head == _TAGS:
            self._set_padding(limit)
        task = kind(self._processor, limit, lambda: self._loaded[0])
        with quietly():
            tuning = read_tuning(self._job, train, reading, task, self._stored, held, scratch)
        self._tuning = task, tuning
        return tuning

    def build(self, dataset: Dataset, loss: Loss, scratch: Path) -> Model:
        settings, folder = self._job.model, scratch / "pretrained"
        if self._head in (_TEXT, _IMAGE, _TAGS):
            describe_outputs(self._config, dataset, loss, str(self._job.data.label))
        module, fresh = self._loaded
        with self._loading():
            self._processor.save_pretrained(folder)
            published = {} if self._is_rounded else published_files(self._name, self.revision)
        has_adapters = bool(self._lora or self._adapters)
        if self._weights and not has_adapters:
            fresh = load_weights(module, self._weights)
        body = f"{module.base_model_prefix}."  # Only a head or a pooler is expected to be new.
        if gaps := sorted(key for key in fresh if key.startswith(body) and ".pooler." not in key):
            log.warning("%s has no weights for %s, which start afresh.", self._name, few(gaps))
        freeze(module, settings.freeze)
        if self._head in (_TEXT, _TAGS):
            self._check_padding(module)
        limit = {"token_limit": self._token_limit} if module.can_generate() else {}
        model = Model(
            module,
            loss,
            floats=("uint8",),
            scaling=self._images.scaling if self._images else None,
            saved=_without_ties,
            origin={"huggingface": self._name, "revision": self.revision} | limit,
            digest=digest_weights({k: v for k, v in module.state_dict().items() if k not in fresh}),
            published=published,
            default_lr=FULL_LR,
            labels=self._tuning[0].labels if self._tuning else None,
            task=self.task,
        )
        self._save_generation_config(module, folder)
        if has_adapters:
            model = self._with_adapters(model, fresh, folder)
        else:
            self._save_config(module, folder)
        if self._tuning and self.task == "preference":
            model = for_preferences(model, self._job.train.beta, self._tuning[1].most_in_a_row)
        files = filter(Path.is_file, sorted(folder.iterdir()))
        return replace(model, files={file.name: file.read_bytes() for file in files})

    @cached_property
    def _loaded(self) -> tuple[Any, set[str]]:
        """This is the model, with the keys of the weights that its checkpoint lacks."""
        if not self._is_rounded:
            return self._load(torch.float32)
        module, fresh = self._load("auto")
        new = {id(tensor) for key, tensor in module.named_parameters() if key in fresh}
        round_to_eight_bits(module.base_model, new)
        module.config.dtype = torch.float32
        return module.float(), fresh

    def _load(self, dtype: torch.dtype | str) -> tuple[Any, set[str]]:
        with self._loading():
            module, report = getattr(transformers, f"AutoModelFor{self._head}").from_pretrained(
                self._name,
                config=self._config,
                dtype=dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **self._options,
            )
        return module, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}

    def _with_adapters(self, model: Model, fresh: set[str], folder: Path) -> Model:
        from node.poster.models import adapters

        module: Any = model.module
        has_classes, base = self._head in (_TEXT, _IMAGE, _TAGS), (self._name, self.revision)
        if not self._loads_by_name(module):
            self._save_config(module, folder)
            state = _without_ties(self._load(torch.float32)[0] if self._is_rounded else module)
            adapters.save_base(module, state, folder, has_classes=has_classes)
            base = (OWN_BASE, None)
        whole = adapters.whole_layers(module, fresh, has_classes=has_classes)
        module = adapters.add_adapters(module, self._adapters or self._lora, self._head, whole)
        adapters.save_adapter_config(module, folder, *base)
        digest = model.digest
        if self._weights:
            loaded = adapters.load_adapters(module, self._weights)
            digest = digest_weights({f"{digest}/{key}": each for key, each in loaded.items()})
        return replace(
            model,
            module=module,
            file=ADAPTERS_FILE,
            saved=adapters.adapter_state,
            digest=digest,
            default_lr=LORA_LR,
        )

    def _go_on_from_adapters(self, folder: Path) -> str | None:
        """Take the adapters' base for the model, and return its revision."""
        from node.poster.models.merging import find_base, read_config

        if self._weights or self._job.model.revision:
            raise InputError(
                f"{folder} holds adapters, which name their own base. Remove [model] weights and "
                "[model] revision."
            )
        self._adapters, self._weights = read_config(folder), folder
        if self._lora and self._lora.rank != self._adapters.r:
            raise InputError(
                f"The adapters in {folder} have rank {self._adapters.r}. Remove [model] lora.rank, "
                "or merge them first with `tensorbid job export`."
            )
        self._name, options = find_base(folder, self._adapters)
        revision: str | None = options["revision"]
        return revision

    def _load_processor(self, name: str, options: dict[str, Any]) -> Any:
        options = options | {"trust_remote_code": False}
        if self._head == _IMAGE:
            return transformers.AutoImageProcessor.from_pretrained(name, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        if self._head == _TAGS and getattr(tokenizer, "add_prefix_space", True) is False:
            # Each word is encoded alone, and must get the tokens that it has inside a sentence.
            options["add_prefix_space"] = True
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        if self._head == _MULTIMODAL and not tokenizer.chat_template:
            shared, _ = transformers.ProcessorMixin.get_processor_dict(name, **options)
            tokenizer.chat_template = shared.get("chat_template")
        return tokenizer

    def _loads_by_name(self, module: Any) -> bool:
        """Whether a loader that is given only the model's name builds the model that trains here.

        Adapters hold no config, and `pipeline` takes the newest revision of their base.
        """
        if self._adapters and Path(self._name).parent == self._weights:
            return False  # The base is inside another output folder, which may be deleted.
        if (self._job.model.revision or self._adapters) and not self._is_newest():
            return False
        if module.can_generate():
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

    def _save_config(self, module: Any, folder: Path) -> None:
        module.config.architectures = [type(module).__name__]
        module.config.save_pretrained(folder)

    def _save_generation_config(self, module: Any, folder: Path) -> None:
        """Have the model stop at each token that ended one of its documents or answers."""
        if not module.can_generate():
            return
        generation, task = module.generation_config, self._tuning and self._tuning[0]
        stops = generation.eos_token_id
        stops = [stops] if isinstance(stops, int) else list(stops or ())
        ends = task.encoder.turn_ends if isinstance(task, Chat) else [self._processor.eos_token_id]
        if more := [end for end in ends if end is not None and end not in stops]:
            generation.eos_token_id = [*stops, *more]
        # `save_pretrained` refuses some configs that the library reads without complaint.
        generation.to_json_file(folder / "generation_config.json")

    def _resolve(self, revision: str | None) -> str | None:
        if Path(self._name).is_dir():
            return None
        if Path(self._name).is_absolute():
            raise InputError(f"There is no folder {self._name}. Check [model] huggingface.")
        return resolve_commit(self._name, revision)

    def _recognise(self, reading: Reading) -> TaskName | None:
        task = recognise(
            self._job, reading, writes_from_text=self._is_mapped("SEQ_TO_SEQ_CAUSAL_LM")
        )
        # Only a model that writes can take many different labels for answers.
        return None if reading.label and task == "chat" and not self._writing_head() else task

    def _choose_head(self) -> str:
        data, writing = self._job.data, self._writing_head()
        if self.task:
            head = TASKS[self.task].head
            fits = {_CAUSAL: writing, _SEQ2SEQ: self._is_mapped("SEQ_TO_SEQ_CAUSAL_LM")}
            if not fits.get(head, self._is_mapped("TOKEN_CLASSIFICATION")):
                raise InputError(
                    f"The job's task is {self.task}, and {self._name} is no {_NEEDED[head]}. "
                    "Choose such a model. To classify texts, name [data] text and [data] label."
                )
            return writing if writing and head == _CAUSAL else head
        if data.text and data.label:
            return _TEXT
        if self._is_mapped("IMAGE_CLASSIFICATION"):
            if not data.path.is_dir():
                raise InputError(
                    f"{self._name} reads images. Give a folder with one folder a class."
                )
            return _IMAGE
        if data.label or not writing:
            raise InputError(
                f"To classify text with {self._name}, name both columns: "
                '[data] text = "..." and [data] label = "...". '
                "Only a causal language model needs no label."
            )
        return writing

    def _writing_head(self) -> str | None:
        """Return the head with which the model continues a text, if it has one."""
        if (
            self._is_mapped("IMAGE_TEXT_TO_TEXT")
            and self._config.get_text_config() is not self._config
        ):
            return None if self._config.is_encoder_decoder else _MULTIMODAL
        names = self._config.architectures or [_CAUSAL]
        return _CAUSAL if any(name.endswith((_CAUSAL, "LMHeadModel")) for name in names) else None

    def _is_mapped(self, kind: str) -> bool:
        return type(self._config) in getattr(transformers, f"MODEL_FOR_{kind}_MAPPING")

    @cached_property
    def _token_limit(self) -> int | None:
        """This is the most tokens that the model reads at once, if it has a limit."""
        with self._loading(), torch.device("meta"):
            kind = getattr(transformers, f"AutoModelFor{self._head}")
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
        return min((int(limit) for limit in limits if 0 < limit < NO_TOKEN_LIMIT), default=None)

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
            wanted, found = module(**alone).logits, module(padded, attention_mask=mask).logits
        # The head in an output folder's own base is NaN, and its job has passed this check.
        if not torch.allclose(wanted, found[:, : wanted.shape[1]], 1e-3, 1e-3, equal_nan=True):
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
