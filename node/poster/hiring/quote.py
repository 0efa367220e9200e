"""What a poster is told before paying. Listings affect the likely cost and time, but no limit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import psutil

from market.compute.training.plan import Training
from market.protocol.auction import Prospect
from market.protocol.listings import Supply, likely_winners
from market.protocol.pricing import Costs, required_bond, unit_price
from market.protocol.spec import Spec
from market.protocol.terms import DEAREST_MULTIPLE, dearest_price
from market.settings.network import Network, Tariff
from node.poster.records.prepared import Prepared

NOBODY_IS_FREE = (
    'No miner online works for free. Start one with min_rate = "0" in its node.toml, or pay: '
    "raise pay.budget, and pay.max_price if it is set."
)
TASK_OVERHEAD_SECONDS = 0.15
"""Signing, delivering and collecting a round's results take this long on fast links."""
# The slowdown is bounded, since a speed is the miner's own claim from one small matrix product.
_LEAST_SLOWDOWN = 0.5
_MOST_SLOWDOWN = 4.0


@dataclass(frozen=True)
class Durations:
    """How long the parts of a job take on this machine, in seconds."""

    shard: float
    """The time for all of one shard's computing, on one thread."""
    overhead: float
    """The time that a faster miner does not shorten."""
    local: float
    """The time for the same work on this machine, with no market."""

    @classmethod
    def of(cls, prepared: Prepared, training: Training) -> Self:
        rounds = len(training.rounds)
        first_task = len(training.rounds[0]) * prepared.step_seconds + prepared.round_seconds
        # The first round waits while a verifier replays its tasks, one after the other.
        first_audits = prepared.start_seconds + training.shards * first_task
        return cls(
            shard=training.steps * prepared.step_seconds + rounds * prepared.round_seconds,
            overhead=prepared.start_seconds + first_audits + rounds * TASK_OVERHEAD_SECONDS,
            local=prepared.local_seconds,
        )

    @property
    def on_equals(self) -> float:
        """The job's time if each shard has a miner as fast as this machine."""
        return self.overhead + self.shard

    def on_miners(self, miners: Sequence[Prospect], own_speed: int | None) -> float:
        """Return the job's time. Rounds wait for the last miner, which runs its shards in turn."""
        loads = (shards * _slowdown(own_speed, m.speed) for m, shards in Counter(miners).items())
        return self.overhead + self.shard * max(loads)


def count_cores() -> int:
    return psutil.cpu_count(logical=False) or 1


def measure_own_speed() -> int:
    """Measure this machine's speed in the way that a miner's worker does."""
    from node.poster.models.rehearsal import one_thread
    from node.worker.arithmetic import measure_speed

    with one_thread():
        return measure_speed("cpu")


def _slowdown(own_speed: int | None, claimed: int) -> float:
    if own_speed is None:
        return 1
    return min(_MOST_SLOWDOWN, max(_LEAST_SLOWDOWN, own_speed / max(1, claimed)))


@dataclass(frozen=True)
class Quote:
    tariff: Tariff
    spec: Spec
    costs: Costs
    rounds: int
    """The number of tasks on each shard."""
    durations: Durations
    own_speed: int | None
    supply: Supply | None
    """This is None if there is no network, or if it did not answer."""
    warnings: Sequence[str] = ()

    def max_cost(self, budget: int) -> int:
        return self.costs.max_cost(budget)

    @property
    def likely_cost(self) -> int:
        going = min(unit_price(self.tariff.going_rate, self.spec), self.costs.max_price)
        prices = [miner.price for miner in self._likely_winners]
        return self.costs.at(prices or [going] * self.costs.shards)

    @property
    def train_seconds(self) -> float:
        winners, durations = self._likely_winners, self.durations
        return durations.on_miners(winners, self.own_speed) if winners else durations.on_equals

    @property
    def local_seconds(self) -> float:
        return self.durations.local

    @property
    def miners(self) -> int | None:
        """The number of miners online that would bid, if that is known."""
        if self.supply is None:
            return None
        return sum(prospect.price <= self.costs.max_price for prospect in self._prospects)

    def notes(self) -> list[str]:
        """Return what the figures alone do not say, as sentences for the user."""
        lines = [*self.warnings, *filter(None, [self._supply_note()])]
        if self.local_seconds < self.train_seconds:
            lines.append(
                f"This machine alone would be faster: about {show_seconds(self.local_seconds)}, "
                f"against {show_seconds(self.train_seconds)} on the market."
            )
        return lines

    @property
    def _bond(self) -> int:
        return required_bond(self.spec, self.costs.max_price, self.rounds)

    @cached_property
    def _prospects(self) -> Sequence[Prospect]:
        if self.supply is None or not isinstance(self.tariff, Network):
            return ()
        return self.supply.prospects(self.spec, self._bond, self.tariff.threshold)

    @cached_property
    def _likely_winners(self) -> Sequence[Prospect]:
        return likely_winners(self._prospects, self.costs.shards, self.costs.max_price)

    def _supply_note(self) -> str | None:
        if not isinstance(self.tariff, Network):
            return (
                "There is no network here, so this quote uses the default going rate and one "
                "verifier. Your network's may differ, and so may the most that the job costs."
            )
        if self.supply is None:
            if not self.tariff.has_chain:
                return "No verifier answers. Start the network's first with `tensorbid node run`."
            return "No verifier answers, so this quote uses the going rate and not live prices."
        if not self._likely_winners:
            basis = " This quote uses the going rate." if self.costs.max_price else ""
            return self._why_nobody(self.supply) + basis
        if (miners := len(set(self._likely_winners))) < self.costs.shards:
            return (
                f"Only {miners} of the miners online would take this job, and it has "
                f"{self.costs.shards} shards. Shards that share a miner run one after the other."
            )
        return None

    def _why_nobody(self, supply: Supply) -> str:
        show = self.tariff.show
        if lack := supply.lack(self.spec):
            return lack
        if self.tariff.going_rate and supply.resources and not self.costs.max_price:
            return NOBODY_IS_FREE
        if self._prospects:
            least = min(prospect.price for prospect in self._prospects)
            if least > dearest_price(self.tariff.going_rate, self.spec):
                return (
                    f"Every miner online asks over {DEAREST_MULTIPLE} times the going rate, which "
                    "no job pays. The network's operator must raise `rate` in network.toml."
                )
            return (
                f"No miner online is within the maximum price of {show(self.costs.max_price)} a "
                f"{self.spec.traits.unit}. Raise pay.max_price to {show(least)}."
            )
        if any(self.spec.admits(each.listing.message.miner) for each in supply.resources):
            stake = f"{show(self._bond)} of stake and " if self._bond else ""
            return (
                f"No miner online can take this job, which needs {stake}arithmetic that the "
                "verifiers reproduce. A GPU's seldom is: see audit.inexact."
            )
        if self.spec.miners:
            return "No miner in miners.only is online. `tensorbid resources` lists those that are."
        return "No miner is online."


def show_seconds(seconds: float) -> str:
    if seconds < 120:
        return f"{max(0.1, seconds):.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
