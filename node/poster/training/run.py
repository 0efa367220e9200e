"""Drafts a training job, drives it round by round, and takes it back to before any false work."""

import gc
import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Annotated, Literal, Self

import trio
from pydantic import Field

from market.base.blobs import WriteBlob
from market.base.errors import OutOfMemoryError, TaskError, WorkerError
from market.base.files import WriteError
from market.base.record import Digest, Record
from market.compute.training.plan import Coding, Training, UpgradedPlan, merge_step, pooled_step
from market.compute.training.review import MOST_BATCHES
from market.compute.training.trainer import GLANCE_STEPS
from market.protocol import training_rounds as rules
from market.protocol.bound import Findings
from market.protocol.kinds import TRAINING
from market.protocol.pacing import most_units
from market.protocol.task import Recipe
from market.protocol.training_rounds import TRAINING_ROUNDS, Round, TrainingRounds
from market.settings.jobfile import JobSettings
from node.blobs.store import BlobStore
from node.poster.hiring.quote import Durations, Transfers, measure_own_speed
from node.poster.records.folder import JobState, Score, Trained
from node.poster.records.prepared import Prepared
from node.poster.scheduler import Draft, JobContext, Outline
from node.poster.training.card import Outcome
from node.poster.training.events import EventLog
from node.poster.training.losses import read_trained
from node.poster.training.output import write_output
from node.poster.training.scoring import Scores, least_gap, scored_rounds
from node.runtime.driver import MachineDriver
from node.system.waiting import blocking, every, ungrouped
from node.worker.calls import Evaluate, Review
from node.worker.process import Product

log = logging.getLogger(__name__)

_LOGGING_SECONDS = 1
_LARGE_STEP = 10**10
_STATE, _ROUNDED_STATE = 12, 1.5
"""A carried state travels in about this many bytes a parameter."""
_BUSY_MACHINE = 10
"""Scoring or a review may take this many times as long as the rehearsal suggests."""


class TrainingPlan(Record):
    version: Literal[1, 2] = 2
    prepared: Prepared
    follows_pace: bool
    keep: Literal["best", "last"] = "last"
    patience: Annotated[int, Field(ge=1)] | None = None
    score_gap: Annotated[int, Field(ge=1)] | None = None
    """At least this many steps lie between two scores. Version 1 does not say."""

    @property
    def needs_scores(self) -> bool:
        """Whether the scores in mid-run decide anything, and are not only shown."""
        return self.keep == "best" or self.patience is not None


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
        if prepared.effort > _LARGE_STEP:
            gc.collect()  # Tracing leaves cycles that hold the whole model.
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
            inputs=(*training.inputs, *filter(None, [prepared.published])),
            published=prepared.published,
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
        train, training, found = self.job.train, self.training, self.prepared.description
        held_out = found.held_out / training.step_rows if found else GLANCE_STEPS
        return TrainingPlan(
            prepared=self.prepared,
            follows_pace=train.balance,
            keep=train.keep,
            patience=train.patience,
            score_gap=least_gap(training, min(held_out, GLANCE_STEPS)),
        )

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

    def transfers(self) -> Transfers:
        training, prepared = self.training, self.prepared
        published = {each.digest for each in training.frozen if each.keys}
        shared = {prepared.work, prepared.checkpoint, *training.inputs} - published
        streams = (training.stream(shard) for shard in range(training.shards))
        chunks = {chunk for each in streams for chunk in each.digests(range(training.steps))}
        tasks, update = training.shards * len(training.rounds), prepared.update_bytes
        returned = (training.shards - 1) * update
        coding = training.compression
        assert isinstance(coding, Coding)
        if training.merge.is_pooled:
            returned = coding.for_means.usual_bytes(training.layout)
        return Transfers(
            shared=self.on_the_wire(shared),
            published=sum(self.store.path(blob).stat().st_size for blob in published),
            data=self.on_the_wire(chunks),
            results=tasks * update,
            merges=tasks * returned,
            state=round(prepared.parameters * (_ROUNDED_STATE if coding.rounds_state else _STATE)),
        )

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
        self._trained: tuple[Trained, ...] = ()
        gap = self._stored.score_gap or least_gap(self.plan, GLANCE_STEPS)
        self._scored = scored_rounds(self.plan.rounds, gap)
        first = self.prepared.checkpoint
        self._scores = Scores(self.plan, first, blobs.store, self._tracker, self._metrics)
        rounds = tuple(context.folder.rounds())
        self._scores.keep_only(rounds)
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
        losses = self._scores.losses(self.rounds, self._scored)
        has_stopped = rules.is_out_of_patience(losses, self._stored.patience)
        return has_stopped or len(self.rounds) == len(self.plan.rounds)

    async def work(self) -> None:
        await self._upgrade()
        await self._read_trained()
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
                self._note_trained(self._trained + await blocking(self._append, merged))
                tracker.note_traffic("poster", self._context.blobs.traffic)
                tracker.update(rounds_done=len(self.rounds) + 1, train_seconds=merged.seconds)
            case rules.ScoreRound(number):
                # Cancelling a call would cost the worker, which the last score needs.
                with trio.CancelScope(shield=True):
                    return await self._scores.glance(self.rounds, number)
            case rules.Rewind(rounds):
                self._scores.keep_only(rounds)
                self._note_trained(self._trained[: len(rounds)])
                tracker.update(rounds_done=len(rounds))
                pool.start_fresh()
                with trio.CancelScope(shield=True):
                    await blocking(folder.write_journal, rounds)
        return None

    async def score_last(self) -> None:
        await self._scores.score(self.rounds, len(self.rounds))

    async def write_output(self) -> Path | None:
        if not (rounds := self.rounds):
            return None
        await self._upgrade()
        await self._read_trained()
        # A job that comes back from its coordinator has none of its own scores yet.
        due = [n for n in self._scored if n <= len(rounds)] if self._stored.needs_scores else []
        for number in due:
            await self._scores.glance(rounds, number)
        kept = await self._scores.choose(rounds, due if self._stored.keep == "best" else ())
        files = (await self._evaluate("export", self._scores.checkpoint(rounds, kept))).blobs
        record, store, key = self._tracker.record, self._context.blobs.store, self.node.key
        outcome = Outcome(record.id, self.plan, len(rounds), kept, self._curve)
        model = await blocking(
            write_output, record, self.prepared, rounds, outcome, self._trained, files, store, key
        )
        with closing(self._event_log()) as events:
            await blocking(events.write, self._trained, self._curve)
        self._tracker.update(model=str(model))
        return Path(record.out)

    @property
    def _curve(self) -> tuple[Score, ...]:
        return self._tracker.progress.curve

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
        # Scores that decide nothing are not made up for, if an earlier process has not left them.
        scored = [n for n in self._scored if self._stored.needs_scores or n >= len(rounds)]
        return TrainingRounds(
            plan=self._upgraded or self.plan,
            first_checkpoint=self.prepared.checkpoint,
            rounds=rounds,
            follows_pace=self._stored.follows_pace,
            is_training=is_training,
            scored=scored,
            losses=self._scores.losses(rounds, scored),
            patience=self._stored.patience,
            seconds=self._tracker.progress.train_seconds,
        )

    async def _run_machine(self, *, is_training: bool) -> None:
        self.state = self._start_from(self.rounds, is_training=is_training)
        with ungrouped():
            async with self.running() as nursery:
                # A coordinator writes no output.
                if is_training and self.node.account.address == self._tracker.record.payer:
                    nursery.start_soon(self._keep_logging)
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

    def _append(self, merged: Round) -> tuple[Trained, ...]:
        self._context.folder.append_to_journal(merged)
        return read_trained(self.plan, [merged], len(self.rounds), self._context.blobs.store)

    async def _read_trained(self) -> None:
        """Read the training losses of the rounds that an earlier process merged."""
        known, store = len(self._trained), self._context.blobs.store
        earlier = await blocking(read_trained, self.plan, self.rounds[known:], known, store)
        self._note_trained(self._trained + earlier)

    def _note_trained(self, trained: tuple[Trained, ...]) -> None:
        self._trained = trained
        self._tracker.update(trained=trained[-1] if trained else None)

    async def _keep_logging(self) -> None:
        """Trouble with the output folder does not stop the training. The job's end reports it."""
        await self.until(lambda state: state.rounds)
        events = self._event_log()
        with suppress(WriteError), closing(events):
            while True:
                await blocking(events.write, self._trained, self._curve)
                await trio.sleep(_LOGGING_SECONDS)

    def _event_log(self) -> EventLog:
        record = self._tracker.record
        return EventLog(Path(record.out), record.id, record.created)

    async def _metrics(
        self, action: Literal["glance", "score"], checkpoint: Digest
    ) -> dict[str, float]:
        return (await self._evaluate(action, checkpoint)).numbers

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
