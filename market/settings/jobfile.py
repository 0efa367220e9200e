"""The format of `job.toml`, in which a poster states a job."""

import codecs
import math
import os
import shlex
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from market.base.errors import InputError
from market.base.record import Digest
from market.protocol.confirming import Confirm
from market.protocol.spec import MAX_NAMED_MINERS
from market.settings import limits
from market.settings.network import Tariff, TypedAddress
from market.settings.reading import (
    AmountText,
    RelativePath,
    Section,
    SettingsFile,
    Size,
    beside_file,
)

LOSSES = ("cross_entropy", "mse", "bce")
DEFAULT_STEPS = 600
MAX_GPT_CONTEXT = 16_384
"""The time of a step grows with the square of the context."""

Builtin = Literal["mlp", "cnn", "resnet20", "resnet50", "gpt"]
TaskName = Literal["chat", "preference", "seq2seq", "token-classification"]
_Adam = Literal["adamw", "adam", "adamax", "nadam", "radam"]
_Adaptive = Literal[_Adam, "adagrad", "adadelta", "rmsprop", "adafactor", "muon"]
OptimizerName = Literal[_Adaptive, "sgd"]
ScheduleName = Literal[
    "linear", "cosine", "constant", "step", "exponential", "inverse_sqrt", "one_cycle"
]
ADAM_FAMILY = get_args(_Adam)

_KEYS_OF_SOME = {
    "momentum": ("optimizer", ("sgd", "rmsprop", "muon")),
    "nesterov": ("optimizer", ("sgd",)),
    "betas": ("optimizer", (*ADAM_FAMILY, "muon")),
    "eps": ("optimizer", get_args(_Adaptive)),
    "amsgrad": ("optimizer", ("adamw", "adam")),
    "gamma": ("schedule", ("step", "exponential")),
    "step_size": ("schedule", ("step",)),
}
_KEYS_OF_ONE_PROGRAM = {
    "arguments": ("wasm", "command"),
    "fuel": ("wasm", "seconds"),
    "seed": ("wasm", None),
    "command": ("image", "arguments"),
    "seconds": ("image", "fuel"),
    "processes": ("image", None),
    "machine": ("image", None),
}
"""Each key maps to the kind of program that it needs, and to its counterpart in the other kind."""
_ESCAPE_CODECS = {"idna", "punycode", "raw-unicode-escape", "unicode-escape", "utf-7"}
"""Python has these beside the encodings that files are saved in."""


def _code_reference(text: str, info: ValidationInfo) -> str:
    file, _, name = text.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f'{text!r} should name a file and a function, like "model.py:build"')
    return f"{beside_file(Path(file), info)}:{name}"


def _loss(text: str, info: ValidationInfo) -> str:
    if ":" in text:
        return _code_reference(text, info)
    if text not in LOSSES:
        raise ValueError(f'{text!r} is unknown. Use {", ".join(LOSSES)} or "model.py:loss"')
    return text


def _name_or_folder(text: str, info: ValidationInfo) -> str:
    path = beside_file(Path(text), info)
    return str(path) if path.exists() or text.startswith((".", "/", "~")) else text.strip()


def _name_or_archive(text: str, info: ValidationInfo) -> str:
    if limits.is_image_name(text.strip()):
        return text.strip()
    path = beside_file(Path(text), info)
    if not os.path.isfile(path):  # noqa: PTH113  - the name may be too long for a path
        raise ValueError(
            f"{text!r:.100} is neither a file that `podman save` wrote, nor a name with its "
            'registry and digest, like "example.org/team/tool@sha256:..."'
        )
    return str(path)


def _encoding(name: str) -> str:
    with suppress(LookupError, ValueError):
        if "a".encode(name) and codecs.lookup(name).name not in _ESCAPE_CODECS:
            return name.strip()
    raise ValueError(f'{name!r:.40} is not an encoding. Give a name like "cp1252" or "shift_jis"')


def _as_words(value: object) -> object:
    """Split a text into words as a shell would, but expand nothing in it."""
    return shlex.split(value) if isinstance(value, str) else value


def _as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _not_blank(value: object) -> object:
    if isinstance(value, str) and not value.strip():
        raise ValueError('it is empty. Give a pattern, like "pages/*.txt"')
    return value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _has_unit(size: int) -> int:
    if size < 1 << 20:
        raise ValueError(f'{int(size)} bytes is next to nothing. Give a unit, like "8 GiB"')
    return size


def _pair(value: object) -> object:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("give two numbers, like [0.9, 0.999]")
    return value


Name = Annotated[str, BeforeValidator(_as_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_as_list)]
CodeReference = Annotated[str, AfterValidator(_code_reference)]
Pattern = Annotated[RelativePath, BeforeValidator(_not_blank)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.]{0,127}$")]
Setting = Annotated[str, BeforeValidator(_as_text), Field(max_length=4096, pattern=r"^[^\x00]*$")]
Memory = Annotated[Size, AfterValidator(_has_unit)]
Output = Annotated[Size, Field(ge=1, le=limits.MAX_OUTPUT_BYTES)]
Decay = Annotated[float, Field(ge=0, le=0.999_999)]
Epsilon = Annotated[float, Field(ge=1e-16, le=1)]
Gamma = Annotated[float, Field(gt=0, le=1)]


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=1024)] = 8
    alpha: Annotated[int, Field(ge=1)] | None = None
    """The default is twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    targets: Names = ()
    """These modules get adapters. By default, every linear layer but the last does."""


class ModelSection(Section):
    factory: CodeReference | None = None
    name: Builtin | None = None
    huggingface: Annotated[str, Field(min_length=1), AfterValidator(_name_or_folder)] | None = None
    revision: str | None = None
    """This is a branch, tag or commit of the Hugging Face model."""
    digest: Digest | None = None
    """This is what `job check` printed as `model_digest`. Other starting weights are refused."""
    weights: RelativePath | None = None
    """This is a file of starting weights, or the output folder of a job to go on from."""
    task: TaskName | None = None
    """This says what a Hugging Face model learns. By default the data shows it."""
    lora: Lora | None = None
    base_bits: Annotated[int, Field(ge=8, le=8)] | None = None
    """Round the linear layers under the adapters to so many bits. Otherwise they stay as stored."""
    freeze: Names = ()
    """Parameters that match these patterns, such as "encoder.*", are not trained."""
    chat_template: RelativePath | None = None
    """This file's Jinja template takes the place of the model's own."""
    loss: Annotated[str, AfterValidator(_loss)] | None = None
    """The default is mse if the labels are quantities, and otherwise cross_entropy."""
    labels: Literal["classes", "numbers"] | None = None
    """This says what the loss receives. By default the data decides."""
    class_weights: Literal["balanced"] | dict[str, Annotated[float, Field(gt=0, le=1e6)]] | None = (
        None
    )
    """This gives each class its weight in the loss. A class that is not named has the weight 1."""
    metrics: Annotated[tuple[CodeReference, ...], BeforeValidator(_as_list)] = ()
    """These functions of the output and the labels are also scored."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if [self.factory, self.name, self.huggingface].count(None) != 2:
            raise ValueError(
                'give one of factory = "model.py:build", name = "mlp" and huggingface = "NAME"'
            )
        if self.labels and self.loss in (None, "cross_entropy", "mse"):
            raise ValueError(
                'labels is for bce or a loss of your own. Remove it: loss = "cross_entropy" takes '
                'classes, and loss = "mse" takes numbers'
            )
        for key in ("revision", "lora", "base_bits", "task", "chat_template"):
            if getattr(self, key) and not self.huggingface:
                raise ValueError(f"{key} is for a huggingface model. Remove it")
        return self


class DataSection(Section):
    path: RelativePath
    eval: RelativePath | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """This decodes text files that have no byte-order mark. The default is UTF-8."""
    header: bool | None = None
    """This says whether a CSV or TSV file names its columns. If not, they are 1, 2 and so on."""
    quotes: bool | None = None
    """This says whether a quote at the start of a cell opens a quoted cell, or is just text."""
    sheet: Name | None = None
    """This sheet of a workbook holds the table."""
    date_order: Literal["dmy", "mdy"] | None = None
    """This says how to read a date such as 01/02/2024, where the column does not show it."""
    label: Name | None = None
    text: Name | None = None
    """This column holds each example's text."""
    ignore: Names = ()
    """These columns are not features."""
    include: Names = ()
    """These columns are features although they look like an id."""
    categories: Names = ()
    """These columns become one feature for each of their values."""
    context: Annotated[int, Field(ge=2, le=1 << 20)] | None = None
    """An example of text has this many tokens. The default fits the data and the model's limit."""
    image_size: Annotated[int, Field(ge=4, le=4096)] | None = None
    normalize: bool | None = None
    """Standardise the features. By default, only built-in models do."""


class Group(Section):
    """These parameters have another learning rate or weight decay than the job's."""

    params: Annotated[Names, Field(min_length=1)]
    """Each is a name or a pattern, as for `freeze`."""
    lr: Annotated[float, Field(ge=0, le=100)] | None = None
    weight_decay: Annotated[float, Field(ge=0, le=10)] | None = None


class TrainSection(Section):
    shards: Annotated[int, Field(ge=1, le=256)] = 2
    steps: Annotated[int, Field(ge=1, le=limits.MAX_STEPS)] | None = None
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 64
    accumulate: Annotated[int, Field(ge=1, le=1024)] = 1
    """The gradients of this many batches make one step."""
    lr: Annotated[float, Field(gt=0, le=100)] | None = None
    """This is the peak learning rate. Each optimiser has its own default."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    round_steps: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """A shard takes this many steps between merges. By default, rounds start short and grow."""
    balance: bool = True
    """Move steps from a slow miner to the others. The result then depends on their timing."""
    optimizer: OptimizerName = "adamw"
    momentum: Decay | None = None
    nesterov: bool | None = None
    betas: Annotated[tuple[Decay, Decay], BeforeValidator(_pair)] | None = None
    eps: Epsilon | None = None
    amsgrad: bool | None = None
    weight_decay: Annotated[float, Field(ge=0, le=10)] = 0
    groups: tuple[Group, ...] = ()
    """A parameter is in the first group that names it."""
    clip: Annotated[float, Field(ge=0, le=1e6)] = 1
    """A step's gradient is clipped to this norm. Zero turns clipping off."""
    schedule: ScheduleName = "linear"
    gamma: Gamma | None = None
    step_size: Annotated[int, Field(ge=1, le=10_000_000)] | None = None
    warmup_steps: Annotated[int, Field(ge=0, le=10_000_000)] | None = None
    """The default is a twentieth of the steps, or three tenths in `one_cycle`."""
    density: Annotated[float, Field(ge=0.001, le=1)] | None = None
    """An update carries this share of a weight's changes. By default, a weight's size decides."""
    crop: Annotated[int, Field(ge=0, le=1024)] = 0
    """Pad each image by this many pixels, and crop it back at a random place."""
    flip: bool = False
    """Mirror half of the images."""
    beta: Annotated[float, Field(gt=0, le=100)] | None = None
    """On preference pairs, a higher value keeps the model closer to its start."""
    keep: Literal["best", "last"] = "best"
    """The output is the checkpoint with the best held-out loss, or the last one."""
    patience: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """The job stops early once so many scores in a row have not improved the held-out loss."""

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give either steps or epochs")
        for key, (kind, names) in _KEYS_OF_SOME.items():
            if getattr(self, key) is not None and (name := getattr(self, kind)) not in names:
                raise ValueError(
                    f"the {kind} {name} takes no {key}. Remove it, or use {' or '.join(names)}"
                )
        if self.nesterov and self.momentum == 0:
            raise ValueError("nesterov needs a momentum above 0. Remove one of them")
        return self

    def count_steps(self, rows: int) -> int:
        """Return the number of steps on each shard, when the job trains on `rows` examples."""
        if self.epochs is None:
            return self.steps or DEFAULT_STEPS
        rows_a_step = self.shards * self.batch_size * self.accumulate
        steps = math.ceil(Fraction(str(self.epochs)) * rows / rows_a_step)
        if steps > (most := limits.MAX_STEPS):
            raise InputError(
                f"{self.epochs:,.10g} epochs are {steps:,} steps on each shard, over the limit of "
                f"{most:,}. Lower [train] epochs to {most * rows_a_step // rows} or less."
            )
        return steps


class ProgramSection(Section):
    """This is [task] without its inputs, which Python may pass. Each limit is for one input."""

    wasm: RelativePath | None = None
    image: Annotated[str, Field(min_length=1), AfterValidator(_name_or_archive)] | None = None
    arguments: Annotated[limits.Words, BeforeValidator(_as_words)] | None = None
    """These are passed to a WebAssembly module."""
    command: Annotated[limits.Words, BeforeValidator(_as_words)] | None = None
    """This is a container's program and its arguments. The default is the image's own."""
    environment: Annotated[dict[VariableName, Setting], Field(max_length=128)] = {}
    shards: Annotated[int, Field(ge=1, le=256)] | None = None
    """The default is one for each miner online that runs such jobs."""
    fuel: Annotated[int, Field(ge=1, le=limits.MAX_FUEL)] | None = None
    seconds: Annotated[int, Field(ge=1, le=limits.MAX_SECONDS)] | None = None
    memory: Annotated[Memory, Field(lt=2**48), AfterValidator(int)] | None = None
    output: Annotated[Output, AfterValidator(int)] | None = None
    processes: Annotated[int, Field(ge=1, le=limits.MAX_PROCESSES)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    machine: Literal["amd64", "arm64"] | None = None
    """A named image was built for this processor."""

    @property
    def name(self) -> str:
        """Return the program's name, which serves for a job that has no other."""
        return Path(self.wasm or str(self.image).partition("@")[0]).stem

    @model_validator(mode="after")
    def _one_program(self) -> Self:
        if (self.wasm is None) == (self.image is None):
            raise ValueError('give either wasm = "program.wasm" or image = "NAME@sha256:..."')
        for key, (kind, instead) in _KEYS_OF_ONE_PROGRAM.items():
            if getattr(self, key) is not None and getattr(self, kind) is None:
                fix = f"Use {instead}" if instead else "Remove it"
                raise ValueError(f"{key} is for a job with {kind}. {fix}")
        if self.command and not self.command[0]:
            raise ValueError("the command's first word is empty. Name the program")
        if self.wasm and (self.memory or 0) > limits.MAX_WASM_MEMORY:
            raise ValueError("a module can have at most 4 GiB. Lower memory")
        if self.image and (self.memory or math.inf) < limits.LEAST_CONTAINER_MEMORY:
            raise ValueError("a container needs at least 16 MiB. Raise memory")
        return self


class TaskSection(ProgramSection):
    inputs: Annotated[tuple[Pattern, ...], BeforeValidator(_as_list), Field(min_length=1)]
    """Each is a file, a folder or a pattern."""


class AuditSection(Section):
    coverage: Annotated[float, Field(ge=0.001, le=1)] = 0.05
    inexact: bool = False
    """Also hire miners whose results can be checked only by distance."""
    arithmetic: Literal["exact"] | None = None
    """Hire only miners of the exact class, as a job also does unless it sets `inexact`."""

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.arithmetic and self.inexact:
            raise ValueError('arithmetic = "exact" rules out inexact miners. Remove one of the two')
        return self


class BatchAuditSection(AuditSection):
    confirm: Confirm | None = None
    """By default a second miner confirms each output, or a replay if fewer than three can work."""

    @model_validator(mode="after")
    def _coverage_fits(self) -> Self:
        if self.confirm == "replay" and "coverage" in self.model_fields_set and self.coverage < 1:
            raise ValueError('confirm = "replay" replays every task. Remove coverage')
        return self


class PaySection(Section):
    budget: AmountText | None = None
    """At "0" the job is free. Only a network with no prices needs no budget."""
    max_price: AmountText | None = None
    """A miner may ask at most this for one step. The default is twice the going rate."""

    def escrow(self, tariff: Tariff) -> int:
        if self.budget is None and tariff.going_rate:
            raise InputError(
                'The job needs a budget, and pay.budget is missing. Give it in tokens, like "100".'
            )
        return tariff.parse(self.budget or "0")


class MinersSection(Section):
    only: Annotated[
        tuple[TypedAddress, ...], BeforeValidator(_as_list), Field(max_length=MAX_NAMED_MINERS)
    ] = ()
    """Only the nodes with these addresses may be hired. By default, any may."""
    device: Literal["cpu", "cuda"] | None = None
    memory: Annotated[Memory, Field(lt=2**63)] | None = None
    """A miner must give a task at least this much."""


class MarketSettings(SettingsFile):
    """The settings that a job of any kind has."""

    audit: AuditSection = AuditSection()
    miners: MinersSection = MinersSection()
    pay: PaySection = PaySection()


class JobSettings(MarketSettings):
    """A training job's settings but for its model and data, which Python passes as objects."""

    train: TrainSection = TrainSection()


class JobFile(JobSettings):
    model: ModelSection
    data: DataSection

    @model_validator(mode="after")
    def _context_fits(self) -> Self:
        if self.model.name == "gpt" and (self.data.context or 0) > MAX_GPT_CONTEXT:
            raise ValueError(
                f"the built-in gpt reads at most {MAX_GPT_CONTEXT:,} tokens at once. Lower "
                "[data] context, which is the length of one example and not of the whole text"
            )
        return self


class BatchSettings(MarketSettings):
    task: ProgramSection
    audit: BatchAuditSection = BatchAuditSection()

    @model_validator(mode="after")
    def _is_exact(self) -> Self:
        if self.audit.inexact:
            raise ValueError("audit.inexact is for training. Remove it")
        if self.audit.arithmetic and self.task.image:
            raise ValueError("nothing makes a container exact. Remove audit.arithmetic")
        return self

    @model_validator(mode="after")
    def _has_room_for_a_second_miner(self) -> Self:
        if self.audit.confirm == "miner":
            fix = 'or set audit.confirm = "replay"'
            if self.task.shards == 1:
                raise ValueError(f"a second miner needs a second shard. Raise task.shards, {fix}")
            if len(set(self.miners.only)) == 1:
                raise ValueError(f"miners.only leaves no second miner. Name another, {fix}")
        return self


class BatchFile(BatchSettings):
    task: TaskSection
