"""Runs the examples on a testnet, beside their quotes and their scores without Tensorbid.

python -m benchmarks.examples [penguins/mass.toml lora ...]
"""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.end_to_end import ROOT, tensorbid, two_miners

EXAMPLES = (
    "penguins/species.toml penguins/mass.toml fashion-mnist resnet lstm distilbert lora "
    "chat preference seq2seq token-classification"
)


def measure(name: str, out: Path) -> None:
    example = ROOT / "examples" / name
    quote = tensorbid("job", "check", example)
    start = time.monotonic()
    job = tensorbid("job", "submit", example, "--yes", "--out", out)
    seconds = time.monotonic() - start
    script = (example if example.is_dir() else example.parent) / "score.py"
    alone = subprocess.run([sys.executable, script, out], capture_output=True, check=True)
    with (out / "curve.csv").open() as file:
        first = next(csv.DictReader(file))
    facts = {
        "example": name,
        "first_loss": float(first["loss"]),
        "metrics": job["metrics"],
        "alone": json.loads(alone.stdout),
        "rounds": job["rounds"],
        "audited": sum(miner["audited"] for miner in job["miners"]),
        "cost_of_likely": (cost := int(job["paid"]) + int(job["fees"])) / int(quote["likely_cost"]),
        "cost_of_most": round(cost / int(quote["max_cost"]), 2),
        "quoted_seconds": quote["train_seconds"],
        "train_seconds": job["train_seconds"],
        "submit_seconds": round(seconds, 1),
        "bytes": job["bytes"],
    }
    print(json.dumps(facts), flush=True)


def main() -> None:
    with two_miners() as folder:
        for number, name in enumerate(sys.argv[1:] or EXAMPLES.split()):
            measure(name, folder / str(number))


if __name__ == "__main__":
    main()
