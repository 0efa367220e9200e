"""Loads a job from a file, flags or arguments, and words errors in the terms that were used."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self, TypeVar

from market.base.amounts import MAX_AMOUNT
from market.base.errors import InputError, TensorbidError
from market.base.record import Digest
from market.settings.jobfile import BatchFile, JobFile, MarketSettings, TaskSection
from market.settings.reading import read_settings, validate_settings

ANY_BUDGET = str(MAX_AMOUNT // 10**18)
"""This stands in for a budget while a job is quoted. It limits nothing."""

S = TypeVar("S", bound=MarketSettings)


@dataclass(frozen=True)
class Request:
    job: JobFile | BatchFile
    name: str
    folder: Path
    """The output goes under this folder, unless the poster names another."""
    wording: Mapping[str, str] = field(default_factory=dict, compare=False)
    """This maps each key to the flag that the poster used for it, for `reword`."""

    @classmethod
    def load(cls, file: Path) -> Self:
        """Load a job.toml, given the file or its folder."""
        path = file / "job.toml" if file.is_dir() else file
        folder = path.absolute().parent
        name = folder.name if path.name == "job.toml" else path.stem
        values = read_settings(path)
        job = validate_settings(values, _model_of(values, path), source=str(path), folder=folder)
        return cls(job, name, folder)

    def changed(self, changes: Mapping[str, object]) -> Self:
        """Return a training job with some dotted keys replaced.

        A relative path in `changes` starts at the working directory, and not at the job's folder.
        """
        if not changes:
            return self
        if not isinstance(self.job, JobFile):
            raise InputError("Only a training job can go on from an output. Remove --from.")
        tables = self.job.model_dump(mode="json", exclude_unset=True)
        own = {
            f"{table}.{key}": value
            for table, values in tables.items()
            if isinstance(values, dict)
            for key, value in values.items()
        }
        if changes.keys() & {"train.steps", "train.epochs"}:
            own |= {"train.steps": None, "train.epochs": None}
        # The digest was that of the first job's starting weights.
        values = own | {"model.digest": None} | dict(changes)
        return replace(self, job=job_from(values, JobFile, "The flags"))


def _model_of(values: object, path: Path) -> type[JobFile | BatchFile]:
    keys = set(values) if isinstance(values, dict) else set()
    training = sorted(keys & {"model", "data", "train"})
    if "task" in keys and training:
        raise InputError(
            f"{path}: a job with [task] runs a program, so it has no [{training[0]}]. Remove one."
        )
    # A table that is misspelled or left out is better explained by the kind that was meant.
    meant = {"task", *TaskSection.model_fields}
    is_batch = any(get_close_matches(key.lower(), meant, cutoff=0.8) for key in keys)
    return BatchFile if is_batch and "model" not in keys and "data" not in keys else JobFile


def output_folder(stated: Path | None, parent: Path, job: Digest) -> Path:
    return stated or parent / "out" / job[:10]


def job_from(arguments: Mapping[str, object], model: type[S], source: str) -> S:
    """Build settings from dotted keys, such as "train.steps". None stands for the default."""
    values: dict[str, Any] = {}
    for key, value in arguments.items():
        if value is not None:
            *tables, name = key.split(".")
            table = values
            for inner in tables:
                table = table.setdefault(inner, {})
            table[name] = value
    return validate_settings(values, model, source=source, folder=Path.cwd())


def reword(message: str, names: Mapping[str, str]) -> str:
    """Replace each key of `names` by its value, whether it reads `train.lr` or `[train] lr`.

    A setting such as `[train] lr = 1` becomes `--lr 1` for a flag, and `lr=1` for an argument.
    """
    for key, name in names.items():
        table, _, last = key.partition(".")
        spellings = "|".join(map(re.escape, (key, f"[{table}] {last}")))
        pattern = rf"(?<![\w/.-])(?:{spellings})(?![\w/-])"
        message = re.sub(f"{pattern} = ", f"{name} " if name[0] == "-" else f"{name}=", message)
        message = re.sub(pattern, name, message)
    return message


@contextmanager
def rewording(names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except TensorbidError as error:
        error.args = (reword(str(error), names),)
        raise
