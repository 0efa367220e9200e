"""Each kind of work supplies a `Draft` before the escrow is opened, and a `Scheduler` after."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Protocol

from market.base.blobs import CHUNK_BYTES, digest_of
from market.base.errors import InputError
from market.base.record import Digest, Record
from market.protocol.hand_off import coordinator_fee
from market.protocol.kinds import KINDS
from market.protocol.listings import Supply
from market.protocol.messages import Terms, new_salt
from market.protocol.pricing import Costs, default_max_price, rent, required_bond, verifier_fee
from market.protocol.rigs import Split
from market.protocol.spec import FULL_COVERAGE, Spec
from market.protocol.task import Task
from market.protocol.terms import dearest_price
from market.settings.jobfile import MarketSettings
from market.settings.network import Network, Tariff
from node.blobs.job_blobs import JobBlobs
from node.blobs.packing import compressed
from node.blobs.store import BlobStore
from node.operator.survey import survey
from node.poster.hiring.pool import LeasePool
from node.poster.hiring.quote import Durations, Quote, Transfers
from node.poster.records.folder import JobFolder
from node.poster.records.tracker import Tracker
from node.runtime.context import NodeContext
from node.runtime.job_computer import JobComputer
from node.system.home import Home

SLOW_MINER = 10
"""A miner may be this many times slower than the poster's machine."""
_SLOW_LINK_BYTES_PER_SECOND = 1_000_000
_SAMPLED_BLOBS = 8


@dataclass(frozen=True)
class Outline:
    """This describes a job's work in terms that every kind shares. `Spec` explains most fields."""

    kind: str
    work: Digest
    inputs: tuple[Digest, ...]
    probe: Task
    effort: int
    task_units: int
    max_blob_bytes: int
    longest_task: float
    """The longest task computes for this many seconds on the poster's machine."""
    shards: int
    units: int
    """Each shard has this many units."""
    tasks: int
    """Each shard has this many tasks."""
    durations: Durations
    smaller: str
    """This tells the poster how to make the job cheaper, as in "lower train.steps"."""
    needs: tuple[str, ...] = ()
    memory: int = 0
    replay_memory: int = 0
    split: Split | None = None
    published: Digest | None = None


@dataclass(frozen=True)
class Draft(ABC):
    """A draft is a job that was checked and priced on the poster's machine, and not yet funded."""

    job: MarketSettings
    store: BlobStore
    hands_off: bool = field(default=False, kw_only=True)
    """If true, a coordinator will run the job, and the costs include its fee."""

    @property
    @abstractmethod
    def outline(self) -> Outline: ...

    @property
    @abstractmethod
    def plan(self) -> Record:
        """This is stored with the job, for its scheduler."""

    @property
    def totals(self) -> dict[str, int]:
        """This gives the job's `rounds` or its `inputs`, if its progress can be counted."""
        return {}

    @property
    def planned_units(self) -> int:
        """The contract counts units past these as redone. A job of live calls has no plan."""
        outline = self.outline
        return 0 if KINDS[outline.kind].is_live else outline.shards * outline.units

    @property
    def facts(self) -> dict[str, object]:
        """`job check` reports these beside the quote."""
        return {}

    @property
    def notes(self) -> Sequence[str]:
        """The poster should read these findings of the check before paying."""
        return ()

    @property
    def content(self) -> Digest:
        """This digest is the same for two drafts of one model or program on the same data."""
        outline = self.outline
        parts = (outline.work, outline.inputs, outline.probe.inputs, self.facts.get("data_digest"))
        return digest_of(repr(parts).encode())

    def survey(self, tariff: Tariff, home: Home) -> Supply | None:
        return survey_supply(tariff, home)

    def own_speed(self) -> int | None:
        """Return this machine's speed, if the speeds that miners list apply to this work."""
        return None

    def transfers(self) -> Transfers:
        outline = self.outline
        return Transfers(shared=self.on_the_wire({outline.work, *outline.inputs}))

    def on_the_wire(self, blobs: Collection[Digest]) -> int:
        """Estimate the blobs' size as they travel, from how well a few chunks compress."""
        sizes = {blob: self.store.path(blob).stat().st_size for blob in blobs}
        tried = sorted(sizes, key=sizes.__getitem__)[-_SAMPLED_BLOBS:]
        shares = {}
        for blob in tried:
            chunk = self.store.chunk(blob, sizes[blob] // CHUNK_BYTES // 2)
            shares[blob] = len(compressed(chunk)) / max(len(chunk), 1)
        usual = fmean(shares.values() or [1])
        return round(sum(size * shares.get(blob, usual) for blob, size in sizes.items()))

    def spec(self, tariff: Tariff) -> Spec:
        outline, job = self.outline, self.job
        sizes = [self.store.path(b).stat().st_size for b in (outline.work, *outline.inputs)]
        largest, fetched = (
            max(*sizes, outline.max_blob_bytes),
            max(sum(sizes), outline.max_blob_bytes),
        )
        # A miner that is far ahead of its audits waits while a verifier serves each shard in turn.
        # A lease's first task is always replayed, so every shard may be waiting at once.
        turns = max(outline.shards * max(job.audit.coverage, 1 / SLOW_MINER), 1)
        seconds = SLOW_MINER * outline.longest_task * turns + fetched / _SLOW_LINK_BYTES_PER_SECOND
        return Spec(
            kind=outline.kind,
            needs=outline.needs,
            work=outline.work,
            inputs=outline.inputs,
            probe=outline.probe,
            effort=outline.effort,
            split=outline.split,
            task_units=outline.task_units,
            task_seconds=tariff.timing.task_seconds(seconds),
            max_blob_bytes=largest,
            coverage=round(job.audit.coverage * FULL_COVERAGE),
            accepts_inexact=job.audit.inexact,
            miners=tuple(dict.fromkeys(job.miners.only)),
            device=job.miners.device,
            memory=max(job.miners.memory or 0, outline.memory),
            replay_memory=outline.replay_memory,
            published=outline.published,
        )

    def quote(self, tariff: Tariff, home: Home) -> Quote:
        """Price the job, waiting a few seconds for a network's prices. Raise as `costs` does."""
        return Quote(
            tariff=tariff,
            spec=self.spec(tariff),
            costs=self.costs(tariff),
            rounds=self.outline.tasks,
            durations=self.outline.durations,
            own_speed=self.own_speed(),
            supply=self.survey(tariff, home),
            warnings=self.notes,
            coordinator_fee=self.planned_units * self.coordinator_fee(tariff),
            hands_off=self.hands_off,
            transfers=self.transfers(),
        )

    def costs(self, tariff: Tariff) -> Costs:
        """Return the job's costs, or raise `InputError` if the budget may not cover them."""
        spec, pay, budget = self.spec(tariff), self.job.pay, self.job.pay.escrow(tariff)
        rate = self._rate(tariff)
        dearest = dearest_price(tariff.going_rate, spec)
        stated = None if pay.max_price is None else min(tariff.parse(pay.max_price), dearest)
        max_price = default_max_price(rate, spec) if stated is None else stated
        closing_fee = tariff.closing_cost if max_price or rate else 0
        bond = required_bond(spec, max_price, self.outline.tasks)
        costs = Costs(
            shards=self.outline.shards,
            units=self.outline.units,
            max_price=max_price,
            fees=verifier_fee(rate, spec) * tariff.committee_size + self._extra_fee(tariff),
            closing_fee=closing_fee,
            rent=rent(bond, closing_fee, self._lasting(tariff, spec)),
        )
        if not budget and rate:
            raise InputError(
                f"A budget of nothing is too small, since this network takes no free jobs. The job "
                f"can cost {tariff.show(costs.least_budget)}: raise pay.budget."
            )
        if budget < costs.least_budget:
            raise InputError(
                f"The budget of {tariff.show(budget)} is too small: the job can cost "
                f"{tariff.show(costs.least_budget)}. Raise pay.budget, or {self.outline.smaller}."
            )
        return costs

    def max_cost(self, tariff: Tariff) -> int:
        return self.costs(tariff).max_cost(self.job.pay.escrow(tariff))

    def escrow(self, tariff: Tariff) -> int:
        """Return what is escrowed. A coordinator gets no more to spend than `max_cost`."""
        return self.max_cost(tariff) if self.hands_off else self.job.pay.escrow(tariff)

    def coordinator_fee(self, tariff: Tariff) -> int:
        """Return what a coordinator would earn for each unit."""
        rate, spec, shards = self._rate(tariff), self.spec(tariff), self.outline.shards
        closing_fee = tariff.closing_cost if rate else 0
        return coordinator_fee(rate, closing_fee, spec, shards, self.planned_units)

    def terms(self, network: Network, poster: str, now: int) -> Terms:
        spec, costs = self.spec(network), self.costs(network)
        return Terms(
            poster=poster,
            spec=spec.digest,
            committee=network.committee,
            threshold=network.threshold,
            shards=costs.shards,
            budget=self.escrow(network),
            max_price=costs.max_price,
            fee=(costs.fees - self._extra_fee(network)) // network.committee_size,
            deadline=now + self._lasting(network, spec),
            salt=new_salt(),
        )

    def _rate(self, tariff: Tariff) -> int:
        is_free = tariff.takes_free_jobs and not self.job.pay.escrow(tariff)
        return 0 if is_free else tariff.going_rate

    def _extra_fee(self, tariff: Tariff) -> int:
        return self.coordinator_fee(tariff) if self.hands_off else 0

    def _lasting(self, tariff: Tariff, spec: Spec) -> int:
        """Return the seconds from the job's opening to its deadline."""
        slowest, timing = SLOW_MINER * self.outline.durations.on_equals, tariff.timing
        wanted = max(timing.job, 2 * slowest + 4 * spec.quiet_seconds)
        return math.ceil(min(wanted, timing.longest_job - timing.chain))


def survey_supply(tariff: Tariff, home: Home) -> Supply | None:
    # On a private network the only member's key at hand may be locked.
    with suppress(InputError):
        return survey(tariff, home, times_link=True) if isinstance(tariff, Network) else None
    return None


@dataclass(frozen=True)
class JobContext:
    """A scheduler reaches the job's folder, the node and the leases through this."""

    folder: JobFolder
    node: NodeContext
    blobs: JobBlobs
    computer: JobComputer
    pool: LeasePool
    tracker: Tracker


class Scheduler(Protocol):
    """A scheduler hands out one kind of job's tasks. `run_job` sees to the escrow and refund."""

    @property
    def is_complete(self) -> bool: ...

    async def work(self) -> None:
        """Carry on from whatever is stored, until `is_complete`. It may be cancelled.

        `ShortageError`, `UnworkableError` and `TaskError` fail the job. Other errors pause it.
        """

    async def drop_false_work(self) -> bool:
        """Forget work that a closed lease was not paid for. Return whether to `work` again."""

    async def write_output(self) -> Path | None:
        """Write the output once every lease is closed, and return the folder for the receipt."""


MakeScheduler = Callable[[JobContext], Scheduler]
