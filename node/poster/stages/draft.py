"""Turns a pipeline's plan into a job's spec, and terms that last until the budget is spent."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

from market.base.blobs import MAX_BLOB_BYTES
from market.base.errors import InputError
from market.base.record import Record
from market.protocol.messages import FRESH_STATE
from market.protocol.runs import MAX_STAGE_BLOBS, RUN_BYTES, Tally, log_entry, log_header
from market.protocol.spec import FULL_COVERAGE, Spec
from market.protocol.task import Task
from market.settings.network import Tariff
from node.poster.hiring.quote import Durations
from node.poster.scheduler import Draft, Outline
from node.poster.stages.interface import PipelinePlan
from node.poster.stages.recruiter import least_lease_units

_SLOW_MINER = 25 * 10**9
"""A slow miner does this many operations a second."""
_SLOW_LINK = 5_000_000
"""This is in bytes a second. A miner has several task times to fetch a stage, so less will do."""
_WITH_STATE = 5
"""A miner fetches this multiple of the weights if a snapshot adds their gradients and moments."""
_LOG_MARGIN = 1024
_MAX_UNITS = 2**32 - 1


class StoredPlan(Record):
    version: Literal[1] = 1
    memory: tuple[int, ...]
    """The memory that each stage needs, in bytes."""


@dataclass(frozen=True)
class PipelineDraft(Draft):
    pipeline: PipelinePlan
    task_units: int = 1
    """The most work that one false task can save its miner. Bonds are based on it."""
    coverage: float = 1

    def within_budget(self, tariff: Tariff) -> Self:
        """Size the tasks by what a false one could save, as far as the budget pays for that."""
        if self.job.audit.inexact:
            raise InputError("Stages are checked bit for bit, so audit.inexact cannot be used.")
        if any(len(stage.blobs) > MAX_STAGE_BLOBS for stage in self.pipeline.stages):
            raise InputError(f"A stage has over {MAX_STAGE_BLOBS} blobs. Use more stages.")
        draft = self._sized(tariff, self._choose_coverage())
        costs = draft.costs(tariff)
        least = least_lease_units(draft.spec(tariff), costs.max_price, tariff.going_rate)
        if replace(costs, units=least).least_budget > self.job.pay.escrow(tariff):
            raise InputError(
                f"With {draft.coverage:.2%} of the work replayed, cheating would pay unless the "
                "bond were larger than miners accept. Raise audit.coverage, or lower pay.max_price."
            )
        return draft

    @property
    def plan(self) -> Record:
        return StoredPlan(memory=tuple(stage.memory for stage in self.pipeline.stages))

    @cached_property
    def outline(self) -> Outline:
        plan = self.pipeline
        blobs = (b for each in (*plan.stages, plan.probe_stage) for b in (*each.blobs, each.state))
        sizes = (self._size(blob) for blob in blobs if blob)
        largest = max(RUN_BYTES, plan.max_blob_bytes + _LOG_MARGIN, *sizes)
        if largest > MAX_BLOB_BYTES:
            raise InputError(
                f"A stage's state or weights may take {largest >> 30} GiB in one piece, and the "
                f"limit is {MAX_BLOB_BYTES >> 30}. Use more stages."
            )
        return Outline(
            kind=plan.kind,
            work=plan.work,
            inputs=plan.inputs,
            probe=self._probe(),
            effort=plan.effort,
            task_units=self.task_units,
            max_blob_bytes=largest,
            longest_task=0,
            shards=len(plan.stages),
            units=self.task_units,
            tasks=1,
            durations=Durations(shard=0, overhead=0, local=0),
            smaller="use fewer stages",
            memory=plan.worker_memory + min(stage.memory for stage in plan.stages),
            replay_memory=plan.worker_memory + max(s.memory for s in plan.stages) + RUN_BYTES,
        )

    def spec(self, tariff: Tariff) -> Spec:
        plan, spec = self.pipeline, super().spec(tariff)
        fetched = max(
            min(stage.memory, _WITH_STATE * sum(map(self._size, stage.blobs)))
            for stage in plan.stages
        )
        units = min(self.task_units, plan.call_units)
        slowest = units * plan.effort / _SLOW_MINER + fetched / _SLOW_LINK
        seconds = tariff.timing.task_seconds(slowest)
        coverage = round(self.coverage * FULL_COVERAGE)
        return spec.model_copy(update={"task_seconds": seconds, "coverage": coverage})

    def max_cost(self, tariff: Tariff) -> int:
        return self.job.pay.escrow(tariff)

    def _lasting(self, tariff: Tariff, spec: Spec) -> int:
        return math.ceil(tariff.timing.longest_job - tariff.timing.chain)

    def _choose_coverage(self) -> float:
        """Return the share of tasks to replay: the caller's choice, or what the states call for.

        A sample would most likely miss the one task that forges a state. So a state that lasts to
        the end, and that the caller may then save, is checked after every task. So is an answer.
        """
        plan, audit = self.pipeline, self.job.audit
        is_whole = plan.state_units is None or plan.replays_cheaply
        return 1 if is_whole and "coverage" not in audit.model_fields_set else audit.coverage

    def _sized(self, tariff: Tariff, coverage: float) -> Self:
        """Count in a task the work that its state feeds, unless every task is replayed."""
        plan, draft = self.pipeline, replace(self, task_units=1, coverage=coverage)
        fed = _MAX_UNITS if plan.state_units is None else plan.state_units
        most = min(plan.call_units + (fed if coverage < 1 else 0), _MAX_UNITS)
        costs, budget = draft.costs(tariff), self.job.pay.escrow(tariff)
        return replace(draft, task_units=costs.units_within(budget // costs.shards, most))

    def _probe(self) -> Task:
        plan, tally = self.pipeline, Tally.start(FRESH_STATE, 0)
        entries = (log_entry(call.data) for call in plan.probe_calls)
        self.store.write(b"".join((log_header(FRESH_STATE, 0), *entries)))
        for call in plan.probe_calls:
            tally = tally.with_call(call.data, call.units)
        return tally.task(plan.probe_stage.state, plan.probe_stage.blobs)

    def _size(self, blob: str) -> int:
        return self.store.path(blob).stat().st_size
