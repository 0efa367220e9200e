"""Drafts a training job, drives it round by round, and takes it back to before any false work."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import trio

from market.base.blobs import WriteBlob
from market.base.errors import TaskError, WorkerError
from market.base.record import Digest, Record
from market.compute.training.plan import Training, merge_step, pooled_step
from market.protocol.kinds import TRAINING
from market.protocol.pacing import most_units
from market.settings.jobfile import JobSettings
from node.blobs.store import BlobStore
from node.poster.driver import Draft, JobContext, Outline
from node.poster.hiring.duration import Durations, measure_own_speed
from node.poster.records.folder import JobState, Round, Score
from node.poster.records.prepared import Prepared
from node.poster.records.verdict import needs_exact_start
from node.poster.training.output import write_output
from node.system.waiting import Signal, blocking
from node.worker.calls import Evaluate
from node.worker.client import Product

log = logging.getLogger(__name__)

_SCORING_SHARE = 1 / 40
"""Scoring holds up the next merge, so it gets at most this share of the time."""
_LEAST_SCORING_PAUSE = 0.5
_BUSY_MACHINE = 10
"""Scoring may take this many times as long as the rehearsal suggests."""


class TrainingPlan(Record):
    version: Literal[1] = 1
    prepared: Prepared
    follows_pace: bool


@dataclass(frozen=True)
class TrainingDraft(Draft):
    job: JobSettings
    prepared: Prepared
    training: Training

    @classmethod
    def make(
        cls,
        job: JobSettings,
        prepare: Callable[[WriteBlob, Path], Prepared],
        store: BlobStore,
        scratch: Path,
    ) -> Self:
        prepared = prepare(store.write, scratch)
        return cls(job, store, prepared, Training.decode(store.read(prepared.work)))

    @cached_property
    def outline(self) -> Outline:
        training, prepared = self.training, self.prepared
        units = max(phase.steps for phase in training.phases)
        if self.job.train.balance and training.shards > 1:
            units = most_units(units)
        return Outline(
            kind=TRAINING,
            work=prepared.work,
            inputs=training.inputs,
            probe=training.probe(prepared.checkpoint),
            effort=prepared.effort,
            split=prepared.split,
            task_units=units,
            max_blob_bytes=prepared.max_blob_bytes,
            longest_task=units * prepared.step_seconds + prepared.round_seconds,
            shards=training.shards,
            units=training.steps,
            tasks=len(training.rounds),
            durations=Durations.of(prepared, training),
            smaller="lower train.epochs" if self.job.train.epochs else "lower train.steps",
        )

    @property
    def plan(self) -> TrainingPlan:
        return TrainingPlan(prepared=self.prepared, follows_pace=self.job.train.balance)

    @property
    def totals(self) -> dict[str, int]:
        return {"rounds": len(self.training.rounds)}

    @property
    def facts(self) -> dict[str, object]:
        counted = {"examples", "data_digest", "model_digest", "parameters"}
        return self.prepared.model_dump(include=counted) | {
            "steps": self.training.steps,
            **self.totals,
        }

    def own_speed(self) -> int:
        return measure_own_speed()


class TrainingRun:
    def __init__(self, context: JobContext) -> None:
        folder, blobs, tracker = context.folder, context.blobs, context.tracker
        stored = folder.plan(TrainingPlan)
        self.prepared = stored.prepared
        self.plan = Training.decode(blobs.store.read(self.prepared.work))
        self.rounds = folder.rounds()
        self._folder = folder
        self._blobs = blobs
        self._computer = context.computer
        self._follows_pace = stored.follows_pace
        self._key = context.node.key
        self._pool = context.pool
        self._tracker = tracker
        self._examined: set[Digest] = set()
        self._signal = Signal()
        self._started: float | None = None
        folder.write_journal(self.rounds)
        blobs.learn(merged.recipe for merged in self.rounds)
        blobs.access.hidden = set(self.prepared.private) - set(blobs.spec.inputs)
        tracker.update(rounds_done=len(self.rounds))

    @property
    def checkpoint(self) -> Digest:
        return self.rounds[-1].recipe.target if self.rounds else self.prepared.checkpoint

    @property
    def is_complete(self) -> bool:
        return len(self.rounds) == len(self.plan.rounds)

    async def work(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_scoring)
            while await self.drop_false_work() or not self.is_complete:
                await self._run_round()
            nursery.cancel_scope.cancel()

    async def drop_false_work(self) -> bool:
        """Go back to before the first round with work that a closed lease was not paid for."""
        closed = await self._pool.closed_leases()
        fresh = {name: lease for name, lease in closed.items() if name not in self._examined}
        self._examined.update(fresh)
        rounds = enumerate(self.rounds if fresh else ())
        bad = (n for n, merged in rounds if any(c.is_false(fresh) for c in merged.contributions))
        if (first := next(bad, None)) is None:
            return False
        log.warning("Going back to round %d, before the first bad update.", first + 1)
        del self.rounds[first:]
        curve = tuple(score for score in self._tracker.progress.curve if score.round <= first)
        self._tracker.update(rounds_done=first, curve=curve)
        self._pool.start_fresh()
        await blocking(self._folder.write_journal, self.rounds)
        return True

    async def score(self, action: Literal["glance", "score"] = "score") -> None:
        done, checkpoint = len(self.rounds), self.checkpoint
        metrics = (await self._evaluate(action, checkpoint)).numbers
        is_current = done <= len(self.rounds) and (
            done == 0 or self.rounds[done - 1].recipe.target == checkpoint
        )
        if is_current:
            step = self.plan.rounds[done - 1].stop if done else 0
            earlier = [score for score in self._tracker.progress.curve if score.round < done]
            self._tracker.update(curve=(*earlier, Score(round=done, step=step, metrics=metrics)))

    async def write_output(self) -> Path | None:
        if not self.rounds:
            return None
        try:
            await self.score()
            await self._score_start()
        except TaskError as error:
            log.warning("Cannot score the model. %s", error)
        files = (await self._evaluate("export", self.checkpoint)).blobs
        record, curve = self._tracker.record, self._tracker.progress.curve
        store, key = self._blobs.store, self._key
        model = await blocking(
            write_output, record, self.prepared, self.rounds, curve, files, store, key
        )
        self._tracker.update(model=str(model))
        return Path(record.out)

    async def _run_round(self) -> None:
        plan, index, base = self.plan, len(self.rounds), self.checkpoint
        recipe = self.rounds[-1].recipe if self.rounds else None
        scheduled = plan.rounds[index]
        units = [len(scheduled)] * plan.shards
        if self._follows_pace:
            units = self._pool.share(len(scheduled), plan.steps - scheduled.start)
        starts = self.rounds[-1].stops if self.rounds else [0] * plan.shards
        tasks = {
            shard: plan.task(index, shard, base, recipe, range(start, start + count))
            for shard, (start, count) in enumerate(zip(starts, units, strict=True))
        }
        units_left, tasks_left = plan.steps - scheduled.stop + max(units), len(plan.rounds) - index
        if self._started is None:
            await self._pool.staff(tasks, units_left, tasks_left)
            self._started = trio.current_time() - self._tracker.progress.train_seconds
            self._tracker.update(state=JobState.RUNNING)
        done = await self._pool.perform(tasks, units_left, tasks_left)
        contributions = tuple(done[shard] for shard in tasks)
        updates = [each.output for each in contributions]
        step = merge_step(index, updates, units)
        if plan.merge.is_pooled:
            step = pooled_step(index, await self._computer.pool(step))
        recipe = await self._computer.extend(base, step)
        seconds = trio.current_time() - self._started
        merged = Round(recipe=recipe, contributions=contributions, seconds=round(seconds, 3))
        with trio.CancelScope(shield=True):
            await blocking(self._folder.append_to_journal, merged)
            self.rounds.append(merged)
        self._tracker.note_traffic("poster", self._blobs.traffic)
        self._tracker.update(rounds_done=len(self.rounds), train_seconds=seconds)
        self._signal.notify()

    async def _keep_scoring(self) -> None:
        if self._tracker.progress.curve:
            await self._signal.changed()
        while True:
            start = trio.current_time()
            await self._try_scoring()
            seconds = trio.current_time() - start
            # Time spent waiting for the worker does not count.
            seconds = min(seconds, self.prepared.score_seconds)
            await trio.sleep(max(_LEAST_SCORING_PAUSE, seconds / _SCORING_SHARE))
            await self._signal.changed()

    async def _try_scoring(self) -> None:
        try:
            # Cancelling a call would cost the worker, which the last score needs.
            with trio.CancelScope(shield=True):
                await self.score("glance")
        except TaskError as error:
            log.warning("Cannot score this checkpoint. %s", error)

    async def _score_start(self) -> None:
        """Score the starting weights on the same rows as the last ones, if the two are close."""
        if needs_exact_start(curve := self._tracker.progress.curve):
            metrics = (await self._evaluate("score", self.prepared.checkpoint)).numbers
            later = (score for score in curve if score.round)
            self._tracker.update(curve=(Score(round=0, step=0, metrics=metrics), *later))

    async def _evaluate(
        self, action: Literal["glance", "score", "export"], checkpoint: Digest
    ) -> Product:
        call = Evaluate(action=action, checkpoint=checkpoint, holdout=self.prepared.holdout)
        seconds = _BUSY_MACHINE * self.prepared.score_seconds
        blobs = self._blobs
        try:
            return await self._computer.evaluate(call, self.prepared.private, seconds)
        except (TaskError, WorkerError):
            # If a blob is lost or damaged, that is the cause, and trying again cannot help.
            for blob in (*self.prepared.private, *blobs.spec.inputs):
                await blocking(blobs.store.read, blob)
            raise
