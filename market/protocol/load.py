"""What a miner asks as it fills up, and how long it expects a lease to take."""

from fractions import Fraction
from math import ceil

from market.protocol.spec import Spec

_PREMIUM_WHEN_FULL = Fraction(1, 2)
_MOST_PREMIUM = Fraction(1)
"""So a miner at the going rate never asks more than a job's default maximum price."""
_EFFICIENCY = 0.25
"""A speed comes from one matrix product, and training reaches only a part of it."""
_TASK_OVERHEAD_SECONDS = 0.5


def loaded_rate(min_rate: int, leases: int, workers: int) -> int:
    """`leases` are those of other jobs, so that all of one job's shards cost the same."""
    premium = min(_MOST_PREMIUM, _PREMIUM_WHEN_FULL * Fraction(leases, workers))
    return min_rate + int(min_rate * premium)


def lease_seconds(spec: Spec, units: int, speed: int, sharers: int) -> float:
    """An estimate, on a worker that takes turns between `sharers` leases."""
    computing = units * spec.effort / (_EFFICIENCY * max(1, speed))
    return sharers * computing + ceil(units / spec.task_units) * _TASK_OVERHEAD_SECONDS


def worth_claiming(gas_cost: int, coin_price: int, gas_share: Fraction) -> int:
    """The least reward for which `gas_cost` wei are at most `gas_share` of it.

    `coin_price` is what 10^18 wei are worth to the operator, in the token's base units.
    """
    return max(1, ceil(Fraction(gas_cost * coin_price, 10**18) / gas_share))
