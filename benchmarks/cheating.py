"""What faking 1% to 100% of a lease's tasks earns, beside honest work.

    python benchmarks/cheating.py

The verifier's sampler and the bond are the real ones. All else favours the cheat: it is paid the
job's maximum price, a faked task saves that whole price, no screen notices anything, one verifier
samples, and it has redeemed every task before the one that convicts it. Honest work then earns
nothing, and a cheaper task would only widen the gap.

A task here stands for all that one false result can save, which is a spec's `task_units`. For a
stage that includes the later work that a forged state would make cheap.
"""

import math
import random
import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from market.protocol.pricing import required_bond
from market.protocol.sampling import Sampler
from market.protocol.spec import FULL_COVERAGE, Spec

COVERAGES = (1, 5, 25)
LENGTHS = (1, 2, 5, 20, 100, 1000, 4096)
RATES = np.arange(1, 101) / 100
PRICE = 10**6
DRAWS = 4_000_000
MOST_LEASES = 20_000
ERRORS = 3

Flags = NDArray[np.bool_]
Table = NDArray[np.float64]
"""A row for each lease, and a column for each rate."""
Strategy = Callable[[Flags], tuple[Table, Table]]
"""From the tasks that are replayed: how many fakes are paid, and the chance of a conviction."""


def sample(coverage: int, tasks: int) -> Flags:
    """Which tasks are replayed, in many leases with secrets of their own."""
    generator = random.Random(f"{coverage}/{tasks}")
    assignments = [f"0x{generator.randbytes(32).hex()}" for _ in range(tasks)]
    leases = min(MOST_LEASES, DRAWS // tasks)
    samplers = (Sampler(generator.randbytes(32), coverage) for _ in range(leases))
    return np.array([list(map(sampler.selects, assignments)) for sampler in samplers])


def at_random(replayed: Flags) -> tuple[Table, Table]:
    """Fakes each task with the rate's chance. The mean over its coin flips is exact."""
    checks = replayed.sum(1)
    survival = (1 - RATES) ** np.arange(checks.max() + 1)[:, None]
    gaps = [np.bincount(row.cumsum()[~row], minlength=len(survival)) for row in replayed]
    return np.array(gaps) @ survival * RATES, 1 - survival[checks]


def at_the_end(replayed: Flags) -> tuple[Table, Table]:
    """Fakes the last tasks, which are the least likely to be replayed."""
    tasks = replayed.shape[1]
    starts = tasks - np.ceil(np.round(RATES * tasks, 9)).astype(int)
    places = np.where(replayed, np.arange(tasks), tasks)
    caught_at = np.minimum.accumulate(places[:, ::-1], axis=1)[:, ::-1][:, starts]
    return (caught_at - starts).astype(float), (caught_at < tasks).astype(float)


def bond_in_tasks(coverage: int, tasks: int) -> float:
    spec = Spec.model_construct(coverage=coverage, task_units=1)
    return required_bond(spec, PRICE, tasks) / PRICE


def profits(replayed: Flags, strategy: Strategy, bond: float) -> tuple[Table, Table]:
    """For each rate, the mean gain over honest work in tasks' pay, and its standard error."""
    paid, convicted = strategy(replayed)
    gains = paid - bond * convicted
    return gains.mean(0), gains.std(0) / math.sqrt(len(gains))


def main() -> None:
    print("coverage  tasks  leases   bond  strategy    best rate   its gain, in tasks' pay")
    cells = doubtful = 0
    for percent in COVERAGES:
        coverage = FULL_COVERAGE * percent // 100
        for tasks in LENGTHS:
            replayed = sample(coverage, tasks)
            # A lease reserves a quarter more than the tasks that its bond was reckoned for.
            bond = bond_in_tasks(coverage, math.ceil(tasks / 1.25))
            for strategy in (at_random, at_the_end):
                means, errors = profits(replayed, strategy, bond)
                best = int(means.argmax())
                cells += len(means)
                doubtful += int((means + ERRORS * errors >= 0).sum())
                print(
                    f"{percent:7}% {tasks:6} {len(replayed):7} {bond:6.0f}  {strategy.__name__:10} "
                    f"{RATES[best]:10.0%} {means[best]:10.3f} ± {errors[best]:.3f}",
                    flush=True,
                )
    print(f"{cells - doubtful} of {cells} cells lose by over {ERRORS} standard errors.")
    sys.exit(doubtful > 0)


if __name__ == "__main__":
    main()
