"""Drives a training job round by round, and takes it back to before any work that was false."""

import logging
from collections.abc import Mapping
from typing import Literal

import trio

from market.errors import TaskError
from market.lease import Lease
from market.record import Digest
from market.work.plan import Training, merge_step, pooled_step
from node.poster.crew import Crew
from node.poster.folder import JobFolder, JobState, Round, Score
from node.poster.tracker import Tracker
from node.waiting import Signal, blocking
from node.worker.calls import Evaluate
from node.worker.client import Product
from node.workspace import Workspace

log = logging.getLogger(__name__)

_SCORING_SHARE = 1 / 40
"""Scoring holds up the next merge, so it gets at most this share of the time."""
_LEAST_SCORING_PAUSE = 0.5
_BUSY_MACHINE = 10
"""Scoring may take this many times as long as the rehearsal suggests."""


class TrainingRun:
    def __init__(
        self, folder: JobFolder, workspace: Workspace, crew: Crew, tracker: Tracker
    ) -> None:
        self.prepared = tracker.record.prepared
        self.plan = Training.decode(workspace.store.read(self.prepared.work))
        self.rounds = folder.rounds()
        self._folder = folder
        self._workspace = workspace
        self._crew = crew
        self._tracker = tracker
        self._examined: set[Digest] = set()
        self._signal = Signal()
        self._started: float | None = None
        folder.write_rounds(self.rounds)
        workspace.learn(merged.recipe for merged in self.rounds)
        workspace.hidden = frozenset(self.prepared.private) - set(workspace.spec.inputs)
        tracker.update(rounds_done=len(self.rounds))

    @property
    def checkpoint(self) -> Digest:
        return self.rounds[-1].recipe.target if self.rounds else self.prepared.checkpoint

    @property
    def is_complete(self) -> bool:
        return len(self.rounds) == len(self.plan.rounds)

    async def train(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_scoring)
            while await self.drop_false_work() or not self.is_complete:
                await self._run_round()
            nursery.cancel_scope.cancel()

    async def drop_false_work(self) -> bool:
        """Go back to before the first round with work that a closed lease was not paid for."""
        closed = await self._crew.closed_leases()
        fresh = {name: lease for name, lease in closed.items() if name not in self._examined}
        self._examined.update(fresh)
        rounds = enumerate(self.rounds if fresh else ())
        first = next((index for index, merged in rounds if _is_false(merged, fresh)), None)
        if first is None:
            return False
        log.warning("Going back to round %d, before the first bad update.", first + 1)
        del self.rounds[first:]
        curve = tuple(score for score in self._tracker.progress.curve if score.round <= first)
        self._tracker.update(rounds_done=first, curve=curve)
        self._crew.start_fresh()
        await blocking(self._folder.write_rounds, self.rounds)
        return True

    async def score(self, action: Literal["glance", "score"] = "score") -> None:
        done, checkpoint = len(self.rounds), self.checkpoint
        metrics = (await self._evaluate(action)).numbers
        is_current = done <= len(self.rounds) and (
            done == 0 or self.rounds[done - 1].recipe.target == checkpoint
        )
        if is_current:
            step = self.plan.rounds[done - 1].stop if done else 0
            earlier = [score for score in self._tracker.progress.curve if score.round < done]
            self._tracker.update(curve=(*earlier, Score(round=done, step=step, metrics=metrics)))

    async def export(self) -> dict[str, Digest]:
        return (await self._evaluate("export")).blobs

    async def _run_round(self) -> None:
        plan, index, base = self.plan, len(self.rounds), self.checkpoint
        recipe = self.rounds[-1].recipe if self.rounds else None
        scheduled = plan.rounds[index]
        units = [len(scheduled)] * plan.shards
        if self._tracker.record.follows_pace:
            units = self._crew.share(len(scheduled), plan.steps - scheduled.start)
        starts = self.rounds[-1].stops if self.rounds else [0] * plan.shards
        tasks = {
            shard: plan.task(index, shard, base, recipe, range(start, start + count))
            for shard, (start, count) in enumerate(zip(starts, units, strict=True))
        }
        units_left, tasks_left = plan.steps - scheduled.stop + max(units), len(plan.rounds) - index
        if self._started is None:
            await self._crew.staff(tasks, units_left, tasks_left)
            self._started = trio.current_time() - self._tracker.progress.train_seconds
            self._tracker.update(state=JobState.RUNNING)
        done = await self._crew.perform(tasks, units_left, tasks_left)
        contributions = tuple(done[shard] for shard in tasks)
        updates = [each.update for each in contributions]
        step = merge_step(index, updates, units)
        if plan.merge.is_pooled:
            step = pooled_step(index, await self._workspace.pool(step))
        recipe = await self._workspace.extend(base, step)
        seconds = trio.current_time() - self._started
        merged = Round(recipe=recipe, contributions=contributions, seconds=round(seconds, 3))
        with trio.CancelScope(shield=True):
            await blocking(self._folder.append_round, merged)
            self.rounds.append(merged)
        self._tracker.note_traffic("poster", self._workspace.traffic)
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

    async def _evaluate(self, action: Literal["glance", "score", "export"]) -> Product:
        call = Evaluate(action=action, checkpoint=self.checkpoint, holdout=self.prepared.holdout)
        seconds = _BUSY_MACHINE * self.prepared.score_seconds
        return await self._workspace.evaluate(call, self.prepared.private, seconds)


def _is_false(merged: Round, closed: Mapping[Digest, Lease]) -> bool:
    return any(
        contribution.units > closed[lease].sound
        for contribution in merged.contributions
        if (lease := contribution.delivery.result.message.lease) in closed
    )
