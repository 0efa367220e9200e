"""What cheating earns beside honest work: blindly, by watching the checks, and with forged states.

    python -m benchmarks.cheating

The first table puts the real sampler and bond against every rate, length and coverage. The second
plays leases task by task against the real auditor, which opens states and looks back.

All else favours the cheat: it is paid the job's maximum price, a faked task saves that whole price,
no screen notices anything, one verifier samples, the cheat sees each check before it signs its next
result, and it keeps the pay for every task before the one that convicts it. Honest work then earns
nothing, and a cheaper task would only widen the gap.

A task here stands for all that one false result can save, which is a spec's `task_units`. For a
stage that includes the later work that a forged state would make cheap.
"""

import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import trio
from eth_account import Account
from eth_account.signers.local import LocalAccount
from numpy.typing import NDArray

from ledger.auditor import Auditor
from market.base.blobs import digest_of
from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol.lease import Delivery, Lease, Order, Worklog
from market.protocol.messages import FRESH_STATE, Assignment, Bid, Result, Terms
from market.protocol.pricing import required_bond
from market.protocol.proofs import is_owed, make_result
from market.protocol.sampling import Sampler
from market.protocol.signing import Domain, Signed
from market.protocol.spec import FULL_COVERAGE, Spec
from market.protocol.task import Computed, Task
from market.protocol.verifier_lease import Check

COVERAGES = (1, 5, 25)
LENGTHS = (1, 2, 5, 20, 100, 1000, 4096)
RATES = np.arange(1, 101) / 100
PRICE = 10**6
DRAWS = 4_000_000
MOST_LEASES = 20_000
ERRORS = 3
_FAKES_A_BOND = 50
PLAYED_LENGTHS, PLAYED_LEASES = (20, 100), 3000

DOMAIN = Domain(1, "0x" + "11" * 20)
SPEC = Spec.model_construct(coverage=FULL_COVERAGE * 5 // 100)
LEASE = Lease(digest_of(b"lease"), Terms.model_construct(), Bid.model_construct())
TASK = Task(units=1, inputs=(), parameters={})
JUNK, UNSIGNED = digest_of(b"junk"), "0x" + "00" * 65

Flags = NDArray[np.bool_]
Table = NDArray[np.float64]
"""A row for each lease, and a column for each rate."""
Strategy = Callable[[Flags], tuple[Table, Table]]
"""From the tasks that are replayed: how many fakes are paid, and the chance of a conviction."""


class Cell(NamedTuple):
    """This is a strategy's mean gain over honest work, in tasks' pay, and its standard error."""

    name: str
    gain: float
    error: float

    @classmethod
    def of(cls, name: str, gains: Table) -> "Cell":
        return cls(name, gains.mean(), gains.std() / math.sqrt(len(gains)))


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
    """A lease reserves a quarter more than the tasks that its bond was reckoned for."""
    spec = Spec.model_construct(coverage=coverage, task_units=1)
    return required_bond(spec, PRICE, math.ceil(tasks / 1.25)) / PRICE


def profits(replayed: Flags, strategy: Strategy, bond: float) -> tuple[Table, Table]:
    """For each rate, the mean gain over honest work in tasks' pay, and its standard error."""
    paid, convicted = strategy(replayed)
    gains = paid - bond * convicted
    return gains.mean(0), gains.std(0) / math.sqrt(len(gains))


def blind_cells(replayed: Flags, bond: float) -> Iterator[Cell]:
    for strategy in (at_random, at_the_end):
        means, errors = profits(replayed, strategy, bond)
        best = int((means + ERRORS * errors).argmax())
        yield Cell(f"{strategy.__name__}, {RATES[best]:.0%}", means[best], errors[best])


class Seen(NamedTuple):
    """This is what a cheat knows before a task, as numbers or as a table of them."""

    number: Any
    left: Any
    checks: Any
    quiet: Any
    """So many tasks have gone by since the last check."""
    coverage: float


def _usual_checks(seen: Seen) -> Any:
    return np.log1p(np.minimum(seen.number, 1 / seen.coverage)) + seen.number * seen.coverage


MOMENTS: dict[str, Callable[[Seen], Any]] = {
    "just after a check": lambda s: (s.quiet == 0) & (s.number >= s.left),
    # Many checks suggest a low draw, after which only the coverage picks tasks.
    "after many checks": lambda s: s.checks > 1 + _usual_checks(s),
    "after few checks": lambda s: (s.checks < _usual_checks(s)) & (s.number >= s.left),
    "after a long quiet": lambda s: s.quiet >= np.minimum(1 / s.coverage, (s.number + s.left) / 3),
    "until a second check": lambda s: (s.checks == 1) & (s.number % 2 == 0),
    "at the last task": lambda s: (s.left == 0) & (s.number > 0),
}


def adaptive_cells(replayed: Flags, bond: float, coverage: int) -> Iterator[Cell]:
    """Yield what one fake gains at each kind of moment that a cheat can tell apart."""
    numbers = np.arange(replayed.shape[1])
    before = np.pad(replayed, ((0, 0), (1, 0)))[:, :-1]
    quiet = numbers - np.maximum.accumulate(before * numbers, axis=1)
    seen = Seen(numbers, numbers[::-1], before.cumsum(1), quiet, coverage / FULL_COVERAGE)
    for name, is_moment in MOMENTS.items():
        chosen = replayed[np.broadcast_to(is_moment(seen), replayed.shape)]
        # With fewer fakes than this, the chance of a check cannot be told from the break-even one.
        if len(chosen) >= _FAKES_A_BOND * bond:
            yield Cell.of(name, np.where(chosen, -bond, 1.0))


Forgery = Enum("Forgery", "FORGES_A_STATE HIDES_ITS_STATES SIGNS_A_JUNK_STATE FAKES_ON")
"""A fake needs a state. The cheat may forge one that opens, and compute truly from it. It may also
open none from then on, sign one that does not exist, or fake every later task."""


class CheatedLease:
    """This is the auditor's replayer and the miner at once, for tasks that are only hashes."""

    def __init__(self, forgery: Forgery) -> None:
        self.forgery, self.has_faked = forgery, False
        self.checked: set[int] = set()

    async def looks_odd(self, delivery: Delivery) -> bool:
        return False

    async def open_state(self, state: Digest) -> None:
        is_hidden = self.has_faked and self.forgery is Forgery.HIDES_ITS_STATES
        if state == JUNK or (is_hidden and state != FRESH_STATE):
            raise PeerError("the miner does not open its state")

    async def replay(self, order: Order, *, afresh: bool = False) -> Computed:
        assignment = order.assignment.message
        self.checked.add(assignment.number)
        return compute(assignment.number, assignment.state)

    async def is_near(self, delivery: Delivery, replayed: Result) -> bool:
        return False

    async def record(self, delivery: Delivery, replayed: Result, secret: Digest) -> None:
        """Keep nothing, since no verifier restarts here."""

    async def gain(self, key: LocalAccount, tasks: int, moment: str, most: int) -> float:
        """Fake up to `most` tasks, but none that the verifier's quota is sure to pick."""
        log = Worklog(LEASE, SPEC, DOMAIN)
        auditor, fakes, latest = Auditor(log, key, self, {}), 0, -1
        for number in range(tasks):
            quiet, coverage = number - 1 - latest, SPEC.coverage / FULL_COVERAGE
            seen = Seen(number, tasks - 1 - number, len(self.checked), quiet, coverage)
            is_fake = (self.has_faked and self.forgery is Forgery.FAKES_ON) or (
                fakes < most
                and MOMENTS[moment](seen)
                and not is_owed(self.checked, number, SPEC.coverage)
            )
            self.has_faked |= bool(is_fake)
            log = log.extended(deliver(number, log.state, self.forgery if is_fake else None))
            if fault := await auditor.check(Check(log, number)):
                assert self.has_faked, "an honest miner was accused"
                assert fault.replayed, "a false task convicted nobody"
                return fakes - bond_in_tasks(SPEC.coverage, tasks)
            fakes, latest = fakes + bool(is_fake), number if number in self.checked else latest
        return fakes


def compute(number: int, state: str) -> Computed:
    return Computed(*(digest_of(f"{part} {number} {state}".encode()) for part in Computed._fields))


@lru_cache(maxsize=1 << 16)
def deliver(number: int, state: Digest, forgery: Forgery | None) -> Delivery:
    """Return a task's result. The auditor checks no signature or link, so they are left blank."""
    assignment = Assignment(lease=LEASE.id, number=number, previous=JUNK, task=JUNK, state=state)
    order = Order(assignment=Signed[Assignment](message=assignment, signature=UNSIGNED), task=TASK)
    computed = compute(number, "forged" if forgery else state)
    if forgery is Forgery.SIGNS_A_JUNK_STATE:
        computed = computed._replace(state=JUNK)
    result = make_result(order, computed, DOMAIN)
    return Delivery(order=order, result=Signed[Result](message=result, signature=UNSIGNED))


async def played_cells(tasks: int) -> list[Cell]:
    """Each lease's verifier has its own key, and so its own sample."""
    keys = [Account.from_key(digest_of(f"{tasks} {n}".encode())) for n in range(PLAYED_LEASES)]
    best, *others = Forgery
    plays = [(moment, best, most) for moment in MOMENTS for most in (1, tasks)]
    plays += [("just after a check", forgery, 1) for forgery in others]
    cells = []
    for moment, forgery, most in plays:
        if most == 1 or moment != "at the last task":
            gains = [await CheatedLease(forgery).gain(key, tasks, moment, most) for key in keys]
            how = forgery.name.lower().replace("_", " ")
            name = f"{how} {moment}, {'once' if most == 1 else 'always'}"
            cells.append(Cell.of(name, np.array(gains)))
    return cells


def main() -> None:
    cells: list[Cell] = []

    def show(coverage: int, tasks: int, found: Iterable[Cell]) -> None:
        place = f"{coverage / FULL_COVERAGE:8.0%} {tasks:6} {bond_in_tasks(coverage, tasks):5.0f}"
        for cell in found:
            cells.append(cell)
            print(f"{place} {cell.gain:8.2f} ± {cell.error:.2f}  {cell.name}", flush=True)

    print("coverage  tasks  bond  gain, in tasks' pay, against the sampler")
    for percent in COVERAGES:
        coverage = FULL_COVERAGE * percent // 100
        for tasks in LENGTHS:
            replayed, bond = sample(coverage, tasks), bond_in_tasks(coverage, tasks)
            show(coverage, tasks, blind_cells(replayed, bond))
            show(coverage, tasks, adaptive_cells(replayed, bond, coverage))
    print("coverage  tasks  bond  gain, in tasks' pay, against the auditor")
    for tasks in PLAYED_LENGTHS:
        show(SPEC.coverage, tasks, trio.run(played_cells, tasks))
    doubtful = sum(cell.gain + ERRORS * cell.error >= 0 for cell in cells)
    print(f"{len(cells) - doubtful} of {len(cells)} rows lose by over {ERRORS} standard errors.")
    sys.exit(int(doubtful > 0))


if __name__ == "__main__":
    main()
