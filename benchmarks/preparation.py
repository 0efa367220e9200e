"""Memory and time of `tensorbid job check` on a large table, and on ten times its rows.

    python -m benchmarks.preparation

The tables repeat the rows of the handwritten digits. The larger needs about 13 GB of free disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DIGITS = Path(__file__).resolve().parent.parent / "node/testnet/digits/digits.csv"
TENSORBID = Path(sys.executable).with_name("tensorbid")
JOB = """\
[model]
name = "mlp"
[data]
path = "table.csv"
label = "digit"
[pay]
budget = "100"
"""


def write_job(folder: Path, copies: int) -> None:
    header, rows = DIGITS.read_bytes().split(b"\n", 1)
    with (folder / "table.csv").open("wb") as table:
        table.write(header + b"\n")
        for _ in range(copies):
            table.write(rows)
    (folder / "job.toml").write_text(JOB)


def measure(copies: int) -> tuple[float, float]:
    """Seconds of processor time, and by the clock."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_job(folder, copies)
        command = [TENSORBID, "job", "check", folder, "--json"]
        environment = os.environ | {"TENSORBID_HOME": str(folder / "home")}
        start = time.perf_counter()
        with (folder / "result.json").open("w") as result:
            process = subprocess.Popen(command, stdout=result, env=environment)
            _, status, usage = os.wait4(process.pid, 0)
        wall, processor = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
        if status:
            sys.exit("job check failed")
        rows = json.loads((folder / "result.json").read_text())["examples"]
        megabytes = (folder / "table.csv").stat().st_size / 1e6
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    print(
        f"{megabytes:,.0f} MB, {rows:,} rows: peak memory {peak:,.0f} MB, "
        f"processor {processor:.1f} s, clock {wall:.1f} s",
        flush=True,
    )
    return processor, wall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000, help="of the larger table")
    copies = -(-parser.parse_args().megabytes * 100_000 // DIGITS.stat().st_size)
    small, large = measure(copies), measure(10 * copies)
    processor, wall = (more / less for less, more in zip(small, large, strict=True))
    print(f"ten times the rows: {processor:.1f} times the processor time, {wall:.1f} by the clock")


if __name__ == "__main__":
    main()
