"""Each example's quoted time beside its real one, on two miners with links of their own.

    python -m benchmarks.quotes [fashion-mnist lora ...] [--rates 20 100]

Miners have one core each. They get any pretrained weights from the poster, and cache none.
"""

import argparse
import json

from benchmarks.cluster import open_cluster
from benchmarks.end_to_end import ROOT
from benchmarks.examples import EXAMPLES
from benchmarks.plain import load_job


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("examples", nargs="*", default=EXAMPLES.split())
    parser.add_argument("--rates", type=float, nargs="+", default=[20, 100], help="in Mbit/s")
    given = parser.parse_args()
    for rate in given.rates:
        with open_cluster(2, rate, threads=1, cache=0) as cluster:
            for name in given.examples:
                path = ROOT / "examples" / name
                job = load_job(str(path / "job.toml" if path.is_dir() else path))
                quote, run = cluster.check(job), cluster.submit(job)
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
