"""Works out prices, fees and bonds, in base units. What a poster pays is rounded up."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from math import ceil, inf

from market.protocol.messages import MAX_LEASE_TASKS, Bid
from market.protocol.spec import FULL_COVERAGE, Spec

RATE_OPERATIONS = 10**12
"""A rate is the price of this many operations."""

MAX_PRICE_MULTIPLE = 2
_MAX_BOND_MULTIPLE = 100
_HANDLING = Fraction(5, 100)
_SPARE_UNITS = Fraction(1, 4)
_SPARE_LEASES = 4
"""A job can pay for closing a second lease on each shard, and this many more."""
_RENT_PERIOD = 1000 * 86_400
_SURE_RENT_SECONDS = 8 * 3600
_PREMIUM_WHEN_FULL = Fraction(1, 2)
_MOST_PREMIUM = Fraction(1)
"""With this limit, a miner at the going rate never asks over a job's default maximum price."""


def unit_price(rate: int, spec: Spec) -> int:
    return ceil(Fraction(rate * spec.effort, RATE_OPERATIONS))


def loaded_rate(min_rate: int, leases: int, workers: int) -> int:
    """Return a busy miner's rate. Only other posters' `leases` count: nobody outbids itself."""
    premium = min(_MOST_PREMIUM, _PREMIUM_WHEN_FULL * Fraction(leases, workers))
    return min_rate + int(min_rate * premium)


def default_max_price(going_rate: int, spec: Spec) -> int:
    return MAX_PRICE_MULTIPLE * unit_price(going_rate, spec)


def verifier_fee(going_rate: int, spec: Spec) -> int:
    """Return one verifier's fee for a unit: its share of replays, and a little for storage."""
    return ceil(unit_price(going_rate, spec) * (Fraction(spec.coverage, FULL_COVERAGE) + _HANDLING))


def required_bond(spec: Spec, max_price: int, tasks: int, units: int | None = None) -> int:
    """Return twice what faking one task could gain, divided by the chance that it is replayed.

    No task is larger than the `units` of its lease, where those are known.
    """
    coverage = max(Fraction(spec.coverage, FULL_COVERAGE), Fraction(1, min(tasks, MAX_LEASE_TASKS)))
    return ceil(2 * min(spec.task_units, units or spec.task_units) * max_price / coverage)


def largest_fair_bond(going_rate: int, spec: Spec, units: int) -> int:
    """Return the most that a miner bonds, so that a trifle cannot lock up its whole stake."""
    return _MAX_BOND_MULTIPLE * units * unit_price(going_rate, spec)


def worth_claiming(gas_cost: int, coin_price: int, gas_share: Fraction) -> int:
    """Return the least reward for which `gas_cost` wei are at most `gas_share` of it.

    `coin_price` is what 10^18 wei are worth to the operator, in the token's base units.
    """
    return max(1, ceil(Fraction(gas_cost * coin_price, 10**18) / gas_share))


def rent(bond: int, closing_fee: int, seconds: float, work: int = 0) -> int:
    """Return the least that the contract makes a lease pay for a miner's bond and slot.

    It stops at `work`, the price of all its units, or at eight hours' worth if that is more.
    """
    rate = _rent_rate(bond, closing_fee)
    most = max(work, _SURE_RENT_SECONDS * rate // _RENT_PERIOD)
    return min(int(seconds) * rate // _RENT_PERIOD, most)


def rented_seconds(bid: Bid, closing_fee: int) -> float:
    """Return how long a lease can last before its rent stops."""
    rate = _rent_rate(bid.bond, closing_fee)
    return max(_SURE_RENT_SECONDS, bid.units * bid.price * _RENT_PERIOD // rate) if rate else inf


def _rent_rate(bond: int, closing_fee: int) -> int:
    """Return the rent of one period: the bond once, and a closing fee for each hour."""
    return bond + closing_fee * (_RENT_PERIOD // 3600)


@dataclass(frozen=True)
class LeaseCost:
    """The most that one lease of a job can cost, which is also the most that it reserves."""

    max_price: int
    fees: int
    """The whole committee and any coordinator are paid this for one unit."""
    closing_fee: int = 0
    rent: int = 0
    """This is the most rent that a lease with little work can come to."""

    def of(self, units: int) -> int:
        return max(units * self.max_price, self.rent) + units * self.fees + self.closing_fee

    def units_within(self, amount: int, wanted: int) -> int:
        """Return the most units, up to `wanted`, that a lease can have for `amount`."""
        return bisect_right(range(1, wanted + 1), amount, key=self.of)


@dataclass(frozen=True)
class Costs(LeaseCost):
    """Costs follow from the job and the network's file alone, so no stranger can raise them."""

    shards: int = field(kw_only=True)
    units: int = field(kw_only=True)
    """Each shard does this many units."""

    def at(self, prices: Iterable[int]) -> int:
        """Return the job's cost with one of `prices` on each shard, if no work is redone."""
        return sum(self.units * (price + self.fees) + self.closing_fee for price in prices)

    @property
    def least_budget(self) -> int:
        """Return what is enough to finish whatever the miners bid, if no work is redone."""
        return self.shards * self.of(self.units)

    def max_cost(self, budget: int) -> int:
        """Return the most that the poster reserves, however generous the budget."""
        replacements = (self.shards + _SPARE_LEASES) * self.closing_fee
        return min(budget, self.shards * self.of(_with_spare(self.units)) + replacements)


def lease_units(needed: int, leases: int, spendable: int, cost: LeaseCost) -> int:
    """Return the units to reserve on each of `leases`: those needed, and some for redone work.

    The answer is below `needed` if `spendable` cannot cover that much.
    """
    return cost.units_within(spendable // leases, _with_spare(needed))


def _with_spare(units: int) -> int:
    return units + ceil(units * _SPARE_UNITS)


def most_upgraded_effort(spec: Spec) -> int:
    """Return how much a unit may take if its task brings a program that no probe has measured.

    The first release counted an honest job's effort in another way, with less for each step.
    """
    return 4 * spec.effort + 10**8
