"""A miner's tasks on a rig, against one single-threaded worker.

    python -m benchmarks.mining_rig

Both are sandboxed, and take turns. A task's time runs from the node's call until its results are
stored. The worker computes as an ordinary miner, and also replays each of the rig's tasks.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import trio

from benchmarks.replays import Job
from market.compute.training.plan import Training
from market.protocol.arithmetic import class_digest
from market.protocol.task import Computed
from market.settings.jobfile import JobFile
from market.settings.reading import validate_settings
from node.blobs.store import BlobStore
from node.poster.models import prepare
from node.worker.calls import Run
from node.worker.client import Worker
from node.worker.pool import Workers, open_workers
from node.worker.rig.settings import RigSettings
from tests.parties import make_spec

ROOT = Path(__file__).parents[1]
IMAGES = {"path": "/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz"}
JOBS = {
    "gpt": {"model": {"name": "gpt"}, "data": {"path": "examples/data/bible-train.txt"}},
    "resnet20": {
        "model": {"name": "resnet20"},
        "data": IMAGES,
        "train": {"accumulate": 2},
    },
    "cnn": {"model": {"factory": "benchmarks/workloads/cnn/model.py:build"}, "data": IMAGES},
}
"""All else has its default."""


def make_job(name: str, folder: Path) -> Job:
    values = JOBS[name] | {"pay": {"budget": "1"}}
    store = BlobStore(folder / name)
    settings = validate_settings(values, JobFile, source=name, folder=ROOT)
    prepared = prepare(settings, store.write, folder)
    return Job(store, prepared, Training.decode(store.read(prepared.work)))


async def timed(job: Job, worker: Worker, run: Run) -> tuple[float, Computed]:
    start = time.perf_counter()
    product = await job.call(worker, run, *run.task.inputs, *filter(None, [run.state]))
    return time.perf_counter() - start, product.computed


async def compare(name: str, job: Job, rig: Workers, single: Workers, tasks: int) -> bool:
    """Returns whether every replay agreed."""
    slot, spec, ready = rig.slots[0], make_spec(split=job.prepared.split), await rig.first.ready()
    usual = class_digest(ready.arithmetic)
    arithmetic = await slot.class_in_parts(spec, usual) or usual
    claimed = await slot.speed_on(spec, arithmetic) / ready.speed
    miner, verifier = slot.of_class(arithmetic), single.first.of_class(arithmetic)
    times, state, agreed = [], None, True
    for index in range(tasks + 1):
        run = Run(task=job.training.task(index, 0, job.prepared.checkpoint), state=state)
        alone, replayed = await timed(job, single.first.worker, run)
        together, result = await timed(job, miner, run)
        if arithmetic != usual:
            _, replayed = await timed(job, verifier, run)
        agreed &= result == replayed
        state = result.state
        times.append((alone / run.task.units, together / run.task.units))
    # The first task loads the program.
    alone, together = (statistics.median(each) for each in zip(*times[1:], strict=True))
    parts = job.prepared.split.parts if job.prepared.split else 1
    print(
        f"{name:>9} {parts} parts, {run.task.units:2} steps a task: {alone * 1e3:5.0f} ms a step "
        f"alone, {together * 1e3:5.0f} on the rig, {alone / together:.2f}x; "
        f"it bids {claimed:.2f}x; replays {'agree' if agreed else 'DIFFER'}",
        flush=True,
    )
    return agreed


async def run(folder: Path, names: list[str], ranks: int, tasks: int) -> bool:
    jobs = {name: make_job(name, folder) for name in names}
    async with (
        open_workers(folder / "single", sandbox=True, threads=1) as single,
        open_workers(folder / "rig", sandbox=True, rig=RigSettings(ranks=ranks)) as rig,
    ):
        await single.first.ready()
        print(await rig.pace())
        return all([await compare(name, job, rig, single, tasks) for name, job in jobs.items()])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tasks", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not trio.run(run, Path(folder), options.jobs, options.ranks, options.tasks))


if __name__ == "__main__":
    main()
