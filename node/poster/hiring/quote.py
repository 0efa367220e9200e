"""What a poster is told before paying. Listings affect the likely cost and time, but no limit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from market.base.blobs import CHUNK_BYTES
from market.compute.training.plan import Training
from market.protocol.auction import Prospect
from market.protocol.listings import Supply, likely_winners
from market.protocol.pricing import Costs, required_bond, unit_price
from market.protocol.sampling import replayed_share
from market.protocol.spec import Spec
from market.protocol.terms import DEAREST_MULTIPLE, dearest_price
from market.settings.network import Network, Tariff
from node.poster.records.prepared import Prepared

NOBODY_IS_FREE = (
    'No miner online works for free. Start one with min_rate = "0" in its node.toml, or pay: '
    "raise pay.budget, and pay.max_price if it is set."
)
TASK_OVERHEAD_SECONDS = 0.06
"""Signing, delivering and collecting a round's results take this long on fast links."""
_POSTERS_MERGES = 2
"""The poster reviews a round's updates and merges them, in the time of about this many merges."""
# The slowdown is bounded, since a speed is the miner's own claim from one small program.
_LEAST_SLOWDOWN = 0.01
_MOST_SLOWDOWN = 4.0
_SERIAL_STEP_SECONDS = 0.001
"""More cores or a GPU do not shorten this much of a step."""
_TRADED_COPIES = 1.25
"""Parties that trade a large blob still take about this many copies of it from the poster."""
_LONG_JOB_SECONDS = 600
_JOB_GAS, _LEASE_GAS = 440_000, 90_000
"""Opening, closing and the refund take the first, and each hire the second."""


@dataclass(frozen=True)
class Transfers:
    """These are the bytes that a job moves, as they travel, which is compressed."""

    shared: int = 0
    """Each miner and verifier needs these before it starts."""
    published: int = 0
    """Each of those fetches these from a hub in place of the poster."""
    data: int = 0
    """The poster sends these once, while the miners compute."""
    results: int = 0
    """The miners send these to each verifier, and one passes them on to the poster."""
    merges: int = 0
    """The poster sends these back to the miners."""
    state: int = 0
    """A verifier fetches these for each replay but that of a shard's first task."""

    def seeded(self, parties: int) -> int:
        """Return what the poster sends of the shared bytes, whose chunks the parties trade."""
        traded = round(self.shared * _TRADED_COPIES) + parties * CHUNK_BYTES
        return min(self.shared * parties, traded)

    def uploaded(self, parties: int) -> int:
        return self.seeded(parties) + self.data + self.merges


@dataclass(frozen=True)
class Durations:
    """How long the parts of a job take on this machine, in seconds."""

    shard: float
    """The time for all of one shard's computing, on one thread."""
    overhead: float
    """The time that a faster miner does not shorten."""
    local: float
    """The time for the same work on this machine, with no market."""
    serial: float = 0
    """The part of `shard` that a faster miner does not shorten either."""

    @classmethod
    def of(cls, prepared: Prepared, training: Training) -> Self:
        rounds, step = len(training.rounds), prepared.step_seconds
        between_steps = rounds * prepared.round_seconds
        wait = TASK_OVERHEAD_SECONDS + _POSTERS_MERGES * prepared.merge_seconds
        # A shard's first steps of a round hide that much of the wait for the round's weights.
        waits = (
            phase.rounds * max(wait - training.early_steps(phase.steps) * step, 0)
            for phase in training.phases
        )
        return cls(
            shard=training.steps * step + between_steps,
            overhead=prepared.start_seconds + sum(waits),
            local=prepared.local_seconds,
            serial=training.steps * min(step, _SERIAL_STEP_SECONDS) + between_steps,
        )

    @property
    def on_equals(self) -> float:
        """The job's time if each shard has a miner as fast as one core of this machine."""
        return self.overhead + self.shard

    def computing_on(self, miners: Sequence[Prospect], own_speed: int | None) -> float:
        """Return the time of the last miner, which runs its shards in turn. Rounds wait for it."""
        counts = Counter(miners).items()
        times = (n * self.shard_on(_slowdown(own_speed, miner.speed)) for miner, n in counts)
        return max(times, default=self.shard)

    def shard_on(self, slowdown: float) -> float:
        return self.serial * max(slowdown, 1) + (self.shard - self.serial) * slowdown


def measure_own_speed() -> int:
    """Measure one core of this machine, in the way that a miner's worker measures all of its."""
    from market.compute.program.devices import machine_threads
    from node.worker.speed import measure_speed

    with machine_threads(1) as machine:
        return measure_speed(machine)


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
    coordinator_fee: int = 0
    """A coordinator would earn this for the whole job. `costs` include it if `hands_off`."""
    hands_off: bool = False
    transfers: Transfers = field(default_factory=Transfers)

    def max_cost(self, budget: int) -> int:
        return self.costs.max_cost(budget)

    @property
    def likely_cost(self) -> int:
        going = min(unit_price(self.tariff.going_rate, self.spec), self.costs.max_price)
        prices = [miner.price for miner in self._likely_winners]
        return self.costs.at(prices or [going] * self.costs.shards)

    @property
    def train_seconds(self) -> float:
        """Miners, verifiers and the data's upload go side by side, at the pace of the slowest."""
        moved = self._moved
        first = max(moved.seeded(self._parties), moved.published)
        rounds = moved.merges + moved.results * (1 + 1 / self.costs.shards)
        streamed = moved.data + moved.merges
        working = max(self._computing_seconds, self._audit_seconds) + self._on_link(rounds)
        return (
            self.durations.overhead + self._on_link(first) + max(working, self._on_link(streamed))
        )

    @property
    def upload_bytes(self) -> int:
        return self._moved.uploaded(self._parties)

    @property
    def download_bytes(self) -> int:
        return self.transfers.results

    @property
    def link_speed(self) -> float | None:
        """This machine sent a verifier so many bytes a second, if one answered."""
        return self.supply.link_speed if self.supply else None

    @property
    def gas(self) -> int:
        """The poster's own transactions take about this much gas."""
        if isinstance(self.tariff, Network) and not self.tariff.has_chain:
            return 0
        return _JOB_GAS + _LEASE_GAS * self.costs.shards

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
        if self._audit_seconds > self._computing_seconds + self.durations.overhead:
            lines.append(
                "The verifiers will set the pace, since miners wait once their audits fall behind."
            )
        can_hand_off = not (self.hands_off or why_no_hand_off(self.tariff))
        if can_hand_off and self.train_seconds > _LONG_JOB_SECONDS:
            lines.append(
                f"The job takes about {show_seconds(self.train_seconds)}, and pauses if this "
                "machine stops. With --hand-off a verifier runs it, for a fee of "
                f"{self.tariff.show(self.coordinator_fee)}."
            )
        return lines

    @property
    def _moved(self) -> Transfers:
        """Where the verifiers have turned the hub off, the miners are taken to have done so too."""
        moved = self.transfers
        if self.supply is None or self.supply.uses_hub:
            return moved
        return replace(moved, shared=moved.shared + moved.published, published=0)

    def _on_link(self, size: float) -> float:
        return size / self.link_speed if self.link_speed else 0

    @property
    def _parties(self) -> int:
        return (len(set(self._likely_winners)) or self.costs.shards) + self.tariff.committee_size

    @property
    def _replayed(self) -> float:
        return replayed_share(self.spec.coverage, self.rounds)

    @property
    def _computing_seconds(self) -> float:
        return self.durations.computing_on(self._likely_winners, self.own_speed)

    @property
    def _audit_seconds(self) -> float:
        """Each verifier replays its share of every shard, at the speed that most of them state."""
        stated = self.supply.replay_speed if self.supply else 0
        slowdown = _slowdown(self.own_speed, stated) if stated else 1
        moved, shards = self.transfers, self.costs.shards
        states = shards * max(self._replayed * self.rounds - 1, 0) * moved.state
        fetching = self._on_link(states + self._replayed * moved.data)
        return self._replayed * shards * self.durations.shard_on(slowdown) + fetching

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
                f"No miner online can take this job, which needs {stake}the verifiers' "
                "release of Tensorbid."
            )
        if self.spec.miners:
            return "No miner in miners.only is online. `tensorbid resources` lists those that are."
        return "No miner is online."


def why_no_hand_off(tariff: Tariff) -> str | None:
    """Return why no job can be handed off on this network, if none can."""
    if isinstance(tariff, Network) and tariff.members:
        return (
            "A network with members takes no hand-off, since a job's own key is not one of them. "
            "Leave out --hand-off."
        )
    return None


def show_seconds(seconds: float) -> str:
    if seconds < 120:
        return f"{max(0.1, seconds):.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds >= 2 * 86_400:
        return f"{seconds / 86_400:.3g} days"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
