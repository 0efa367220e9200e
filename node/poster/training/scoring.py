"""Decide which of a job's rounds are scored, score them, and choose the checkpoint to keep."""

import logging
import math
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile
from typing import Literal

from market.base.errors import PeerError, TaskError
from market.base.record import Digest
from market.compute.training.checkpoint import derive
from market.compute.training.plan import Training
from market.protocol.training_rounds import Round
from node.blobs.store import BlobStore, DamagedBlobError
from node.poster.records.folder import Glance, Score
from node.poster.records.tracker import Tracker
from node.poster.records.verdict import needs_exact_start, up_to_kept
from node.system.waiting import blocking

log = logging.getLogger(__name__)

Scoring = Callable[[Literal["glance", "score"], Digest], Awaitable[dict[str, float]]]

_STEPS_FOR_A_SCORED_STEP = 5
"""A forward pass is a third to a half of a step, so scores cost up to a tenth of a shard's work."""
_LEAST_SCORES = 10
"""A job that passes over its data this often may overfit, and gets this many whatever they cost."""
_GROWTH = 16
"""A score comes no sooner than this fraction of the steps so far after the one before."""


def least_gap(training: Training, scored_steps: float) -> int:
    """Return the fewest steps between two scores, each of which reads so many steps' rows."""
    epoch = sum(chunk.rows for chunk in training.chunks[0]) / training.step_rows
    often_enough = max(epoch, training.steps / _LEAST_SCORES)
    return max(1, math.floor(min(_STEPS_FOR_A_SCORED_STEP * scored_steps, often_enough)))


def scored_rounds(rounds: Sequence[range], gap: int) -> tuple[int, ...]:
    """Return after how many rounds each score comes. The job's end has a score of its own."""
    scored, number = list[int](), 0
    while number < len(rounds):
        scored.append(number)
        step = rounds[number].start
        due = step + max(gap, step // _GROWTH)
        number = bisect_left(rounds, due, number, key=lambda steps: steps.start)
    return tuple(scored)


class Scores:
    """This keeps the curve in a job's progress. Each method is given the journal as it stands."""

    def __init__(
        self, training: Training, first: Digest, store: BlobStore, tracker: Tracker, score: Scoring
    ) -> None:
        self._training, self._first, self._store = training, first, store
        self._tracker, self._score = tracker, score
        self._failed: set[Digest] = set()
        """These checkpoints cannot be scored, so they count as the worst."""

    def checkpoint(self, rounds: Sequence[Round], number: int) -> Digest:
        return rounds[number - 1].recipe.target if number else self._first

    def keep_only(self, rounds: Sequence[Round]) -> None:
        """Forget the scores of rounds that were taken back, also if others now have their place."""
        curve = (
            each
            for each in self._curve
            if each.round <= len(rounds)
            and (not each.glance or each.glance.checkpoint == self.checkpoint(rounds, each.round))
        )
        self._tracker.update(curve=tuple(curve))

    def losses(self, rounds: Sequence[Round], scored: Sequence[int]) -> tuple[float, ...]:
        """Return the losses of the `scored` rounds, up to the first that has none yet."""
        known = {each.glance.checkpoint: each.glance.loss for each in self._curve if each.glance}
        known |= dict.fromkeys(self._failed, math.inf)
        checkpoints = (self.checkpoint(rounds, n) for n in scored if n <= len(rounds))
        return tuple(known[each] for each in takewhile(known.__contains__, checkpoints))

    async def glance(self, rounds: Sequence[Round], number: int) -> float:
        """Return a round's loss on the first held-out rows, and compute it if it is not known."""
        checkpoint = self.checkpoint(rounds, number)
        if known := self.losses(rounds, [number]):
            return known[0]
        if metrics := await self._try("glance", rounds, number):
            glance = Glance(checkpoint=checkpoint, loss=metrics["loss"])
            self._note(number, metrics=metrics, glance=glance)
            return glance.loss
        self._failed.add(checkpoint)
        return math.inf

    async def score(self, rounds: Sequence[Round], number: int) -> float:
        """Score a round on all held-out rows, and return its loss."""
        if metrics := await self._try("score", rounds, number):
            self._note(number, metrics=metrics)
        return metrics.get("loss", math.inf)

    async def choose(self, rounds: Sequence[Round], candidates: Sequence[int]) -> int:
        """Return the round to keep: the last, unless the best of `candidates` beats it on all rows.

        The first rows alone could favour a checkpoint by chance.
        """
        kept = last = len(rounds)
        earlier = [number for number in candidates if 0 < number < last]
        losses = {n: await self.glance(rounds, n) for n in (*earlier, last) if earlier}
        best = min(reversed(losses), key=losses.__getitem__, default=last)
        to_beat = await self.score(rounds, last)
        is_rival = best != last and await blocking(self._rebuild, rounds[:best])
        if is_rival and await self.score(rounds, best) < to_beat:
            kept = best
        marked = (each.model_copy(update={"is_kept": each.round == kept}) for each in self._curve)
        self._tracker.update(curve=tuple(marked))
        if self._curve and needs_exact_start(up_to_kept(self._curve)):
            await self.score(rounds, 0)
        return kept

    @property
    def _curve(self) -> tuple[Score, ...]:
        return self._tracker.progress.curve

    def _note(self, number: int, **changes: object) -> None:
        scores = {each.round: each for each in self._curve}
        step = self._training.rounds[number - 1].stop if number else 0
        score = scores.get(number, Score(round=number, step=step, metrics={}))
        scores[number] = score.model_copy(update=changes)
        self._tracker.update(curve=tuple(scores[each] for each in sorted(scores)))

    async def _try(
        self, action: Literal["glance", "score"], rounds: Sequence[Round], number: int
    ) -> dict[str, float]:
        """Return no metrics if the weights have diverged, or cannot be made again."""
        try:
            return await self._score(action, self.checkpoint(rounds, number))
        except (TaskError, PeerError, DamagedBlobError) as error:
            parts = (part for merged in rounds[:number] for part in merged.recipe.step.parts)
            is_lost = number < len(rounds) and any(part not in self._store for part in parts)
            if not (is_lost or isinstance(error, TaskError)):
                raise
            log.warning("Cannot score the weights after round %d. %s", number, error)
            return {}

    def _rebuild(self, rounds: Sequence[Round]) -> bool:
        """Put the last of these rounds' checkpoints in the store, and return whether it is there.

        The worker would have to merge them all within the time of one task.
        """
        store, target = self._store, rounds[-1].recipe.target
        if target not in store:
            steps = [merged.recipe.step for merged in rounds]
            try:
                store.write(derive(self._training, store.read(self._first), steps, store.read))
            except DamagedBlobError as error:
                log.warning("Round %d scored best, but %s. The last is kept.", len(rounds), error)
        return target in store
