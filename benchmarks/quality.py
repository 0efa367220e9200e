"""Held-out loss on the market, beside DDP on the same samples and one shard alone.

    python -m benchmarks.quality cnn lm lora --seeds 0 1 2
    python -m benchmarks.quality examples/digits/job.toml --set lr=0.01

The market's shards run one after another in this process, through the runner that miners use. DDP
averages its shards' gradients, so one process on their joined batches stands for it.
"""

import argparse
import json
import statistics
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.plain import Blobs, Plain, load_job
from market.compute.training.checkpoint import merge
from market.compute.training.plan import merge_step
from market.compute.training.trainer import Trainer
from market.protocol.task import Recipe
from market.settings.jobfile import JobFile
from node.poster.models import prepare


def on_the_market(job: JobFile) -> float:
    blobs = Blobs()
    with tempfile.TemporaryDirectory() as scratch:
        prepared = prepare(job, blobs.write, Path(scratch))
    trainer = Trainer(blobs[prepared.work], blobs.__getitem__, "cpu")
    training, checkpoint = trainer.training, prepared.checkpoint
    states: list[bytes | None] = [None] * training.shards
    recipe = None
    for index in range(len(training.rounds)):
        updates = []
        for shard, state in enumerate(states):
            task = training.task(index, shard, checkpoint, recipe)
            update, states[shard], _ = trainer.run(task, state)
            updates.append(blobs.write(update))
        step = merge_step(index, updates, [1] * len(updates))
        step, merged = merge(training, blobs[checkpoint], step, blobs.__getitem__)
        for digest in (*updates, *([recipe.base] if recipe else [])):
            del blobs[digest]
        recipe = Recipe(target=blobs.write(merged), base=checkpoint, step=step)
        checkpoint = recipe.target
    return trainer.score(blobs[checkpoint], blobs[prepared.holdout])["loss"]


def in_one_process(job: JobFile, shards: Sequence[int]) -> float:
    plain = Plain(job)
    optimizer = plain.optimizer()
    torch.manual_seed(job.train.seed)
    plain.objective.train()
    for number, rows in enumerate(plain.batches(shards)):
        plain.step(plain.objective, optimizer, number, rows)
    return plain.loss()


METHODS = {
    "market": on_the_market,
    "ddp": lambda job: in_one_process(job, range(job.train.shards)),
    "alone": lambda job: in_one_process(
        job.model_copy(update={"train": job.train.model_copy(update={"shards": 1})}), [0]
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="under [train]")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    settings = tomllib.loads("\n".join(arguments.set))
    for name in arguments.jobs:
        for method in arguments.methods:
            jobs = [load_job(name, **settings, seed=seed) for seed in arguments.seeds]
            losses = [round(METHODS[method](job), 4) for job in jobs]
            mean = round(statistics.mean(losses), 4)
            facts = {"job": name, **settings, "method": method, "seeds": arguments.seeds}
            print(json.dumps(facts | {"losses": losses, "mean": mean}), flush=True)


if __name__ == "__main__":
    main()
