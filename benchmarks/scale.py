"""How a job grows with its miners, parameters and rounds, and what a slow miner and audits cost.

python -m benchmarks.scale [miners parameters rounds start straggler audits]
"""

import json
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.cluster import ROLES, Run, open_cluster
from benchmarks.plain import load_job
from benchmarks.quality import METHODS

DIGITS = str(Path(__file__).parent.parent / "examples/digits/job.toml")
_CYCLE_SECONDS = 0.06


def say(measure: str, run: Run, **facts: object) -> None:
    summary = run.summary
    facts |= {"state": summary["state"], "loss": round(summary["metrics"]["loss"], 4)}
    facts |= {"rounds": summary["rounds"], "seconds": round(summary["train_seconds"], 1)}
    facts |= {"seconds_to_start": round(run.seconds_to_start, 1)}
    facts |= {"cpu": {role: round(run.cpu_seconds(role), 1) for role in ROLES}}
    facts |= {"peak_mb": {role: round(run.peak_memory(role) / 1e6) for role in ROLES}}
    print(json.dumps({"measure": measure, **facts}), flush=True)


def miners() -> None:
    with open_cluster(16, None) as cluster:
        for shards in (4, 16):
            job = load_job(DIGITS, shards=shards, steps=80, round_steps=2)
            say("miners", cluster.submit(job), miners=shards)


def parameters() -> None:
    with open_cluster(2, None) as cluster, tempfile.TemporaryDirectory() as folder:
        for width in (16_000, 160_000):
            source = Path(folder, f"model_{width}.py")
            layers = f"nn.Linear(64, {width}), nn.ReLU(), nn.Linear({width}, 10)"
            source.write_text(f"from torch import nn\nbuild = lambda: nn.Sequential({layers})\n")
            job = load_job(DIGITS, shards=2, steps=40, round_steps=2, batch_size=4, lr=1e-5)
            model = type(job.model)(factory=f"{source}:build")
            run = cluster.submit(job.model_copy(update={"model": model}))
            say("parameters", run, parameters=75 * width)


def rounds() -> None:
    with open_cluster(2, None) as cluster:
        job = load_job(DIGITS, shards=2, steps=1000, round_steps=1)
        run = cluster.submit(job, weigh_disk=True)
        assert run.folder is not None
        ends = [0, *(merged.seconds for merged in run.folder.rounds())]
    marks = {}
    for wanted in (100, 500, 950):
        done, usage = min(run.samples, key=lambda sample: abs(sample[0] - wanted))
        marks[done] = {
            name: {"memory_mb": round(each.memory / 1e6), "disk_mb": round(each.disk / 1e6)}
            for name, each in usage.items()
        }
    paces = [round(10 * (ends[start + 100] - ends[start]), 1) for start in (100, 900)]
    say("rounds", run, milliseconds_a_round_early_and_late=paces, at_round=marks)


def start() -> None:
    with open_cluster(2, None) as cluster:
        for name, job in {"digits": DIGITS, "cnn": "cnn"}.items():
            runs = [cluster.submit(load_job(job, shards=2, steps=8)) for _ in range(3)]
            seconds = [round(run.seconds_to_start, 1) for run in runs]
            print(json.dumps({"measure": "start", "job": name, "seconds": seconds}), flush=True)


def straggler() -> None:
    """Four miners fit on two cores at 40% of a core each. The slow one gets a third of that."""
    job = load_job("cnn", shards=4, steps=1000)
    with open_cluster(4, None) as cluster:
        nodes = [node for name, node in cluster.nodes.items() if name.startswith("miner")]
        workers = [node.children()[0] for node in nodes]
        for shares in ([0.4] * 4, [0.4, 0.4, 0.4, 0.4 / 3]):
            with throttled(workers, shares):
                say("straggler", cluster.submit(job), shares=[round(s, 2) for s in shares])
    print(json.dumps({"measure": "straggler", "ddp_loss": round(METHODS["ddp"](job), 4)}))


def audits() -> None:
    job = load_job("cnn", steps=8000)
    with open_cluster(2, None) as cluster:
        run = cluster.submit(job)
    share = run.cpu_seconds("verifier") / run.cpu_seconds("miner")
    counts = {key: sum(m[key] for m in run.summary["miners"]) for key in ("tasks", "audited")}
    say("audits", run, verifier_share=round(share, 3), **counts)


@contextmanager
def throttled(processes: Sequence[psutil.Process], shares: Sequence[float]) -> Iterator[None]:
    """Lets each run for its share of every cycle. They take turns, so no core is contended."""
    is_over = threading.Event()

    def throttle(process: psutil.Process, share: float, delay: float) -> None:
        start = time.monotonic() + delay
        while not is_over.is_set():
            process.suspend()
            is_over.wait((start - time.monotonic()) % _CYCLE_SECONDS)
            process.resume()
            is_over.wait(share * _CYCLE_SECONDS)

    threads = [
        threading.Thread(target=throttle, args=(*pair, number * _CYCLE_SECONDS / len(shares)))
        for number, pair in enumerate(zip(processes, shares, strict=True))
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        is_over.set()
        for thread in threads:
            thread.join(10)


MEASURES = {each.__name__: each for each in (miners, parameters, rounds, start, straggler, audits)}

if __name__ == "__main__":
    for chosen in sys.argv[1:] or MEASURES:
        MEASURES[chosen]()
