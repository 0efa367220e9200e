"""Runs the market's state machines through seeded faults and lies, and checks the promises."""

import argparse
import gc
import sys
from multiprocessing import Pool

from tests.simulator.runs import TRANSITIONS, Findings, simulate
from tests.simulator.trace import Trace

_BATCH = 250
_SHOWN_FAILURES = 20


def repeat(seed):
    trace = Trace()
    try:
        findings = simulate([seed], trace)
    finally:
        print("\n".join(trace.lines))
    print(f"Broken: {findings.broken[seed]}" if findings.broken else "Every promise holds.")
    return not findings.broken


def run_many(seeds):
    total = Findings()
    # The libraries' objects never become garbage, and looking at them takes a fifth of the time.
    gc.freeze()
    with Pool() as pool:
        batches = (seeds[at : at + _BATCH] for at in range(0, len(seeds), _BATCH))
        for findings in pool.imap(simulate, batches):
            total.add(findings)
            print(f"{total.seeds:,} seeds, {len(total.broken)} broken", end="\r", file=sys.stderr)
    print(f"{total.seeds:,} seeds at {total.seeds / total.seconds:.1f} a second on one core")
    print(f"{len(total.reached)} of {len(TRANSITIONS)} transitions were taken")
    print(f"The rarest were first taken by seeds {sorted(total.reached.values())[-3:]}")
    for name, count in sorted(total.tally.items()):
        print(f"{count:>16,} {name}")
    for seed, promise in list(total.broken.items())[:_SHOWN_FAILURES]:
        print(f"make simulate SEED={seed}  # {promise}")
    print(f"{len(total.broken):,} seeds broke a promise")
    return not total.broken and total.tally["gained by cheats"] <= 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="repeat this one with a trace")
    parser.add_argument("--seeds", type=int, default=100_000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    given = parser.parse_args()
    seeds = range(given.first, given.first + given.seeds)
    sys.exit(not (run_many(seeds) if given.seed is None else repeat(given.seed)))
