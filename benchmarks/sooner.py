"""LoRA on SmolLM2 on two miners of one core each, against plain PyTorch on one such core.

    python -m benchmarks.sooner [--steps 200]

The job is timed from `job submit` to its exit, on links of 100 Mbit/s, with nodes that have yet to
fetch the model from a stand-in for the hub. The miners share each batch, half and half. PyTorch
then gets twice that time on whole batches, with its learning rate scheduled for as many steps as
fit. If it ends early, it starts again with more steps. Its start-up and scoring are free.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
import transformers

from benchmarks.cluster import open_cluster
from benchmarks.plain import Plain, load_job
from tests.hubs import NEW

RATE, LEAD, TIMED_STEPS = 100, 2, 4
DOWNLOAD = "import transformers; transformers.AutoModel.from_pretrained('acme/open')"


def on_the_market(steps: int) -> dict[str, float]:
    job = load_job("smol", shards=2, steps=steps, batch_size=load_job("smol").train.batch_size // 2)
    stored = Path(transformers.utils.hub.cached_file(job.model.huggingface, "model.safetensors"))
    transformers.AutoTokenizer.from_pretrained(job.model.huggingface)
    job = job.model_copy(
        update={"model": job.model.model_copy(update={"huggingface": "acme/open"})}
    )
    with tempfile.TemporaryDirectory() as name:
        Path(name, NEW).symlink_to(stored.parent)
        with open_cluster(2, RATE, Path(name), threads=1) as cluster:
            cluster.variables["HF_HUB_CACHE"] = str(Path(name, "cache"))
            download = cluster.hosts["poster"].command([sys.executable, "-c", DOWNLOAD])
            subprocess.run(
                download, env=os.environ | cluster.variables, check=True, capture_output=True
            )
            run = cluster.submit(job)
    return {
        "seconds": round(run.seconds),
        "train_seconds": round(run.summary["train_seconds"]),
        "loss": round(run.summary["metrics"]["loss"], 4),
        "uploaded_mb": round(run.uploaded / 1e6),
        **run.breakdown(),
    }


def train(plain: Plain, steps: int) -> list[float]:
    """Return each step's time on the processor, which other load on the machine leaves alone."""
    optimizer, seconds = plain.optimizer(), []
    for number, rows in enumerate(islice(plain.batches([0]), steps)):
        start = time.thread_time()
        plain.step(plain.objective.train(), optimizer, number, rows)
        seconds.append(time.thread_time() - start)
    return seconds


def in_plain_pytorch(seconds: float, market_steps: int) -> dict[str, float]:
    torch.set_num_threads(1)
    # A shard of this job sees as many rows as one of the market's, so both hold out the same.
    job = load_job("smol", shards=2, steps=market_steps // 2)
    pace = min(train(Plain(job), TIMED_STEPS))
    while True:
        plain = Plain(job, steps := math.ceil(seconds / pace))
        taken = sum(train(plain, steps))
        if taken >= seconds:
            return {"steps": steps, "seconds": round(taken), "loss": round(plain.loss(), 4)}
        pace = taken / steps


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    print(json.dumps(ours := on_the_market(steps)), flush=True)
    print(json.dumps(in_plain_pytorch(LEAD * ours["seconds"], steps)))


if __name__ == "__main__":
    main()
