"""Checks a batch job, groups its inputs into tasks, and prices it, on the poster's machine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from blake3 import blake3

from market.base.blobs import digest_of
from market.base.errors import InputError
from market.base.record import Digest
from market.compute.batch.groups import PROBE, pack_inputs
from market.compute.batch.work import Work, memory_needed
from market.protocol.confirming import Confirm, choose_confirm, count_runs
from market.protocol.listings import Supply
from market.protocol.pricing import MAX_PRICE_MULTIPLE, Costs
from market.protocol.spec import FULL_COVERAGE, Spec
from market.settings.jobfile import BatchSettings
from market.settings.network import Tariff
from market.settings.request import ANY_BUDGET
from node.blobs.store import BlobStore
from node.poster.batch.inputs import Input
from node.poster.batch.plan import BatchPlan, Group
from node.poster.batch.rehearsal import ProgramRehearsal, rehearse
from node.poster.hiring.quote import TASK_OVERHEAD_SECONDS, Durations, Transfers
from node.poster.scheduler import SLOW_MINER, Draft, Outline, survey_supply
from node.system.cores import count_cores
from node.system.home import Home

_LIMITS = {"fuel", "seconds", "memory", "output"}
_DEFAULT_SHARDS = 2
_MOST_DEFAULT_SHARDS = 16
_MOST_INPUTS = 128
_MOST_INPUT_BYTES = 4 << 20
_MOST_OUTPUT_BYTES = 16 << 20
_ONE_MINER = (
    "Only one miner online can take this job, which will fail unless a second comes to confirm "
    'its outputs. audit.confirm = "replay" needs only one.'
)


@dataclass(frozen=True)
class _CostsEitherWay(Costs):
    """The listings choose how outputs are confirmed, so the limit is that of the dearer way."""

    other: Costs = field(kw_only=True)

    def max_cost(self, budget: int) -> int:
        return max(super().max_cost(budget), self.other.max_cost(budget))


@dataclass(frozen=True)
class BatchDraft(Draft):
    job: BatchSettings
    rehearsal: ProgramRehearsal
    grouped: BatchPlan
    shards: int
    data_digest: Digest
    """The digest of the inputs' names and contents."""
    supply: Supply | None
    miners: int
    """This many of the listed miners are likely to bid."""

    @classmethod
    def make(
        cls,
        job: BatchSettings,
        inputs: Sequence[Input],
        tariff: Tariff,
        home: Home,
        store: BlobStore,
        _scratch: Path,
    ) -> Self:
        rehearsal, supply = rehearse(job.task, inputs, store), survey_supply(tariff, home)
        work = rehearsal.work
        if work.longest_seconds > (allowed := tariff.timing.task_seconds(math.inf)):
            raise InputError(
                f"One input could take a slow miner {work.longest_seconds:,.0f} s, and the network "
                f"allows a task {allowed:,}. Lower task.{work.meter}."
            )
        able = _count_miners(job, work, tariff, supply)
        usual = min(_MOST_DEFAULT_SHARDS, able or len(job.miners.only) or _DEFAULT_SHARDS)
        shards = min(len(inputs), job.task.shards or usual)
        confirm = _confirm_for(job, len(inputs), able if supply else shards)
        shards = max(shards, count_runs(confirm))
        groups, hashes = [], dict[str, bytes]()
        # A slow machine must run a group in the usual time, if each input uses all that it may.
        fitting = tariff.timing.task // work.longest_seconds, _MOST_OUTPUT_BYTES // work.output
        most = max(1, int(min(_MOST_INPUTS, *fitting)))
        for group in cut_groups([each.size for each in inputs], shards, most):
            contents = [inputs[index].read() for index in group]
            groups.append(Group(blob=store.write(pack_inputs(contents)), inputs=group))
            for index, content in zip(group, contents, strict=True):
                hashes[inputs[index].name] = blake3(content).digest()
        names = tuple(each.name for each in inputs)
        plan = BatchPlan(names=names, groups=tuple(groups), confirm=confirm)
        hasher = blake3()
        for name in sorted(hashes):
            hasher.update(name.encode(errors="surrogateescape") + b"\0" + hashes[name])
        return cls(job, store, rehearsal, plan, shards, "0x" + hasher.hexdigest(), supply, able)

    @property
    def plan(self) -> BatchPlan:
        return self.grouped

    @cached_property
    def outline(self) -> Outline:
        work, groups = self.rehearsal.work, self.plan.groups
        most = max(len(group.inputs) for group in groups)
        largest, program = self._size(*{group.blob for group in groups}), self._size(*work.inputs)
        inputs, runs = len(self.plan.names), count_runs(self.plan.confirm)
        tasks = math.ceil(runs * len(groups) / self.shards)
        memory = memory_needed(work, most, largest + 2 * program)
        return Outline(
            kind=work.kind,
            needs=work.needs,
            work=self.store.write(work.encode()),
            inputs=work.inputs,
            probe=PROBE,
            effort=work.effort,
            task_units=most,
            max_blob_bytes=max(largest, work.largest_output(most)),
            memory=memory,
            replay_memory=memory,
            longest_task=self.rehearsal.loading + most * work.longest_seconds / SLOW_MINER,
            shards=self.shards,
            units=math.ceil(runs * inputs / self.shards),
            tasks=tasks,
            durations=self._durations(tasks),
            smaller=f"lower task.{work.meter}",
        )

    @property
    def totals(self) -> dict[str, int]:
        return {"inputs": len(self.plan.names)}

    @property
    def facts(self) -> dict[str, object]:
        limits = self.rehearsal.work.model_dump(include=_LIMITS)
        counts = {"inputs": len(self.plan.names), "tasks": len(self.plan.groups)}
        layout = {"shards": self.shards, "confirm": self.plan.confirm}
        return {**counts, "data_digest": self.data_digest, **layout, **limits}

    @property
    def notes(self) -> Sequence[str]:
        if self.plan.confirm == "miner" and self.supply and self.miners == 1:
            return (*self.rehearsal.notes, _ONE_MINER)
        return self.rehearsal.notes

    @property
    def content(self) -> Digest:
        """The limits are left out, since those that no setting states come from a timed run."""
        work = self.rehearsal.work.model_dump_json(exclude=_LIMITS)
        return digest_of((work + self.data_digest).encode())

    def survey(self, tariff: Tariff, home: Home) -> Supply | None:
        return self.supply

    def transfers(self) -> Transfers:
        """The outputs' size is not known in advance, so it is left out."""
        inputs = self.on_the_wire({group.blob for group in self.plan.groups})
        return replace(super().transfers(), data=count_runs(self.plan.confirm) * inputs)

    def spec(self, tariff: Tariff) -> Spec:
        spec = super().spec(tariff)
        is_replayed = self.plan.confirm == "replay"
        return spec.model_copy(update={"coverage": FULL_COVERAGE}) if is_replayed else spec

    def costs(self, tariff: Tariff) -> Costs:
        costs, inputs = super().costs(tariff), len(self.plan.names)
        ways = {_confirm_for(self.job, inputs, miners) for miners in (0, inputs)}
        if not (others := ways - {self.plan.confirm}):
            return costs
        pay = self.job.pay.model_copy(update={"budget": ANY_BUDGET})
        other = replace(
            self,
            job=self.job.model_copy(update={"pay": pay}),
            grouped=self.plan.model_copy(update={"confirm": others.pop()}),
        )
        return _CostsEitherWay(**vars(costs), other=Draft.costs(other, tariff))

    def _durations(self, tasks: int) -> Durations:
        inputs, one, confirm = len(self.plan.names), self.rehearsal.seconds, self.plan.confirm
        seconds, cores = inputs * one, count_cores()
        shard = count_runs(confirm) * seconds / self.shards
        overhead = self.rehearsal.loading + tasks * TASK_OVERHEAD_SECONDS
        overhead += one * (confirm == "replay")
        return Durations(shard=shard, overhead=overhead, local=seconds / min(inputs, cores))

    def _size(self, *blobs: Digest) -> int:
        return max((self.store.path(blob).stat().st_size for blob in blobs), default=0)


def cut_groups(sizes: Sequence[int], shards: int, most: int) -> list[tuple[int, ...]]:
    """Return groups of indices into `sizes`. The largest inputs go first, so that none ends last.

    Groups start small, since a lease's early tasks are the likeliest to be replayed. They end
    small, so that the miners finish together.
    """
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    groups, start = [], 0
    while start < len(order):
        count = min(most, 1 + start // shards, (len(order) - start) // (3 * shards))
        count = max(1, min(count, _MOST_INPUT_BYTES // max(1, sizes[order[start]])))
        groups.append(tuple(order[start : start + count]))
        start += count
    return groups


def _confirm_for(job: BatchSettings, inputs: int, online: int) -> Confirm:
    if job.audit.confirm or job.audit.coverage == 1:
        return job.audit.confirm or "replay"
    limits = inputs, job.task.shards or inputs, len(set(job.miners.only)) or inputs
    return choose_confirm(min(online, *limits))


def _count_miners(job: BatchSettings, work: Work, tariff: Tariff, supply: Supply | None) -> int:
    """Return how many of the miners online are likely to bid."""
    named, able = job.miners.only, 0
    most = math.inf if job.pay.max_price else MAX_PRICE_MULTIPLE * tariff.going_rate
    for resource in supply.resources if supply else ():
        listing = resource.listing.message
        is_wanted = listing.rate <= most and (not named or listing.miner in named)
        can_bond = bool(resource.stake) or not listing.rate
        able += is_wanted and can_bond and {work.kind, *work.needs} <= set(listing.kinds)
    return able
