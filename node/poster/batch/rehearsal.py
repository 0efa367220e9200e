"""Runs a batch job's program here on a few inputs, and sets the limits that the job left out."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from pydantic import ValidationError

from market.base.errors import InputError, TaskError
from market.base.text import read_text
from market.compute.batch.groups import Outcome
from market.compute.batch.work import MAX_MODULE_BYTES, STDERR_BYTES, ContainerWork, WasmWork, Work
from market.settings.jobfile import ProgramSection
from market.settings.limits import is_image_name
from node.blobs.store import BlobStore
from node.poster.batch.archives import read_archive
from node.poster.batch.inputs import Input
from node.poster.batch.output import describe_failure
from node.worker.containers.engine import EngineError
from node.worker.containers.runner import EngineRunner, local_runner

T = TypeVar("T")

_SECONDS = 0.5
_MOST_INPUTS = 256
_MOST_STOPPED = 3
_HEADROOM = 4
_TRIAL = {"fuel": 2 * 10**10, "seconds": 20, "output": 64 << 20}
"""An input may use this much in a trial, where the job sets no limit."""
_LEAST = {"fuel": 250_000_000, "seconds": 5, "output": 256 << 10}
_LONG_STDERR_BYTES = 1 << 20
"""This is a guess at the length of a stderr of which only the end was kept."""
_UNTRIED = "so the program was not tried. Limits that the job leaves out are guesses."
_NOT_PULLED = f"A named image is not fetched here, {_UNTRIED}"
_NO_ENGINE = f"No container runs here ({{}}), {_UNTRIED}"
_NOT_DETERMINISTIC = (
    "Two runs on {!r} gave different outputs. The job will fail at its first replay, and its fees "
    "will be spent. Keep times and random numbers out of stdout."
)


@dataclass(frozen=True)
class ProgramRehearsal:
    """The default times are guesses, for a program that could not be tried."""

    work: Work
    notes: tuple[str, ...]
    seconds: float = 1.0
    """The average time for one input."""
    loading: float = 10.0
    """The seconds that compiling the module or making the image took."""


@dataclass(frozen=True)
class _Trial:
    input: Input
    outcome: Outcome
    seconds: float

    @property
    def used(self) -> dict[str, float]:
        is_truncated = len(self.outcome.stderr) == STDERR_BYTES
        written = max(len(self.outcome.stdout), _LONG_STDERR_BYTES * is_truncated)
        return {"fuel": self.outcome.fuel, "seconds": self.seconds, "output": written}


def rehearse(task: ProgramSection, inputs: Sequence[Input], store: BlobStore) -> ProgramRehearsal:
    if task.wasm:
        return _rehearse_module(task, task.wasm, inputs, store)
    stated = _stated(task, "command", "machine", "seconds", "memory", "output", "processes")
    if is_image_name(name := str(task.image)):
        return ProgramRehearsal(ContainerWork(image=name, **stated), (_NOT_PULLED,))
    stated = _with_image(stated, Path(name), store)
    trial = ContainerWork(**_for_trial(stated, "seconds"))
    try:
        with local_runner(trial, store.read) as runner:
            return _rehearse_with(runner, stated, inputs)
    except EngineError as error:
        return ProgramRehearsal(ContainerWork(**stated), (_NO_ENGINE.format(error),))
    except TaskError as error:
        raise InputError(f"Cannot run {name}: {error}. Check task.command.") from None


def _rehearse_module(
    task: ProgramSection, path: Path, inputs: Sequence[Input], store: BlobStore
) -> ProgramRehearsal:
    from market.compute.batch.wasm.program import WasmProgram

    module = _read_module(path)
    stated = _stated(task, "arguments", "seed", "fuel", "memory", "output")
    trial = WasmWork(module=store.write(module), **_for_trial(stated, "fuel"))
    try:
        program, loading = _timed(WasmProgram, trial, module)
        trials = list(_try(program.run, inputs))
    except TaskError as error:
        raise InputError(f"Cannot run {path}: {str(error).rstrip('.')}.") from None
    return replace(_conclude(trial, stated, trials), loading=loading)


def _with_image(stated: dict[str, Any], archive: Path, store: BlobStore) -> dict[str, Any]:
    """Add the archive's files to the settings, and its own defaults where the job has none."""
    image = read_archive(archive, store.write)
    if not (command := stated.get("command") or image.command):
        raise InputError(f'{archive} has no command of its own. Give task.command, like ["tool"].')
    variables = {each.partition("=")[0]: each for each in image.environment + stated["environment"]}
    own = {"files": image.files, "directory": image.directory, "machine": image.machine}
    settings = stated | own | {"command": command, "environment": tuple(variables.values())}
    try:
        ContainerWork(**settings)
    except ValidationError as error:
        raise InputError(
            f"{archive} has settings that miners refuse ({error.errors()[0]['input']!r:.80}). "
            "Build it without them."
        ) from None
    return settings


def _rehearse_with(
    runner: EngineRunner, stated: dict[str, Any], inputs: Sequence[Input]
) -> ProgramRehearsal:
    _, loading = _timed(runner.run_all, [])
    trials = list(_try(lambda data: runner.run_all([data])[0], inputs))
    rehearsal = replace(_conclude(runner.work, stated, trials), loading=loading)
    quickest = min(trials, key=lambda each: each.seconds)
    first = quickest.outcome
    again = first if first.stop else runner.run_all([quickest.input.read()])[0]
    if (again.exit_code, again.stdout) == (first.exit_code, first.stdout):
        return rehearsal
    note = _NOT_DETERMINISTIC.format(quickest.input.name)
    return replace(rehearsal, notes=(note, *rehearsal.notes))


def _read_module(path: Path) -> bytes:
    if path.suffix.lower() == ".wat":
        from wasmtime import WasmtimeError, wat2wasm

        try:
            return bytes(wat2wasm(read_text(path, MAX_MODULE_BYTES)))
        except WasmtimeError as error:
            reason = " ".join(str(error).splitlines()[:2]).replace("--> <anon>:", "at line ")
            reason = " ".join(reason.split())
            raise InputError(f"{path} is not WebAssembly text: {reason}.") from None
    try:
        with path.open("rb") as file:
            module = file.read(MAX_MODULE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check task.wasm.") from None
    if len(module) > MAX_MODULE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_MODULE_BYTES >> 20} MiB. Strip it.")
    return module


def _stated(task: ProgramSection, *keys: str) -> dict[str, Any]:
    environment = tuple(f"{name}={value}" for name, value in sorted(task.environment.items()))
    given = {key: value for key in keys if (value := getattr(task, key)) is not None}
    return {"environment": environment, **given}


def _for_trial(stated: dict[str, Any], meter: str) -> dict[str, Any]:
    """Return a trial's settings. `meter`, the limit on computing, is capped for any job."""
    most = min(_TRIAL[meter], stated.get(meter, _TRIAL[meter]))
    return {"output": _TRIAL["output"], **stated, meter: most}


def _try(run: Callable[[bytes], Outcome], inputs: Sequence[Input]) -> Iterator[_Trial]:
    """Run the largest input, then others for as long as that is quick or none has succeeded."""
    largest = max(inputs, key=lambda each: each.size)
    others = random.Random(0).sample(inputs, min(len(inputs), _MOST_INPUTS))
    spent, ended = 0.0, 0
    for count, each in enumerate([largest, *(o for o in others if o is not largest)], 1):
        outcome, seconds = _timed(run, each.read())
        yield _Trial(each, outcome, seconds)
        spent, ended = spent + seconds, ended + (not outcome.failure)
        if spent > _SECONDS and (ended or count >= _MOST_STOPPED):
            return


def _timed(function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def _conclude(trial: Work, stated: dict[str, Any], trials: list[_Trial]) -> ProgramRehearsal:
    meter, ended = trial.meter, [each for each in trials if not each.outcome.stop]
    limits = {
        key: _with_headroom(key, max(t.used[key] for t in ended)) if ended else getattr(trial, key)
        for key in (meter, "output")
    }
    work = trial.model_copy(update=limits | {k: stated[k] for k in limits if k in stated})
    allowed = getattr(work, meter) / getattr(trial, meter)
    is_cut = [allowed > 1 and each.outcome.stop in ("fuel", "time") for each in trials]
    seconds = [t.seconds * (allowed if cut else 1) for t, cut in zip(trials, is_cut, strict=True)]
    failed = [t for t, cut in zip(trials, is_cut, strict=True) if t.outcome.failure and not cut]
    notes: tuple[str, ...] = ()
    if failed:
        failure = describe_failure(failed[0].input.name, failed[0].outcome, work)
        share = f"{len(failed)} of the {len(trials)} inputs"
        notes = (f"{share} that were tried here failed. {failure}",)
    return ProgramRehearsal(work, notes, fmean(seconds[1:] or seconds))


def _with_headroom(key: str, used: float) -> int:
    """Return a limit well above `used`, rounded up to two digits to read well in a job.toml."""
    wanted = math.ceil(_HEADROOM * used)
    step = 10 ** max(0, len(str(wanted)) - 2)
    return max(_LEAST[key], int(-(-wanted // step) * step))
