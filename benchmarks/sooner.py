"""LoRA on SmolLM2 on two miners of one core each, against plain PyTorch on one such core.

    python -m benchmarks.sooner [--steps 200]

The job is timed from `job submit` to its exit, on links of 100 Mbit/s, with nodes that have yet to
fetch the model from a stand-in for the hub. The miners share each batch, half and half. PyTorch
then gets as many whole batches as fit in twice that time, each at the pace of its fastest step on
one core, which is sought before and after the job. Its start-up and scoring are free.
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
from market.settings.jobfile import JobFile
from tests.hubs import NEW

RATE, LEAD, TIMED_STEPS = 100, 2, 8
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
    """Return the processor's time for each step, in the calling thread."""
    optimizer, seconds = plain.optimizer(), []
    for number, rows in enumerate(islice(plain.batches([0]), steps)):
        start = time.thread_time()
        plain.step(plain.objective.train(), optimizer, number, rows)
        seconds.append(time.thread_time() - start)
    return seconds


def fastest_step(job: JobFile) -> float:
    torch.set_num_threads(1)
    return min(train(Plain(job), TIMED_STEPS))


def in_plain_pytorch(job: JobFile, steps: int) -> float:
    """Return the loss after so many steps. Nothing is timed here, so it uses every core."""
    torch.set_num_threads(os.cpu_count())
    train(plain := Plain(job, steps), steps)
    return plain.loss()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    # A shard of this job sees as many rows as one of the market's, so both hold out the same.
    job = load_job("smol", shards=2, steps=steps // 2)
    paces = [fastest_step(job)]
    print(json.dumps(ours := on_the_market(steps)), flush=True)
    paces.append(fastest_step(job))
    fitting = math.ceil(LEAD * ours["seconds"] / min(paces))
    theirs = {"fastest_steps": [round(pace, 2) for pace in paces], "steps": fitting}
    print(json.dumps(theirs | {"loss": round(in_plain_pytorch(job, fitting), 4)}))


if __name__ == "__main__":
    main()
