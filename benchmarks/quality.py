"""Held-out quality of a job, beside one shard that trains alone for the same steps.

    python benchmarks/quality.py examples/digits/job.toml --seeds 0 1 2 --set lr=0.01

The shards run one after another in this process, through the runner that miners use.
"""

import argparse
import statistics
import tempfile
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path

import torch

from market.blobs import digest_of
from market.jobfile import JobFile, TrainSection
from market.record import Digest
from market.settings import load_settings
from market.work.plan import merge_step
from market.work.prepare import prepare
from market.work.trainer import Trainer


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float]
    rounds: int
    shard_seconds: float
    update_bytes: int
    files: dict[str, bytes]


def simulate(job: JobFile, *, alone: bool = False) -> Outcome:
    """`alone` is plain training: one shard with all the rows, and nothing compressed."""
    if alone:
        job = with_settings(job, {"shards": 1, "density": 1})
    blobs: dict[Digest, bytes] = {}

    def write(blob: bytes) -> Digest:
        blobs[digest := digest_of(blob)] = blob
        return digest

    with tempfile.TemporaryDirectory() as scratch:
        prepared = prepare(job, write, Path(scratch))
    trainer = Trainer(blobs[prepared.work], blobs.__getitem__, "cpu")
    training, checkpoint = trainer.training, prepared.checkpoint
    states: list[bytes | None] = [None] * training.shards
    start = time.process_time()
    for index in range(len(training.rounds)):
        updates = []
        for shard, state in enumerate(states):
            update, states[shard] = trainer.run(training.task(index, shard, checkpoint), state)
            updates.append(write(update))
        merged = trainer.derive(blobs.pop(checkpoint), (merge_step(updates, [1] * len(updates)),))
        checkpoint = write(merged)
        for digest in updates:
            del blobs[digest]
    seconds = (time.process_time() - start) / training.shards
    final = (blobs[checkpoint], blobs[prepared.holdout])
    metrics, files = trainer.score(*final), trainer.export(*final)
    return Outcome(metrics, len(training.rounds), seconds, prepared.update_bytes, files)


def with_settings(job: JobFile, settings: dict[str, object]) -> JobFile:
    train = TrainSection.model_validate(job.train.model_dump(exclude_unset=True) | settings)
    return job.model_copy(update={"train": train})


def report(name: str, job: JobFile, seeds: list[int], *, alone: bool) -> Outcome:
    outcomes = []
    for seed in seeds:
        outcomes.append(outcome := simulate(with_settings(job, {"seed": seed}), alone=alone))
        scores = "  ".join(f"{key} {value:.4f}" for key, value in outcome.metrics.items())
        print(
            f"{name:>9}  seed {seed:<3} {scores}  {outcome.rounds} rounds  "
            f"{outcome.shard_seconds:.1f} CPU s a shard  {outcome.update_bytes:,} B an update",
            flush=True,
        )
    for key in outcomes[0].metrics:
        values = [outcome.metrics[key] for outcome in outcomes]
        mean = statistics.mean(values)
        print(f"{name:>9}  {key}: mean {mean:.4f}, from {min(values):.4f} to {max(values):.4f}")
    return outcomes[-1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="under [train]")
    parser.add_argument("--no-alone", action="store_true", help="skip the run of one shard alone")
    parser.add_argument("--out", type=Path, help="a folder for the last seed's model")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    job = load_settings(arguments.job, JobFile)
    job = with_settings(job, tomllib.loads("\n".join(arguments.set)))
    outcome = report(f"{job.train.shards} shards", job, arguments.seeds, alone=False)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
        for name, content in outcome.files.items():
            (arguments.out / name).write_bytes(content)
    if not arguments.no_alone:
        report("alone", job, arguments.seeds, alone=True)


if __name__ == "__main__":
    main()
