"""Each example's quoted time beside its real one, on two miners with links of their own.

    python -m benchmarks.quotes [fashion-mnist lora ...] [--rates 20 100]

Miners have one core each. They get any pretrained weights from the poster, and cache none.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.cluster import open_cluster
from benchmarks.end_to_end import ROOT
from benchmarks.examples import EXAMPLES
from benchmarks.plain import Blobs, load_job
from market.settings.jobfile import JobFile
from node.poster.models import prepare


def downloaded(example: str) -> JobFile:
    """Load an example, and download its model here, since the poster's host reaches no hub."""
    path = ROOT / "examples" / example
    job = load_job(str(path / "job.toml" if path.is_dir() else path))
    if job.model.huggingface:
        with tempfile.TemporaryDirectory() as scratch:
            prepare(job, Blobs().write, Path(scratch))
    return job


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("examples", nargs="*", default=EXAMPLES.split())
    parser.add_argument("--rates", type=float, nargs="+", default=[20, 100], help="in Mbit/s")
    given = parser.parse_args()
    jobs = {name: downloaded(name) for name in given.examples}
    for rate in given.rates:
        with open_cluster(2, rate, threads=1, cache=0) as cluster:
            for name, job in jobs.items():
                quote = (run := cluster.submit(job)).summary["quote"]
                pairs = {
                    "mbit": (8e-6 * quote["link_bytes_a_second"], rate),
                    "seconds": (quote["train_seconds"], run.summary["train_seconds"]),
                    "uploaded_mb": (quote["upload_bytes"] / 1e6, run.uploaded / 1e6),
                    "gas": (quote["gas"], run.summary["gas_used"]),
                }
                rounded = {key: [round(each, 1) for each in pair] for key, pair in pairs.items()}
                print(
                    json.dumps({"example": name, **rounded, **run.summary["metrics"]}), flush=True
                )


if __name__ == "__main__":
    main()
