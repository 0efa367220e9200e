"""Run a little of a job as a miner would, to prove that it runs and to time it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import mean

import torch

from market.base.blobs import ReadBlob, digest_of
from market.base.errors import InputError
from market.base.record import Digest
from market.compute.program.devices import machine_threads
from market.compute.program.tensors import Arrays
from market.compute.training.checkpoint import derive
from market.compute.training.descent import PARAMETER
from market.compute.training.plan import Training, merge_step
from market.compute.training.trainer import Trainer, TrainingTask
from market.protocol.rigs import Split, task_in_parts
from node.poster.models.dataset import Dataset
from node.poster.models.objective import Objective
from node.poster.usercode import user_errors

_TIMED_SECONDS = 0.2
_MOST_STEPS = 20
_TINY_RATE = 1e-12


@dataclass(frozen=True)
class Rehearsal:
    """`Prepared` explains these fields."""

    effort: int
    split: Split | None
    update_bytes: int
    start_seconds: float
    step_seconds: float
    round_seconds: float
    merge_seconds: float
    local_seconds: float


def rehearse(
    training: Training,
    checkpoint: Digest,
    read_blob: ReadBlob,
    plain_seconds: float,
    frozen: Arrays,
) -> Rehearsal:
    """Time the job on one thread. Thread time ignores this machine's load.

    The module's own passes over a batch took `plain_seconds`, with as many threads as help.
    The `frozen` tensors are not read from their blobs, since there may be no room for a copy.
    """
    trainer = _TimedTrainer(training.encode(), read_blob, "cpu")
    trainer.hold(frozen)
    probe, clock = training.probe(checkpoint), time.thread_time
    with machine_threads(1):
        start = clock()
        effort, checked = trainer.effort(probe), clock()
        update = trainer.run(probe, None).output
        task_seconds, start_seconds = clock() - checked, clock() - start
        count = min(int(_TIMED_SECONDS / max(trainer.step_seconds, 1e-6)), _MOST_STEPS)
        if count > probe.units:  # The first run of a small model is mostly warming up.
            trainer.count, start = count, clock()
            trainer.run(probe, None)
            task_seconds = clock() - start
        step_seconds, beside_steps = trainer.step_seconds, task_seconds - sum(trainer.seconds)
        start = clock()
        updates, middle = [digest_of(update)] * training.shards, len(training.rounds) // 2
        merge = merge_step(middle, updates, [1] * training.shards)
        derive(training, read_blob(checkpoint), (merge,), lambda _: update)
        merge_seconds = clock() - start
    # The optimiser is taken to cost PyTorch what it costs the program.
    descent = step_seconds * min(PARAMETER * training.layout.parameters / effort, 1)
    local = training.accumulate * plain_seconds + descent
    return Rehearsal(
        effort=effort,
        split=trainer.split(task_in_parts(probe)),
        update_bytes=len(update),
        start_seconds=start_seconds,
        step_seconds=step_seconds,
        round_seconds=beside_steps + merge_seconds,
        merge_seconds=merge_seconds,
        local_seconds=training.shards * training.steps * local,
    )


def with_gpu(
    rehearsal: Rehearsal, training: Training, objective: Objective, dataset: Dataset
) -> Rehearsal:
    """Lower the local time to that of plain PyTorch on this machine's GPU, if it runs the model."""
    if torch.cuda.is_available():
        with suppress(InputError):
            seconds = time_plain_step(objective, dataset.batch(training.batch_size), "cuda")
            local = training.shards * training.steps * training.accumulate * seconds
            return replace(rehearsal, local_seconds=min(rehearsal.local_seconds, local))
    return rehearsal


def time_plain_step(objective: Objective, batch: Arrays, device: str) -> float:
    """Return the seconds of a forward and a backward pass through a copy of the module."""
    seconds = [0.0]
    with user_errors("Timing the model", ""), torch.enable_grad(), torch.random.fork_rng():
        copied = objective.copied_to(device).train()
        while len(seconds) < _MOST_STEPS and sum(seconds[2:]) < _TIMED_SECONDS:
            start = time.perf_counter()
            loss = copied(*(torch.tensor(array, device=device) for array in batch.values()))[0]
            loss.backward()
            loss.item()  # This waits for the device.
            seconds.append(time.perf_counter() - start)
    return min(seconds[1:])


class _TimedTrainer(Trainer):
    count: int | None = None
    """If set, a task takes this many steps, which barely move the weights and so cannot diverge."""
    seconds: list[float]
    """Each step of the last task took this long."""

    @property
    def step_seconds(self) -> float:
        """The first step does not count, since it also loads the programs."""
        return mean(self.seconds[1:])

    def hold(self, frozen: Arrays) -> None:
        for each in self.training.frozen:
            self._whole.held.update({place: frozen[name] for name, place in each.places.items()})

    def steps(self, asked: TrainingTask) -> Iterator[tuple[Arrays, int, float]]:
        times = [time.thread_time()]
        asked = replace(asked, steps=range(self.count)) if self.count else asked
        for rows, seed, lr in super().steps(asked):
            yield rows, seed, _TINY_RATE if self.count else lr
            times.append(time.thread_time())
        self.seconds = [stop - start for start, stop in pairwise(times)]


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
