"""Drafts a training job, drives it round by round, and takes it back to before any false work."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Literal, Self

import trio

from market.base.blobs import WriteBlob
from market.base.errors import OutOfMemoryError, TaskError, WorkerError
from market.base.record import Digest, Record
from market.compute.training.plan import Training, UpgradedPlan, merge_step, pooled_step
from market.compute.training.review import MOST_BATCHES
from market.protocol import training_rounds as rules
from market.protocol.bound import Findings
from market.protocol.kinds import TRAINING
from market.protocol.pacing import most_units
from market.protocol.task import Recipe
from market.protocol.training_rounds import TRAINING_ROUNDS, Round, TrainingRounds
from market.settings.jobfile import JobSettings
from node.blobs.store import BlobStore
from node.poster.hiring.quote import Durations, measure_own_speed
from node.poster.records.folder import JobState, Score
from node.poster.records.prepared import Prepared
from node.poster.records.verdict import needs_exact_start
from node.poster.scheduler import Draft, JobContext, Outline
from node.poster.training.output import write_output
from node.runtime.driver import MachineDriver
from node.system.waiting import blocking, every, ungrouped
from node.worker.calls import Evaluate, Review
from node.worker.client import Product

log = logging.getLogger(__name__)

_SCORING_SHARE = 1 / 40
"""Scoring holds up the next merge, so it gets at most this share of the time."""
_LEAST_SCORING_PAUSE = 0.5
_BUSY_MACHINE = 10
"""Scoring or a review may take this many times as long as the rehearsal suggests."""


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


class TrainingRun(MachineDriver[TrainingRounds]):
    def __init__(self, context: JobContext) -> None:
        self._context, self._tracker, blobs = context, context.tracker, context.blobs
        self._stored = context.folder.plan(TrainingPlan)
        self.prepared = self._stored.prepared
        self.plan = Training.decode(blobs.store.read(self.prepared.work))
        self._upgraded: UpgradedPlan | None = None
        self._has_room_for_trials = True
        rounds = tuple(context.folder.rounds())
        super().__init__(context.node, TRAINING_ROUNDS, self._start_from(rounds, is_training=False))
        context.folder.write_journal(rounds)
        blobs.learn(merged.recipe for merged in rounds)
        blobs.access.hidden = set(self.prepared.private) - set(blobs.spec.inputs)
        self._tracker.update(rounds_done=len(rounds))

    @property
    def rounds(self) -> tuple[Round, ...]:
        return self.state.rounds

    @property
    def is_complete(self) -> bool:
        return len(self.rounds) == len(self.plan.rounds)

    async def work(self) -> None:
        await self._upgrade()
        await self._run_machine(is_training=True)

    async def drop_false_work(self) -> bool:
        """Go back to before the first round with work that a closed lease was not paid for."""
        before = len(self.rounds)
        await self._run_machine(is_training=False)
        return len(self.rounds) < before

    async def carry_out(self, work: object) -> object:
        folder, pool, tracker = self._context.folder, self._context.pool, self._tracker
        match work:
            case rules.ReadLeases():
                return rules.Leases(await pool.closed_leases(), *pool.paces_and_reserves())
            case rules.Staff(assign):
                await pool.staff(*assign)
                tracker.update(state=JobState.RUNNING)
            case rules.Assign():
                return await pool.perform(*work)
            case rules.Review():
                return await self._review(work)
            case rules.AskForReplays(doubted, _):
                passed = await every(partial(pool.ask_for_replay, c) for c in doubted.values())
                return list(compress(doubted, passed))
            case rules.Merge():
                return await self._merge(work)
            case rules.Append(merged):
                await blocking(folder.append_to_journal, merged)
                tracker.note_traffic("poster", self._context.blobs.traffic)
                tracker.update(rounds_done=len(self.rounds) + 1, train_seconds=merged.seconds)
            case rules.Rewind(rounds):
                curve = tuple(each for each in tracker.progress.curve if each.round <= len(rounds))
                tracker.update(rounds_done=len(rounds), curve=curve)
                pool.start_fresh()
                with trio.CancelScope(shield=True):
                    await blocking(folder.write_journal, rounds)
        return None

    async def score(self, action: Literal["glance", "score"] = "score") -> None:
        done, checkpoint = len(self.rounds), self.state.checkpoint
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
        await self._upgrade()
        try:
            await self.score()
            await self._score_start()
        except TaskError as error:
            log.warning("Cannot score the model. %s", error)
        files = (await self._evaluate("export", self.state.checkpoint)).blobs
        record, curve = self._tracker.record, self._tracker.progress.curve
        store, key = self._context.blobs.store, self.node.key
        model = await blocking(
            write_output, record, self.prepared, self.rounds, curve, files, store, key
        )
        self._tracker.update(model=str(model))
        return Path(record.out)

    async def _upgrade(self) -> None:
        """Give a job of the first release its programs. They come out the same at every resume."""
        if self.plan.version > 1 or self._upgraded:
            return
        blobs = self._context.blobs

        def upgrade() -> None:
            from node.poster.models.released import upgrade_job  # This loads torch.

            largest, store = blobs.spec.max_blob_bytes, blobs.store
            found = upgrade_job(self.prepared, largest, store.read, store.write)
            self.prepared, self._upgraded = found.prepared, UpgradedPlan(self.plan, found.pieces)

        await blocking(upgrade)
        blobs.access.hidden |= set(self.prepared.private) - set(blobs.spec.inputs)

    def _start_from(self, rounds: tuple[Round, ...], *, is_training: bool) -> TrainingRounds:
        return TrainingRounds(
            plan=self._upgraded or self.plan,
            first_checkpoint=self.prepared.checkpoint,
            rounds=rounds,
            follows_pace=self._stored.follows_pace,
            is_training=is_training,
            seconds=self._tracker.progress.train_seconds,
        )

    async def _run_machine(self, *, is_training: bool) -> None:
        self.state = self._start_from(self.rounds, is_training=is_training)
        with ungrouped():
            async with self.running() as nursery:
                if is_training:
                    nursery.start_soon(self._keep_scoring)
                await self.until(lambda state: state.phase is rules.DONE)

    async def _review(self, work: rules.Review) -> Findings:
        tasks = tuple(each.delivery.order.task for each in work.contributions)
        updates = tuple(each.output for each in work.contributions)
        is_strict = work.is_strict and self._has_room_for_trials
        call = Review(tasks=tasks, updates=updates, earlier=work.earlier, is_strict=is_strict)
        seconds = _BUSY_MACHINE * MOST_BATCHES * len(tasks) * self.prepared.step_seconds
        try:
            return await self._context.computer.review(call, seconds)
        except OutOfMemoryError:
            if not is_strict:
                raise
        log.warning("There is too little memory to try updates here. Only their sizes are checked.")
        self._has_room_for_trials = False
        return await self._review(work)

    async def _merge(self, work: rules.Merge) -> Recipe:
        computer, updates = self._context.computer, [each.output for each in work.contributions]
        units = [each.delivery.order.task.units for each in work.contributions]
        step = merge_step(work.number, updates, units, work.bound)
        if self.plan.merge.is_pooled:
            step = pooled_step(work.number, await computer.pool(step), work.bound)
        return await computer.extend(work.base, step)

    async def _until_next_merge(self) -> None:
        rounds = self.rounds
        await self.until(lambda state: state.rounds is not rounds)

    async def _keep_scoring(self) -> None:
        if self._tracker.progress.curve:
            await self._until_next_merge()
        while True:
            start = trio.current_time()
            await self._try_scoring()
            seconds = trio.current_time() - start
            # Time spent waiting for the worker does not count.
            seconds = min(seconds, self.prepared.score_seconds)
            await trio.sleep(max(_LEAST_SCORING_PAUSE, seconds / _SCORING_SHARE))
            await self._until_next_merge()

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
        blobs = self._context.blobs
        try:
            return await self._context.computer.evaluate(call, self.prepared.private, seconds)
        except (TaskError, WorkerError):
            # If a blob is lost or damaged, that is the cause, and trying again cannot help.
            for blob in (*self.prepared.private, *blobs.spec.inputs):
                await blocking(blobs.store.read, blob)
            raise
