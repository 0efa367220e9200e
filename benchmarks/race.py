"""Tensorbid beside other ways to train on slow links: the time to DDP's final loss plus 2%.

    python -m benchmarks.race [--job cnn] [--rates 100 20] [--plot docs/race.png]

Every worker and party is a real process on a host of its own. A rate of 0 is an unshaped link.
DDP's arithmetic does not depend on the link, so it trains once unshaped and its steps are timed on
the first link. The other peers fetch the same data as miners do, but get their first weights
for free. Their workers are averaged before they are scored, off the clock.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.cluster import Run, open_cluster, started
from benchmarks.links import Host, open_hosts
from benchmarks.plain import TUNED_TORCH, Plain, load_job
from market.compute.training.checkpoint import Checkpoint
from market.compute.training.plan import Training
from node.blobs.packing import compressed
from node.poster.output.verify import merge_round
from node.poster.training.run import TrainingPlan

MARGIN = 1.02
PERIODS = (100, 200, 400)
"""The peers try each of these numbers of steps between their averages."""
PEERS = ("post-local", "hivemind")
MORE_STEPS = (1.125, 1.25, 1.375, 1.5, 1.75, 2)
FEWER_STEPS = (0.875, 0.75, 0.625)
"""Peers get more steps until they reach the target, and Tensorbid fewer while it still does."""
REPEATS = 3
"""At the first rate. Tensorbid takes turns with no communication, since speeds drift."""
TIMED_STEPS = 15
PLOTTED_POINTS = 7
_RUN_SECONDS = 7200


class BaselineError(Exception):
    """A worker of another method failed. The message is its log."""


@dataclass(frozen=True)
class Point:
    step: int
    seconds: float
    loss: Callable[[], float]


@dataclass(frozen=True)
class Result:
    method: str
    points: list[Point]
    sent: int
    peak_memory: int
    """Of one worker, or one miner with its worker."""
    more: dict[str, object] = field(default_factory=dict)

    def seconds_to(self, target: float) -> float | None:
        """From when on its loss stays at or below `target`."""
        reached = None
        for point in reversed(self.points):
            if point.loss() > target:
                break
            reached = point.seconds
        return reached


class Race:
    def __init__(self, name: str) -> None:
        self.name, self.job = name, load_job(name)
        self.plain = Plain(self.job)
        self._enough: dict[tuple[str, int], int] = {}
        """A peer needed so many steps on a faster link."""
        self._too_few: list[float] = []

    @property
    def ddp_bytes(self) -> int:
        """A ring sends each float32 gradient around twice. Headers would add to that."""
        return 2 * (self.job.train.shards - 1) * self.plain.vector().nbytes * self.plain.steps

    def baseline(self, method: str, rate: float | None, *options: object) -> Result:
        count = self.job.train.shards
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (*hosts, owner), workers = stack.enter_context(open_hosts(count + 1, rate, rate)), []
            if method in PEERS:
                options += ("--data", stack.enter_context(self._serving_data(owner, folder)))
            for rank, host in enumerate(hosts):
                command = [sys.executable, "-m", "benchmarks.baselines", self.name, method]
                command += [folder / f"{rank}.pt", "--address", host.address, *options]
                variables = TUNED_TORCH | {"GLOO_SOCKET_IFNAME": host.interface}
                variables |= {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500"}
                variables |= {"RANK": str(rank), "WORLD_SIZE": str(count)}
                worker = started(host.command(command), folder / f"{rank}.log", **variables)
                workers.append(stack.enter_context(worker))
            for rank, process in enumerate(workers):
                if process.wait(_RUN_SECONDS):
                    raise BaselineError((folder / f"{rank}.log").read_text())
            saved = [torch.load(folder / f"{rank}.pt") for rank in range(count)]
            sent = sum(host.sent() for host in (*hosts, owner))
        points = []
        for together in zip(*(each["snapshots"] for each in saved), strict=True):
            steps, seconds, vectors = zip(*together, strict=True)
            points.append(Point(steps[0], max(seconds), self._scorer(sum(vectors) / count)))
        return Result(method, points, sent, max(each["peak"] for each in saved))

    @contextmanager
    def _serving_data(self, owner: Host, folder: Path) -> Iterator[str]:
        """The data's owner has a link like a poster's, and sends the chunks as small as it does."""
        for shard in range(self.job.train.shards):
            for digest, chunk in self.plain.chunks(shard).items():
                (folder / digest).write_bytes(compressed(chunk))
        command = [sys.executable, "-m", "http.server", "-b", owner.address, "-d", folder, 8000]
        with started(owner.command(command), folder / "data.log"):
            yield f"http://{owner.address}:8000"

    def ddp_on(self, method: str, rate: float | None, whole: Result) -> Result:
        """`whole` at the pace of a short run, less a shorter one for what is done only once."""
        short, long = (self.baseline(method, rate, "--steps", n) for n in (2, 2 + TIMED_STEPS))
        pace = (long.points[-1].seconds - short.points[-1].seconds) / TIMED_STEPS
        points = [replace(point, seconds=point.step * pace) for point in whole.points]
        sent = (long.sent - short.sent) * self.plain.steps // TIMED_STEPS
        return Result(method, points, sent, long.peak_memory)

    def tuned(
        self, method: str, rate: float | None, periods: Sequence[int], target: float
    ) -> Iterator[Result]:
        """Yield runs of ever more steps for each period, until one reaches the target."""
        for period in periods:
            counts = (round(more * self.plain.steps) for more in (1, *MORE_STEPS))
            for steps in (n for n in counts if n >= self._enough.get((method, period), 0)):
                result = self._peer(method, rate, "--period", period, "--longer", steps)
                yield replace(result, method=f"{method}, every {period}, {steps} steps")
                if result.seconds_to(target):
                    self._enough[method, period] = steps
                    break

    def _peer(self, method: str, rate: float | None, *options: object) -> Result:
        """Give a peer a second try, since hivemind's workers sometimes fail to find each other."""
        try:
            return self.baseline(method, rate, *options)
        except BaselineError as error:
            print(f"{method} failed, and runs once more:\n{error}", file=sys.stderr)
            return self.baseline(method, rate, *options)

    def shortened(self, rate: float | None, target: float) -> Iterator[Result]:
        """Yield Tensorbid's runs of ever fewer steps, until one misses the target."""
        for share in [share for share in FEWER_STEPS if share not in self._too_few]:
            result = self.tensorbid(rate, steps := round(share * self.plain.steps))
            yield replace(result, method=f"tensorbid, {steps} steps", more={})
            if not result.seconds_to(target):
                self._too_few = [each for each in FEWER_STEPS if each <= share]
                break

    def tensorbid(self, rate: float | None, steps: int | None = None) -> Result:
        with open_cluster(self.job.train.shards, rate) as cluster:
            run = cluster.submit(load_job(self.name, steps=steps) if steps else self.job)
            more = {
                "rounds": run.summary["rounds"],
                "replays": sum(miner["audited"] for miner in run.summary["miners"]),
                "blobs": (blobs := run.summary["bytes"]),
                "fewer_than_ddp": round(self.ddp_bytes / (blobs["updates"] + blobs["audits"])),
                "seconds_to_start": round(run.seconds_to_start, 1),
                "core_seconds": run.breakdown(),
            }
            return Result("tensorbid", self._replay(run), run.sent, run.peak_memory("miner"), more)

    def _replay(self, run: Run) -> list[Point]:
        """Every round's weights, from the output folder's record."""
        assert run.folder is not None
        record = run.folder.record()

        def read(blob: str) -> bytes:
            return Path(record.out, "record", "blobs", blob).read_bytes()

        training, checkpoint = (
            Training.decode(read(record.spec.work)),
            read(run.folder.plan(TrainingPlan).prepared.checkpoint),
        )
        names = [n for n, weight in self.plain.objective.named_parameters() if weight.requires_grad]
        points = []
        for index, merged in enumerate(run.folder.rounds()):
            checkpoint = merge_round(training, index, checkpoint, merged, read)
            tensors = Checkpoint.decode(training.layout, checkpoint).tensors(training.layout)
            vector = torch.cat([torch.tensor(tensors[name]).flatten() for name in names])
            points.append(Point(training.rounds[index].stop, merged.seconds, self._scorer(vector)))
        return points

    def _scorer(self, vector: torch.Tensor) -> Callable[[], float]:
        return cache(partial(self.plain.loss, vector))


def report(result: Result, rate: float | None, target: float) -> None:
    reached, last = result.seconds_to(target), result.points[-1]
    facts = {"method": result.method, "mbit": rate, "seconds": round(last.seconds, 1)}
    facts |= {"seconds_to_target": reached and round(reached, 1), "loss": round(last.loss(), 4)}
    facts |= {"sent_mb": round(result.sent / 1e6), "peak_mb": round(result.peak_memory / 1e6)}
    print(json.dumps(facts | result.more), flush=True)


def plot(results: list[Result], target: float, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for result in results:
        marks = [result.points[-1].step * (n + 1) / PLOTTED_POINTS for n in range(PLOTTED_POINTS)]
        shown = [min(result.points, key=lambda point: abs(point.step - mark)) for mark in marks]
        style = {"linewidth": 2.5, "color": "black"} if result.method == "tensorbid" else {}
        curve = [point.seconds for point in shown], [point.loss() for point in shown]
        axes.plot(*curve, marker=".", label=result.method, **style)
    axes.axhline(target, color="grey", linestyle=":", label="DDP's final loss + 2%")
    axes.set(xscale="log", xlabel="seconds of training", ylabel="held-out loss", title=title)
    figure.legend(fontsize=8, frameon=False, loc="outside right center")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--job", default="cnn")
    parser.add_argument("--rates", type=float, nargs="+", default=[100, 20], help="in Mbit/s")
    parser.add_argument("--periods", type=int, nargs="*", default=PERIODS, help="for the peers")
    parser.add_argument("--plot", type=Path, help="a picture of the first rate's curves")
    parser.add_argument("--repeats", type=int, default=REPEATS)
    parser.add_argument("--alone", action="store_true", help="only Tensorbid, for its bytes")
    arguments = parser.parse_args()
    race = Race(arguments.job)
    if arguments.alone:
        for rate in arguments.rates:
            report(race.tensorbid(rate or None), rate, 0)
        return
    whole = race.baseline("ddp", None)
    target = MARGIN * whole.points[-1].loss()
    for number, rate in enumerate(rate or None for rate in arguments.rates):
        pairs = []
        for _ in range(1 if number else arguments.repeats):
            silent = replace(race.baseline("silent", None), method="no communication")
            report(silent, None, target)
            report(ours := race.tensorbid(rate), rate, target)
            pairs.append((silent, ours))
        results = list(sorted(pairs, key=lambda pair: pair[1].points[-1].seconds)[len(pairs) // 2])
        for result in race.shortened(rate, target):
            report(result, rate, target)
        for method in () if number else ("ddp", "ddp-fp16"):
            report(result := race.ddp_on(method, rate, whole), rate, target)
            results.append(result)
        for method in PEERS:
            for result in race.tuned(method, rate, arguments.periods, target):
                report(result, rate, target)
                results += [result] * bool(result.seconds_to(target))
        if arguments.plot and number == 0:
            title = f"{arguments.job} at {rate:g} Mbit/s" if rate else arguments.job
            plot(results, target, title, arguments.plot)


if __name__ == "__main__":
    main()
