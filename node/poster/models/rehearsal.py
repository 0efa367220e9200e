"""Run a little of a job as a miner would, to prove that it runs and to time it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from market.base.blobs import ReadBlob, digest_of
from market.base.errors import TaskError
from market.base.record import Digest
from market.compute.program.interpreter import torch_errors
from market.compute.training.checkpoint import Checkpoint, derive
from market.compute.training.optimizers import State
from market.compute.training.plan import PROBE_STEPS, Training, merge_step
from market.compute.training.trainer import Trainer, TrainingTask
from market.protocol.rigs import Split, task_in_parts

_TIMED_SECONDS = 0.2
_MOST_STEPS = 20
_WORTH_THREADS_SECONDS = 0.005


@dataclass(frozen=True)
class Rehearsal:
    """`Prepared` explains these fields."""

    effort: int
    split: Split | None
    update_bytes: int
    start_seconds: float
    step_seconds: float
    round_seconds: float
    local_seconds: float


def rehearse(training: Training, checkpoint: Digest, read_blob: ReadBlob) -> Rehearsal:
    """Time the job on one thread, as miners run it. Thread time ignores this machine's load."""
    trainer = Trainer(training.encode(), read_blob, "cpu")
    probe, clock = training.probe(checkpoint), time.thread_time
    with one_thread():
        start = clock()
        update, state = trainer.run(probe, None)
        task_seconds = start_seconds = clock() - start
        count = max(min(int(_TIMED_SECONDS * probe.units / start_seconds), _MOST_STEPS), 1)
        if count > 1:  # The first run of a small model is mostly warming up.
            start = clock()
            trainer.run(probe, None)
            task_seconds = clock() - start
        start = clock()
        merge = merge_step(0, [digest_of(update)] * training.shards, [1] * training.shards)
        derive(training, read_blob(checkpoint), (merge,), lambda _: update)
        merge_seconds = clock() - start
        effort, split = trainer.effort(probe), trainer.split(task_in_parts(probe))
        del trainer, state
        timer = _StepTimer(training, checkpoint, read_blob, "cpu")
        step_seconds = local = timer.time(count, clock)
    if step_seconds > _WORTH_THREADS_SECONDS and torch.get_num_threads() > 1:
        local = min(local, timer.time(count, time.perf_counter))
    if torch.cuda.is_available():
        with suppress(MemoryError, TaskError):
            timer = _StepTimer(training, checkpoint, read_blob, "cuda")
            local = min(local, *(timer.time(n, time.perf_counter) for n in (1, _MOST_STEPS)))
    return Rehearsal(
        effort=effort,
        split=split,
        update_bytes=len(update),
        start_seconds=start_seconds,
        step_seconds=step_seconds,
        round_seconds=max(task_seconds - probe.units * step_seconds, 0) + merge_seconds,
        local_seconds=training.shards * training.steps * local,
    )


class _StepTimer:
    """The timed steps barely move the weights, so their number cannot make a job diverge."""

    def __init__(self, training: Training, first: Digest, read_blob: ReadBlob, device: str) -> None:
        optimizer = training.optimizer.model_copy(update={"lr": 1e-12})
        self._training = training.model_copy(update={"optimizer": optimizer})
        self._trainer = Trainer(self._training.encode(), read_blob, device)
        self._checkpoint = Checkpoint.decode(training.layout, read_blob(first))
        self._first, self._stream = first, training.probe_stream()
        self._device = torch.device(device)

    def time(self, count: int, clock: Callable[[], float]) -> float:
        """Return the seconds of one step, without what a task spends before its first."""
        self._run(0, clock)
        return max(self._run(count, clock) - self._run(0, clock), 0) / count

    def _run(self, count: int, clock: Callable[[], float]) -> float:
        with torch_errors("training"):
            state = State.fresh(self._training, self._device)
            task = TrainingTask(self._first, self._stream, range(count), PROBE_STEPS)
            start = clock()
            self._trainer.train(self._checkpoint, state, task)
        return clock() - start


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
