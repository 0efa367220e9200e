"""A handle on a job, and what the job gives."""

import json
import logging
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from market.base.amounts import format_amount
from market.base.errors import InputError, TensorbidError
from market.base.files import AnyPath, absolute
from market.settings.network import Tariff
from market.settings.request import reword, rewording
from node.poster.batch.output import read_failures
from node.poster.batch.plan import BatchPlan
from node.poster.handoff.following import ask_coordinator, follow_coordinator
from node.poster.handoff.taking_back import Purpose, take_back
from node.poster.output.destination import redirect_output
from node.poster.records.adapter_folder import ADAPTERS_FILE
from node.poster.records.advice import Verb, next_steps, pause_reason
from node.poster.records.folder import Failure as Failure
from node.poster.records.folder import JobFolder, JobState
from node.poster.records.history import job_network, job_summary
from node.poster.records.metrics import paired
from node.poster.records.model_folder import DESCRIPTION_FILE, MODULE_KEYS
from node.poster.records.summary import Summary
from node.poster.submit.background import Background
from tensorbid.options import WORDING

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class JobError(TensorbidError):
    """A job failed, was cancelled or is paused. `job` is its handle."""

    job: "Job[Any]"


@dataclass(frozen=True)
class Status:
    state: str
    """The state is open, running, paused, done, failed or cancelled."""
    rounds_done: int
    rounds: int
    metrics: dict[str, float]
    """The latest held-out scores, and those of the output once the job is over."""
    inputs_done: int
    inputs_failed: int
    """Inputs that failed also count as done."""
    inputs: int
    spent: Decimal
    error: str | None
    warnings: tuple[str, ...] = ()
    """Reasons to doubt the model, such as that it is no better than at the start."""
    train_loss: float | None = None
    lr: float | None = None
    """This and `train_loss` are those of the latest round."""
    kept_round: int | None = None
    """The output holds the weights after this round."""


@dataclass(frozen=True)
class Costs:
    """All amounts are in tokens, and budget + compensation = paid + fees + refunded."""

    budget: Decimal
    compensation: Decimal
    paid: Decimal
    fees: Decimal
    refunded: Decimal


@dataclass(frozen=True)
class Result:
    model: Path
    """The file of weights."""
    metrics: dict[str, float]
    costs: Costs
    warnings: tuple[str, ...] = ()
    """Reasons to doubt the model, such as that it is no better than at the start."""
    kept_round: int | None = None
    """The weights and `metrics` are those after this round."""
    _frozen: Mapping[str, "Tensor"] = field(default_factory=dict, repr=False, compare=False)

    @property
    def folder(self) -> Path:
        return self.model.parent

    def state_dict(self) -> dict[str, "Tensor"]:
        """Return the weights on the CPU, under the module's keys.

        A LoRA job has only adapters, unless this is the result of the `train` call that was given
        the `PeftModel`. That module then supplies its base.
        """
        from safetensors.torch import load

        weights = load(self.model.read_bytes())
        if self.model.name != ADAPTERS_FILE:
            return weights
        keys = json.loads((self.folder / DESCRIPTION_FILE).read_bytes()).get(MODULE_KEYS, {})
        base = {key: tensor.cpu() for key, tensor in self._frozen.items()}
        return base | {keys.get(key, key): tensor for key, tensor in weights.items()}


@dataclass(frozen=True, repr=False, eq=False)
class Outputs(Mapping[str, bytes]):
    """Maps each input's name to its output, in the inputs' order. It reads them from `folder`."""

    folder: Path
    failures: dict[str, Failure]
    """The inputs on which the program failed. They have no output."""
    costs: Costs
    _names: dict[str, None]

    def __getitem__(self, name: str) -> bytes:
        if name not in self._names:
            raise KeyError(str(self.failures.get(name, name)))
        return (self.folder / name).read_bytes()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<Outputs: {len(self)} in {str(self.folder)!r}, {len(self.failures)} failed>"


R = TypeVar("R", Result, Outputs)


class Job(Generic[R]):
    """The job runs in a process of its own, so it carries on whatever becomes of this one."""

    def __init__(self, folder: JobFolder, background: Background) -> None:
        self._folder = folder
        self._background = background
        self._record = folder.record()
        self._frozen: Mapping[str, Tensor] = {}

    @property
    def id(self) -> str:
        return self._record.id

    @property
    def name(self) -> str:
        return self._record.name

    def status(self) -> Status:
        """Return how the job stands. A handed-off job's coordinator is asked."""
        with self._background.home.in_errors():
            ask_coordinator(self._background.home, self._folder, self._background.rpc_url)
        return self._status()

    def _status(self) -> Status:
        summary = self._summary()
        return Status(
            state=summary.state.value,
            rounds_done=summary.rounds_done,
            rounds=summary.rounds,
            metrics=summary.metrics,
            inputs_done=summary.inputs_done,
            inputs_failed=summary.inputs_failed,
            inputs=summary.inputs,
            spent=in_tokens(self._record.network, summary.spent),
            error=summary.error and self._reworded(summary.error),
            warnings=self._warnings(summary),
            train_loss=summary.train_loss,
            lr=summary.lr,
            kept_round=summary.kept_round,
        )

    def wait(self, timeout: float | None = None) -> R:
        """Return the result once the output is written and the unspent money is back.

        Raises `JobError` if the job stops short, and `TimeoutError` after `timeout` seconds.
        A timeout or Ctrl-C ends the waiting alone: `cancel` ends the job. A handed-off job is
        fetched and verified once it is over.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        self._wait_until_stopped(timeout)
        self._fetch(None if deadline is None else max(0, deadline - time.monotonic()))
        if (status := self._status()).state != JobState.DONE:
            raise self._stopped_short(status)
        for warning in status.warnings:
            log.warning("%s", warning)
        return self.result()

    def result(self) -> R:
        """Return an ended job's result. One that failed or was cancelled gives what it had done."""
        if self._folder.is_held:
            self.status()
            self._fetch(None)
        summary = self._summary()
        if summary.state is JobState.PAUSED:
            raise self._stopped_short(self._status())
        if not summary.state.is_over:
            raise self._error(f"is {summary.state}, so it has no result yet. Call wait().")
        amounts = summary.budget, summary.compensation, summary.paid, summary.fees, summary.refunded
        costs = Costs(*(in_tokens(self._record.network, amount) for amount in amounts))
        result: Result | Outputs
        if summary.inputs_done:
            out = Path(summary.out)
            names = (name for name in self._folder.plan(BatchPlan).names if (out / name).is_file())
            failures = {failure.input: failure for failure in read_failures(out)}
            result = Outputs(out, failures, costs, dict.fromkeys(names))
        elif summary.model is not None:
            model, warnings = Path(summary.model), self._warnings(summary)
            result = Result(
                model, summary.metrics, costs, warnings, summary.kept_round, self._frozen
            )
        else:
            raise self._error(f"ended before its first {summary.count.noun}, so it has no result.")
        return cast(R, result)

    def cancel(self, timeout: float | None = None, *, out: AnyPath | None = None) -> Status:
        """End the job, and return once its output so far is written and its money is back.

        A paused job's output goes to `out`, if that is given.
        """
        self._redirect(out)
        if self._folder.is_running():
            self._folder.request_cancel()
            self._wait_until_stopped(timeout)
        if self._folder.is_held or self._folder.current_progress().state is JobState.PAUSED:
            self._folder.request_cancel()
            self._start("cancel")
            self._wait_until_stopped(timeout)
        if (status := self._status()).state == JobState.PAUSED:
            raise self._stopped_short(status)
        return status

    def resume(self, *, out: AnyPath | None = None, take_over: bool = False) -> Self:
        """Carry a paused job on from where it stopped. One that runs or is done is left alone.

        All of its output goes to `out`, if that is given. A handed-off job moves to this machine if
        its coordinator has stopped or does not answer, or with `take_over`.
        """
        self._redirect(out)
        if self._folder.is_held and (take_over or self.status().state == JobState.PAUSED):
            self._take_back("take over")
        state = self._folder.current_progress().state
        if state in (JobState.FAILED, JobState.CANCELLED):
            raise InputError(f"Job {self.id[:10]} is over ({state}). Start a new one.")
        if state is JobState.PAUSED:
            if self._record.is_stand_in:
                raise self._stopped_short(self._status())
            self._start("resume")
        return self

    def __repr__(self) -> str:
        summary, network = self._summary(), self._record.network
        scores = "".join(f"{metric}, " for metric in paired(summary.metrics))
        return (
            f"<Job {self.id[:10]} {self.name!r}: {summary.state}, {summary.count.noun} "
            f"{summary.count}, {scores}spent {in_tokens(network, summary.spent):.6g} "
            f"{network.symbol}>"
        )

    def _start(self, verb: Verb) -> None:
        with self._background.home.in_errors(), rewording(WORDING):
            self._background.validate()
            self._background.start(self._folder, verb)

    def _fetch(self, timeout: float | None) -> None:
        if self._folder.is_held and self._folder.current_progress().state.is_over:
            self._take_back("fetch")
            self._start("fetch")
            self._wait_until_stopped(timeout)

    def _take_back(self, purpose: Purpose) -> None:
        home, folder = self._background.home, self._folder
        with home.in_errors(), rewording(WORDING):
            self._background.validate()
            try:
                take_back(
                    home, job_network(home, folder, self._background.rpc_url), folder, purpose
                )
            except TensorbidError as error:
                steps = next_steps(folder, None, _in_python)
                raise self._error(f"cannot be taken back. {error}\n{steps}") from None

    def _redirect(self, out: AnyPath | None) -> None:
        if place := absolute(out):
            with rewording(WORDING):
                redirect_output(self._folder, place)

    def _warnings(self, summary: Summary) -> tuple[str, ...]:
        return tuple(map(self._reworded, summary.warnings))

    def _reworded(self, message: str) -> str:
        return self._background.home.in_commands(reword(message, WORDING))

    def _summary(self) -> Summary:
        return job_summary(self._background.home, self._folder)

    def _wait_until_stopped(self, timeout: float | None) -> None:
        """With no timeout, the job's own deadline ends the wait."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        still = f"Job {self.id[:10]} is still running"
        home, folder, rpc_url = self._background.home, self._folder, self._background.rpc_url
        try:
            follow_coordinator(home, folder, lambda: None, deadline - time.monotonic(), rpc_url)
            while folder.is_running() or self._is_with_coordinator(deadline):
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"{still} after {timeout:g} s. Wait again, or cancel it.")
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt as interrupt:
            command = self._background.spell(self._folder, "cancel")
            interrupt.add_note(f"{still}. cancel() or {command} ends it.")
            raise

    def _is_with_coordinator(self, deadline: float) -> bool:
        """Whether the wait for a coordinator has ended only because its time is up."""
        state = self._folder.current_progress().state
        is_running = state in (JobState.OPEN, JobState.RUNNING)
        return self._folder.is_held and is_running and time.monotonic() >= deadline

    def _stopped_short(self, status: Status) -> JobError:
        if status.state == JobState.FAILED:
            return self._error(f"failed. {status.error}")
        if status.state == JobState.CANCELLED:
            if not status.inputs_done and not self._summary().model:
                return self._error("was cancelled before it had any result.")
            return self._error("was cancelled. result() gives what it had done.")
        stop = self._folder.stop()
        steps = next_steps(self._folder, stop, _in_python)
        return self._error(f"is paused. {self._reworded(pause_reason(self._folder))}\n{steps}")

    def _error(self, problem: str) -> JobError:
        error = JobError(f"Job {self.id[:10]} {problem}")
        error.job = self
        return error


def _in_python(verb: Verb, elsewhere: bool) -> str:
    return "wait()" if verb == "fetch" else f"{verb}({'out=FOLDER' * elsewhere})"


def in_tokens(tariff: Tariff, amount: int) -> Decimal:
    return Decimal(format_amount(amount, tariff.decimals))
