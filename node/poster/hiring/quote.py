"""What a poster is told before paying. Listings affect the likely cost and time, but no limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from market.protocol.auction import Prospect
from market.protocol.listings import Supply, likely_winners
from market.protocol.pricing import Costs, required_bond, unit_price
from market.protocol.spec import Spec
from market.protocol.terms import DEAREST_MULTIPLE, dearest_price
from market.settings.network import Network, Tariff
from node.poster.hiring.duration import Durations

NOBODY_IS_FREE = (
    'No miner online works for free. Start one with min_rate = "0" in its node.toml, or pay: '
    "raise pay.budget, and pay.max_price if it is set."
)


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
