"""Honest tasks, each run in one sandboxed worker and replayed in another.

    python -m benchmarks.replays

Every task is a different one: jobs really train, with carried states and merges. There is a
worker for each build of the kernels, each with another count of threads, and the pairs take turns.
"""

import argparse
import resource
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import cycle, permutations
from pathlib import Path

import torch
import trio

from benchmarks.plain import load_job
from market.base.record import Digest
from market.compute.program.machines.cpu.kernels import runnable_builds
from market.compute.training.plan import Training, merge_step
from node.blobs.store import BlobStore
from node.poster.models import prepare
from node.poster.records.prepared import Prepared
from node.worker.calls import Action, Derive, Run, WorkerCall
from node.worker.client import Worker, open_worker
from node.worker.process import Product
from tests.worker.jobs import MODELS, architecture_job

EXAMPLES = Path(__file__).parents[1] / "examples"
THREADS = (2, 3, 1)
SHARDS = 4
STEPS = 2
ROUNDS = {
    "digits": 200,
    "fashion-mnist": 25,
    "mlp": 350,
    "cnn": 200,
    "resnet": 200,
    "lstm": 75,
    "hand-written attention": 175,
    "transformer": 25,
}


@dataclass(frozen=True)
class Job:
    store: BlobStore
    prepared: Prepared
    training: Training

    async def call(self, worker: Worker, action: Action, *inputs: Digest) -> Product:
        call = WorkerCall(kind="training", work=self.prepared.work, action=action)
        blobs = (call.work, *self.training.inputs, *inputs)
        return await worker.call(call, self.store, blobs, 60)


def make_job(name: str, store: BlobStore) -> Job:
    settings = {"shards": SHARDS, "steps": STEPS * ROUNDS[name], "round_steps": STEPS}
    if name not in MODELS:
        job = load_job(str(EXAMPLES / name / "job.toml"), **settings, batch_size=8)
        prepared = prepare(job, store.write, store.folder.parent)
    else:
        local = architecture_job(name, **settings)
        prepared = local.prepared
        for blob in local.blobs.values():
            store.write(blob)
    return Job(store, prepared, Training.decode(store.read(prepared.work)))


async def replay_job(job: Job, pairs: Iterator[tuple[Worker, ...]], rounds: int) -> tuple[int, int]:
    """Returns how many different outputs there were, and how many replays disagreed."""
    checkpoint, outputs, mismatches = job.prepared.checkpoint, set(), 0
    states: list[Digest | None] = [None] * SHARDS
    for index in range(rounds):
        updates, spent = [], {checkpoint, *filter(None, states)} - {job.prepared.checkpoint}
        for shard, state in enumerate(states):
            task = job.training.task(index, shard, checkpoint, None)
            action, inputs = Run(task=task, state=state), (*task.inputs, *filter(None, [state]))
            miner, verifier = next(pairs)
            result = (await job.call(miner, action, *inputs)).computed
            mismatches += result != (await job.call(verifier, action, *inputs)).computed
            updates.append(result.output)
            states[shard] = result.state
        merge = Derive(base=checkpoint, steps=(merge_step(index, updates, [STEPS] * SHARDS),))
        checkpoint = (await job.call(miner, merge, checkpoint, *updates)).blobs["target"]
        outputs.update(updates)
        for blob in {*spent, *updates} - {checkpoint, *states}:
            job.store.discard(blob)
    return len(outputs), mismatches


async def run(folder: Path, names: list[str], share: float) -> int:
    replays = mismatches = 0
    async with AsyncExitStack() as stack:
        workers: list[Worker] = []
        for threads, build in zip(THREADS, cycle(runnable_builds())):
            opening = open_worker(folder / f"worker-{threads}", f"cpu:{build}", threads=threads)
            workers.append(await stack.enter_async_context(opening))
        pairs = cycle(permutations(workers, 2))
        for name in names:
            job, rounds = make_job(name, BlobStore(folder / name)), ROUNDS[name]
            count, wrong = await replay_job(job, pairs, max(1, round(rounds * share)))
            print(f"{name:>24} {count:6} replays {wrong} mismatches", flush=True)
            replays, mismatches = replays + count, mismatches + wrong
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    print(f"{replays:,} replays, {mismatches} mismatches, {seconds:.0f} CPU s")
    return mismatches


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--share", type=float, default=1, help="of the rounds to run, up to 1")
    parser.add_argument("--models", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(trio.run(run, Path(folder), arguments.models, min(arguments.share, 1)) > 0)


if __name__ == "__main__":
    main()
