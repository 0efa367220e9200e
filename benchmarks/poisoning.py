"""What one false update does to the final held-out loss, if it is never replayed.

    python -m benchmarks.poisoning cnn lm
    python -m benchmarks.poisoning lm --shards 2 --at 0.5 last --attacks flipped

The real trainer, review and merge run in this process. No replay is ever granted, so whatever
stands out is clipped or left out, be it false or honest. On a network it would be replayed, and a
false one would be taken back whole. Each attack branches from the honest run's stored round.
"""

import argparse
import json
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.plain import Blobs, load_job
from market.base.record import Digest
from market.compute.program.tensors import Array
from market.compute.training.checkpoint import merge
from market.compute.training.compression import codec_of
from market.compute.training.plan import merge_step
from market.compute.training.trainer import Trainer
from market.compute.training.updates import STAMP_BYTES
from market.protocol.bound import UNBOUNDED, Bound, Findings, Sizes
from market.protocol.training_rounds import is_review_strict
from market.settings.jobfile import JobFile
from node.poster.models import prepare

ATTACKS = ("scaled", "just_under", "flipped", "noise")
PLACES = ("first", "0.5", "0.75", "before_last", "last")
LARGE_SCALE = 100
SMALL_SCALES = (8, 6, 5, 4, 3.5, 3, 2.5, 2.25, 2, 1.9, 1.8, 1.7, 1.6, 1.5, 1.25, 1)


@dataclass(frozen=True)
class Round:
    """This is a job once a round's updates are in, and before they are merged."""

    number: int
    checkpoint: bytes
    updates: tuple[bytes, ...] = ()
    states: tuple[bytes | None, ...] = ()
    usual: Sizes | None = None
    alarms: int = 0


class Job:
    def __init__(self, job: JobFile) -> None:
        self._blobs = Blobs()
        with tempfile.TemporaryDirectory() as scratch:
            self._prepared = prepare(job, self._blobs.write, Path(scratch))
        self._passing = Blobs()
        self.trainer = Trainer(self._blobs[self._prepared.work], self._read, "cpu")
        self.training = self.trainer.training
        self.review_seconds = 0.0
        self._losses: dict[tuple[int, Digest], float] = {}

    def run(self, *, is_bounded: bool = True) -> tuple[list[Round], Round]:
        """Train honestly. Return every round, and the end."""
        first = self._blobs[self._prepared.checkpoint]
        now, rounds = Round(0, first, states=(None,) * self.training.shards), []
        while now.number < len(self.training.rounds):
            rounds.append(self._compute(now))
            now = self.merge(rounds[-1], is_bounded=is_bounded)[0]
        return rounds, now

    def final_loss(self, now: Round) -> float:
        """Train on to the end. Attacks that are all left out share one run."""
        key = now.number, self._passing.write(now.checkpoint)
        if key not in self._losses:
            while now.number < len(self.training.rounds):
                now = self.merge(self._compute(now))[0]
            holdout = self._blobs[self._prepared.holdout]
            self._losses[key] = self.trainer.score(now.checkpoint, holdout)["loss"]
        return self._losses[key]

    def review(self, now: Round) -> Findings:
        checkpoint, start = self._passing.write(now.checkpoint), time.process_time()
        tasks = [self.training.task(now.number, s, checkpoint) for s in range(len(now.updates))]
        updates = list(map(self._passing.write, now.updates))
        is_strict = is_review_strict(now.alarms, now.number)
        findings = self.trainer.review(tasks, updates, now.usual, is_strict=is_strict)
        self.review_seconds += time.process_time() - start
        return findings

    def merge(self, now: Round, *, is_bounded: bool = True) -> tuple[Round, Bound]:
        findings = self.review(now)
        bound = findings.bound if is_bounded else UNBOUNDED
        updates = list(map(self._passing.write, now.updates))
        step = merge_step(now.number, updates, [1] * len(updates), bound)
        checkpoint = merge(self.training, now.checkpoint, step, self._read)[1]
        self._passing.clear()
        alarms = now.alarms + bool(bound.shards)
        return Round(now.number + 1, checkpoint, (), now.states, findings.usual, alarms), bound

    def forged(self, now: Round, change: Callable[[Array], Array]) -> Round:
        """Return the round with each tensor of the first shard's update changed."""
        layout = self.training.layout
        codec = codec_of(self.training)
        update = codec.decode(now.updates[0])
        dense = update.dense(layout.parameters)
        false = np.concatenate([change(dense[place]) for _, place in layout.places()])
        blob = codec.encode(false.astype(np.float32), update.buffers, bytes(STAMP_BYTES))
        return replace(now, updates=(blob, *now.updates[1:]))

    def _compute(self, now: Round) -> Round:
        checkpoint = self._passing.write(now.checkpoint)
        tasks = (self.training.task(now.number, s, checkpoint) for s in range(len(now.states)))
        updates, states, _ = zip(*map(self.trainer.run, tasks, now.states), strict=True)
        return replace(now, updates=updates, states=states)

    def _read(self, blob: Digest) -> bytes:
        return self._passing.get(blob) or self._blobs[blob]


def attacked(job: Job, now: Round, attack: str) -> tuple[Round, float]:
    """Return the round with one false update, and that one's size against the true one's."""

    def scaled(scale: float) -> tuple[Round, float]:
        return job.forged(now, lambda tensor: tensor * scale), scale

    if attack == "noise":
        draw = np.random.default_rng(now.number)
        return job.forged(now, lambda t: draw.permutation(t) * draw.choice((-1, 1), len(t))), 1
    if attack == "just_under":
        # This cheat knows its peers' updates and the review, and takes the most that goes unseen.
        unseen = (
            each for each in map(scaled, SMALL_SCALES) if not job.review(each[0]).bound.shards
        )
        return next(unseen, (now, 1))
    return scaled(LARGE_SCALE if attack == "scaled" else -1)


def round_at(job: Job, place: str) -> int:
    named = {"first": 0, "before_last": -2, "last": -1}
    rounds = job.training.rounds
    if place in named:
        return named[place] % len(rounds)
    return next(
        n for n, steps in enumerate(rounds) if steps.stop > float(place) * job.training.steps
    )


def measure(job: Job, places: Sequence[str], attacks: Sequence[str]) -> Iterator[dict[str, object]]:
    start = time.process_time()
    rounds, end = job.run()
    reviewing = job.review_seconds / (time.process_time() - start)
    bounded = job.final_loss(end)
    # With no alarm the bound has changed no bit, so the plain run need not be made.
    plain = job.final_loss(job.run(is_bounded=False)[1]) if end.alarms else bounded
    yield {
        "loss": round(plain, 4),
        "rounds": len(rounds),
        "false_alarms": end.alarms,
        "honest_cost": f"{bounded / plain - 1:+.2%}",
        "review_time": f"{reviewing:.1%}",
    }
    for place in places:
        now = rounds[round_at(job, place)]
        for attack in attacks:
            false, scale = attacked(job, now, attack)
            after, bound = job.merge(false)
            fate = "dropped" if 0 in bound.dropped else "clipped" if 0 in bound.clipped else "no"
            yield {
                "at": place,
                "round": now.number + 1,
                "attack": attack,
                "scale": scale,
                "stood_out": fate,
                "honest_stood_out": len({*bound.shards} - {0}),
                "moved": f"{job.final_loss(after) / plain - 1:+.2%}",
            }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="+")
    parser.add_argument("--shards", type=int, nargs="+", help="1, 2 and the job's own by default")
    parser.add_argument("--at", nargs="*", default=PLACES, help="these, or a share of the steps")
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=ATTACKS)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="under [train]")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    settings = tomllib.loads("\n".join(arguments.set))
    for name in arguments.jobs:
        for shards in arguments.shards or sorted({1, 2, load_job(name).train.shards}):
            job = Job(load_job(name, **settings, shards=shards))
            for facts in measure(job, arguments.at, arguments.attacks):
                print(json.dumps({"job": name, **settings, "shards": shards} | facts), flush=True)


if __name__ == "__main__":
    main()
