"""Step times of two ranks under each way of grouping gradients, on three links.

    python -m benchmarks.rig [--models mlp] [--links 1000] [--seconds 25]

Needs root, or `unshare -Urnm`. All methods take turns in the same two processes, in a new order
each round, so that the machine's drift falls on them alike. Figures are medians.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack

from benchmarks.links import open_hosts

MODELS = ("resnet20", "mlp", "transformer")
LINKS = {"loopback": None, "1000": 1000, "100": 100}
WORKERS = (8, 16, 32, 64)
RIVALS = ("each", "one", "greedy", "ddp")
_PATIENCE_SECONDS = 1800


def measure(link: str, models: list[str], seconds: float) -> dict:
    rate = LINKS[link]
    with open_hosts(2, up=rate, down=rate) as hosts, ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(hosts if rate else hosts[:1] * 2):
            variables = {
                "RANK": str(rank),
                "WORLD_SIZE": "2",
                "MASTER_ADDR": hosts[0].address,
                "MASTER_PORT": "29500",
                "GLOO_SOCKET_IFNAME": host.interface if rate else "lo",
                "OMP_NUM_THREADS": "1",
                "TORCH_CPP_LOG_LEVEL": "ERROR",
            }
            command = [sys.executable, "-m", "benchmarks.rig_rank", str(seconds), *models]
            process = subprocess.Popen(
                host.command(command), env=os.environ | variables, stdout=subprocess.PIPE
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        output = ranks[0].communicate(timeout=_PATIENCE_SECONDS)[0]
        if ranks[0].returncode:
            sys.exit("A rank failed.")
        return json.loads(output)


def print_table(headings: list[str], rows: list[list[object]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f}"


def compare(cell: dict) -> list[object]:
    steps = cell["steps"]
    ours = steps["planned"]
    buckets = {name: time for name, time in steps.items() if name.endswith("MiB")}
    tuned = min(buckets, key=buckets.get)
    best = min(buckets[tuned], *(steps[name] for name in RIVALS))
    return [
        milliseconds(steps["silent"]),
        f"**{milliseconds(ours)}** ({cell['messages']})",
        *(milliseconds(steps[name]) for name in RIVALS),
        f"{milliseconds(buckets[tuned])} ({tuned})",
        f"{ours / best - 1:+.1%}",
        f"{steps['ddp'] / ours:.2f}",
    ]


def foresee(cell: dict) -> list[object]:
    silent, link = cell["steps"]["silent"], cell["link"]["transfer"]
    predicted = silent + cell["added"]["2"]
    return [
        f"{link['alpha'] * 1e3:.1f}",
        f"{link['beta'] * 1e9:.1f}",
        milliseconds(predicted),
        f"{predicted / cell['steps']['planned'] - 1:+.1%}",
        *(milliseconds(silent + cell["added"][str(count)]) for count in WORKERS),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=LINKS)
    parser.add_argument("--seconds", type=float, default=25, help="to time each cell for")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    found = {link: measure(link, arguments.models, arguments.seconds) for link in arguments.links}
    if arguments.json:
        print(json.dumps(found))
        return
    cells = [
        ([model, f"{link} Mbit/s" if LINKS[link] else link], found[link][model])
        for model in arguments.models
        for link in arguments.links
    ]
    print_table(
        [
            *("Model", "Link", "Rounds", "No sending", "Planned (messages)", "One a tensor"),
            *("One in all", "Greedy", "DDP", "DDP tuned", "Planned to best", "DDP / planned"),
        ],
        [[*names, cell["rounds"], *compare(cell)] for names, cell in cells],
    )
    print_table(
        ["Model", "Link", "Alpha, ms", "Beta, ms/MB", "Predicted", "Error"]
        + [f"{count} ranks" for count in WORKERS],
        [[*names, *foresee(cell)] for names, cell in cells],
    )


if __name__ == "__main__":
    main()
