"""Turns a job's file or flags into a draft, for `job check` and `job submit`."""

import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import wraps
from glob import iglob
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from cli.options import Command, with_parameters
from cli.output import note
from market.base.errors import InputError
from node.system.home import Home

if TYPE_CHECKING:
    from market.settings.jobfile import BatchFile, JobFile
    from market.settings.network import Tariff
    from market.settings.request import Request
    from node.poster.scheduler import Draft

JobPath = Annotated[Path | None, typer.Argument(metavar="FILE", help="A job.toml, or its folder.")]
HandOff = Annotated[
    bool, typer.Option("--hand-off", help="Have a verifier run the job, for a fee.")
]

_FLAGS = {
    "--model": (
        *("model.name", "NAME"),
        "mlp, cnn, resnet20, resnet50, gpt, file.py:function, or a Hugging Face name or folder.",
    ),
    "--data": ("data.path", "PATH", "The examples to train on."),
    "--label": ("data.label", "COLUMN", "The column to predict."),
    "--text": ("data.text", "COLUMN", "The column that holds each example's text."),
    "--categories": ("data.categories", "A,B", "Columns that hold categories."),
    "--ignore": ("data.ignore", "A,B", "Columns that are not features."),
    "--include": ("data.include", "A,B", "Columns that are features, though they look like ids."),
    "--encoding": ("data.encoding", "NAME", "The text's encoding, such as cp1252, if not UTF-8."),
    "--header": ("data.header", "BOOL", "false, if a CSV has none: its columns are then 1, 2..."),
    "--quotes": ("data.quotes", "BOOL", "false, if the quotes in a CSV or TSV are just text."),
    "--sheet": ("data.sheet", "NAME", "The sheet of a workbook that holds the table."),
    "--date-order": ("data.date_order", "ORDER", "dmy or mdy, for dates such as 01/02/2024."),
    "--context": ("data.context", "N", "The tokens in one example of text."),
    "--image-size": ("data.image_size", "N", "The side of the square that each image becomes."),
    "--normalize": ("data.normalize", "BOOL", "Whether to standardise the features."),
    "--eval": ("data.eval", "PATH", "Examples to score on. By default, a held-out split."),
    "--loss": ("model.loss", "NAME", "cross_entropy, mse, bce or file.py:function."),
    "--lora": ("model.lora.rank", "RANK", "Train only LoRA adapters of this rank."),
    "--base-bits": ("model.base_bits", "8", "Round the adapters' frozen base to eight bits."),
    "--task": ("model.task", "NAME", "chat, preference, seq2seq or token-classification."),
    "--chat-template": ("model.chat_template", "PATH", "A Jinja file in place of the model's own."),
    "--class-weights": ("model.class_weights", "balanced", "Make each class count equally."),
    "--from": ("model.weights", "PATH", "Go on from a job's output folder, or a file of weights."),
    "--beta": ("train.beta", "N", "How close preference pairs keep the model to its start."),
    "--steps": ("train.steps", "N", "Optimiser steps on each shard."),
    "--epochs": ("train.epochs", "N", "Passes over the data, in place of --steps."),
    "--shards": ("train.shards", "N", "How many miners work in parallel."),
    "--batch-size": ("train.batch_size", "N", "Examples in a step, on each shard."),
    "--lr": ("train.lr", "RATE", "The learning rate."),
    "--keep": ("train.keep", "WHICH", "best or last: the checkpoint that becomes the output."),
    "--patience": ("train.patience", "N", "Stop after so many scores with no better loss."),
    "--wasm": ("task.wasm", "PATH", "In place of --model, a program to run on each input."),
    "--image": ("task.image", "IMAGE", "In place of --wasm, an image archive or NAME@sha256:..."),
    "--command": ("task.command", "WORDS", "What the image runs, in one pair of quotes."),
    "--inputs": ("task.inputs", "PATTERN", 'A folder, or a pattern in quotes: "pages/*.txt".'),
    "--fuel": ("task.fuel", "N", "The most instructions for one input of --wasm."),
    "--seconds": ("task.seconds", "N", "The most seconds for one input of --image."),
    "--device": ("miners.device", "KIND", "Hire only miners that compute on cpu, or on cuda."),
    "--memory": ("miners.memory", "SIZE", "The memory that a task needs, such as 8GiB."),
    "--coverage": ("audit.coverage", "SHARE", "The share of the work that verifiers replay."),
    "--confirm": ("audit.confirm", "HOW", "What confirms each output: miner, replay or sample."),
    "--inexact": (
        "audit.inexact",
        "",
        "Also hire miners whose results cannot be replayed exactly.",
    ),
    "--max-price": ("pay.max_price", "TOKENS", "The most that a miner may ask for one step."),
    "--budget": ("pay.budget", "TOKENS", "By default, the most that the job can cost."),
}
"""Each flag has a key in job.toml, a placeholder and help. `JobFile` parses the values."""
_LISTS = ("--categories", "--ignore", "--include", "--inputs")
"""These may be given several times. The readers split a list of columns at its commas."""
_BESIDE_A_FILE = ("--from", "--steps", "--epochs", "--lr")
"""With these, a job in a file goes on from its output."""
_SWITCH = "--inexact"
_WORDING = {
    "audit.inexact = true": _SWITCH,
    **{key: flag for flag, (key, _, _) in _FLAGS.items()},
    "task.shards": "--shards",
    "task.memory": "--memory",
    "model.factory": "--model",
    "model.huggingface": "--model",
    "model: lora": "--lora",
    "train: give either steps or epochs": "give either --steps or --epochs",
}


def takes_job(command: Command) -> Command:
    """Build the command's first argument, a `Request`, from the user's FILE or flags."""

    @wraps(command)
    def run(file: Path | None, **options: Any) -> None:
        from market.settings.request import rewording

        values = {flag: options.pop(_parameter_name(flag)) for flag in _FLAGS}
        flags = {flag: _value(flag, given) for flag, given in values.items() if given}
        with rewording({} if file else _WORDING):
            command(_from_file(file, flags) if file else _from_flags(flags), **options)

    own = list(inspect.signature(command).parameters.values())[1:]
    return with_parameters(run, [_parameter("file", JobPath), *own, *map(_flag_parameter, _FLAGS)])


@contextmanager
def drafted(
    job: "JobFile | BatchFile", tariff: "Tariff", hand_off: bool = False
) -> Iterator["Draft"]:
    from node.poster.handoff.giving import validate_network
    from node.poster.submit.draft import draft_job

    if hand_off:
        validate_network(tariff)
    note("Checking the job on this machine.")
    # The user's own code may print, and stdout is for the result alone.
    with redirect_stdout(sys.stderr), draft_job(Home.default(), job, tariff) as draft:
        yield replace(draft, hands_off=True) if hand_off else draft


def _parameter_name(flag: str) -> str:
    return "start" if flag == "--from" else flag.removeprefix("--").replace("-", "_")


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _flag_parameter(flag: str) -> inspect.Parameter:
    _, metavar, text = _FLAGS[flag]
    option = typer.Option(
        flag, metavar=metavar or None, help=text, rich_help_panel="In place of FILE"
    )
    kind = bool | None if flag == _SWITCH else list[str] | None
    return _parameter(_parameter_name(flag), Annotated[kind, option])


def _value(flag: str, given: list[str] | bool) -> object:
    """Return a flag's value. Each is parsed as a list, or only its last use would be seen."""
    if isinstance(given, bool):
        return given
    if flag == "--inputs":
        return [pattern for text in given for pattern in _patterns(text)]
    if flag in _LISTS:
        return given
    if len(set(given)) > 1:
        fix = "Join the columns in the file, or name one" if flag == "--text" else "Give it once"
        raise InputError(f"{flag} takes one value, and is given {len(given)} times. {fix}.")
    return given[0]


def _patterns(text: str) -> list[str]:
    """Split "a,b" in two, unless it matches a file as it is."""
    is_one = "," not in text or os.path.lexists(text) or any(iglob(text, recursive=True))  # noqa: PTH207
    return [text] if is_one else text.split(",")


def _from_file(file: Path, flags: Mapping[str, object]) -> "Request":
    from market.settings.request import Request

    for flag in (flag for flag in flags if flag not in _BESIDE_A_FILE or "--from" not in flags):
        table, _, key = _FLAGS[flag][0].partition(".")
        raise InputError(f"{flag} is for a job with no file. Set [{table}] {key} in the file.")
    request = Request.load(file)
    return request.changed({_FLAGS[flag][0]: text for flag, text in flags.items()})


def _from_flags(flags: Mapping[str, object]) -> "Request":
    from market.settings.jobfile import BatchFile, Builtin, JobFile
    from market.settings.request import ANY_BUDGET, Request, job_from

    values: dict[str, Any] = {"pay.budget": ANY_BUDGET}
    values |= {_FLAGS[flag][0]: text for flag, text in flags.items()}
    if any(key.startswith("task.") for key in values):
        values["task.shards"] = values.pop("train.shards", None)
        values["task.memory"] = values.pop("miners.memory", None)
        for key in (key for key in values if key.startswith(("model.", "data.", "train."))):
            raise InputError(f"{_WORDING[key]} is for training, not for a program. Remove it.")
        batch = job_from(values, BatchFile, "The flags")
        return Request(batch, batch.task.name, Path.cwd(), _WORDING)
    if not {"--model", "--data"} <= flags.keys():
        raise InputError(
            "Give a job.toml, or both --model and --data, or both --wasm and --inputs. "
            "`tensorbid job new` writes a job.toml."
        )
    model = values.pop("model.name")
    is_factory = ":" in model or model.endswith(".py")
    kind = "name" if model in get_args(Builtin) else "factory" if is_factory else "huggingface"
    job = job_from({f"model.{kind}": model, **values}, JobFile, "The flags")
    return Request(job, job.data.path.stem, Path.cwd(), _WORDING)
