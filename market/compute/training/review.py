"""Find the updates that stand out in a round: by their size, or by what they do to the loss.

Only the poster does this, and the merge takes the outcome from its recipe. Sums still have a fixed
order and losses are exact, so that a job's result follows from its seed on any machine.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import cast

import numpy as np

from market.base.blobs import ReadBlob
from market.base.record import Digest
from market.compute.program.tensors import Array
from market.compute.training.checkpoint import Checkpoint
from market.compute.training.compression import codec_of
from market.compute.training.plan import Training
from market.compute.training.updates import Update, exact_dot, exact_norm
from market.protocol.bound import Bound, Findings, Sizes
from market.protocol.task import Task

Losses = Callable[[Task, Array], Iterator[tuple[float, float]]]
"""For each of a task's steps, this yields a batch's loss without a change, and with it."""

_TENSOR_RATIO, _UPDATE_RATIO, _HEAVY_RATIO = 4, 2, 1.5
"""A tensor, an update and a heavy update stand out at so many times the usual norm."""
_LENIENT_RATIOS = 4, 16
"""In a review that is not strict, an update and a tensor stand out at these ratios."""
_LEAST_WEIGHT_SHARE = 0.25
"""A weight that usually rests, like a rare expert, may move this much of what the average does."""
_LEAST_BUFFER_SHARE = 0.05
"""A buffer may count a change of this share of its scale as usual."""
_USUAL_DENSITY = 0.25
_ENOUGH_PEERS = 3
_SAMPLED_ENTRIES = 1 << 16
_OPPOSED = -0.01
"""Honest updates start from the same weights, so the cosine between them is above this."""
_HEAVY_SHARE, _HEAVY_STEPS = 1 / 32, 16
"""A heavy update has this many steps, and this share of the job's or a place in its last round.

Later rounds do not make up for it, so it must show that it helps.
"""
_LONE_SHARE, _LONE_STEPS = 1 / 256, 8
"""A round's only update is tried on the data if it has this share of the job's steps, and this
many. No other update is there to confirm its direction.
"""
_LEAST_BATCHES, MOST_BATCHES = 4, 96
"""A gain may need this many batches to show. They cost far less than a false alarm's replays."""
_HARMLESS_BATCHES = 24
_EARLY_ERRORS, _FINAL_ERRORS = 2.5, 1.5
"""A gain must be so many standard errors to end a trial early, and to pass it at the end."""
_HARMLESS_RISE = 0.12
"""A trial's batches may together rise by this share of one's loss, so few are given more slack."""
_LEARNT_LOSS = 0.05
"""Rows with a lower loss have no gain left to show."""
LEAST_LOSS = 0.1
"""This floor keeps a loss that is already near zero from looking harmed by noise."""


@dataclass(frozen=True)
class _Measured:
    sizes: Sizes
    direction: Array
    """This is an even sample of the change's entries, scaled to a norm of one."""


@dataclass
class Review:
    """This reviews one round, in which each of the `tasks` gave one of the `updates`."""

    training: Training
    read_blob: ReadBlob
    losses: Losses
    tasks: Sequence[Task]
    updates: Sequence[Digest]

    def __post_init__(self) -> None:
        self._layout = self.training.layout
        self._codec = codec_of(self.training)
        self._round = cast(int, self.tasks[0].parameters["round"])
        self._is_last = self._round == len(self.training.rounds) - 1

    def findings(self, earlier: Sizes | None, *, is_strict: bool) -> Findings:
        """Return the updates to clip or drop, and the round's usual norms.

        A review that is not strict allows larger norms, and tries no update on the data.
        """
        measured = list(map(self._measure, range(len(self.tasks))))
        usual = _median([each.sizes for each in measured])
        reference = self._reference([each.sizes for each in measured], usual, earlier)
        limits = reference[: len(self._layout.weights)].astype(np.float32)
        total = sum((each.direction for each in measured[1:]), measured[0].direction)
        clipped, dropped = [], []
        for shard, each in enumerate(measured):
            is_large = self._is_large(shard, np.array(each.sizes.norms), reference, is_strict)
            is_unmatched = len(measured) == 1 and (not earlier or self._is_long_alone(shard))
            is_doubted = is_large or is_unmatched or _is_opposed(each.direction, total)
            if is_strict and self._fails_trial(shard, limits if is_large else None, is_doubted):
                dropped.append(shard)
            elif is_large:
                clipped.append(shard)
        bits = tuple(limits.view(np.int32).tolist()) if clipped else ()
        bound = Bound(limits=bits, clipped=tuple(clipped), dropped=tuple(dropped))
        return Findings(bound=bound, usual=usual)

    def _measure(self, shard: int) -> _Measured:
        update, size = self._decode(shard), self._layout.parameters
        by_place = sorted(update.changes, key=lambda change: (change[0].start, change[0].stop))
        norms = [exact_norm(values) for _, _, values in by_place]
        for name, buffer in update.buffers.items():
            norms.append(exact_norm(buffer.astype(np.float64) - self._base.buffers[name]))
        sample = update.dense(size)[:: size // _SAMPLED_ENTRIES | 1].astype(np.float64)
        steps = self.training.rounds[self._round]
        reach = self.training.reach(steps) * self.tasks[shard].units / len(steps)
        return _Measured(Sizes(norms=tuple(norms), reach=reach), sample / (exact_norm(sample) or 1))

    def _reference(self, own: list[Sizes], usual: Sizes, earlier: Sizes | None) -> Array:
        """Return the usual norms. The last round stands in for a peer where there are too few."""
        if earlier and len(own) < _ENOUGH_PEERS:
            expected = self._expected(earlier, usual.reach)
            usual = _median([*own, expected]) if len(own) > 1 else expected
        norms, weights = np.array(usual.norms), self._layout.weights
        average = exact_norm(norms[: len(weights)]) / math.sqrt(self._layout.parameters)
        floors = [_LEAST_WEIGHT_SHARE * average * math.sqrt(spec.size) for spec in weights]
        floors += [_LEAST_BUFFER_SHARE * self._scale(spec.name) for spec in self._layout.buffers]
        return cast(Array, np.maximum(norms, floors))

    def _scale(self, buffer: str) -> float:
        """Return a buffer's size. A running mean may hover at zero, so its deviation counts too."""
        buffers = self._base.buffers
        variance = buffers.get(buffer.removesuffix("running_mean") + "running_var", np.zeros(0))
        deviation = np.sqrt(np.abs(variance.astype(np.float64)))
        return max(exact_norm(buffers[buffer]), exact_norm(deviation))

    def _expected(self, earlier: Sizes, reach: float) -> Sizes:
        """Return the norms to expect in a round of this `reach`, given the last round's.

        Weights' changes shrink far more slowly than the reach, since the residual is still sent.
        """
        norms = _grown(earlier, reach)
        unsent = 1 - (self.training.compression.density or _USUAL_DENSITY)
        if reach < earlier.reach:
            shrunk = math.sqrt(math.sqrt(reach / earlier.reach))
            norms[: len(self._layout.weights)] *= max(shrunk, unsent * unsent)
        return Sizes(norms=tuple(norms.tolist()), reach=reach)

    def _is_large(self, shard: int, norms: Array, reference: Array, is_strict: bool) -> bool:
        weights = slice(len(self._layout.weights))
        ratio = _HEAVY_RATIO if self._is_heavy(shard) else _UPDATE_RATIO
        whole, tensor = (ratio, _TENSOR_RATIO) if is_strict else _LENIENT_RATIOS
        return bool(
            exact_norm(norms[weights]) > whole * exact_norm(reference[weights])
            or (norms > tensor * reference).any()
        )

    def _is_heavy(self, shard: int) -> bool:
        training, units = self.training, self.tasks[shard].units
        is_large_share = units >= _HEAVY_SHARE * training.steps * training.shards
        return units >= _HEAVY_STEPS and (is_large_share or self._is_last)

    def _is_long_alone(self, shard: int) -> bool:
        return self.tasks[shard].units >= max(_LONE_STEPS, _LONE_SHARE * self.training.steps)

    def _fails_trial(self, shard: int, limits: Array | None, is_doubted: bool) -> bool:
        """Try an update, as the merge would take it, on the rows that it claims to have learnt."""
        task, is_heavy = self.tasks[shard], self._is_heavy(shard)
        if not (is_doubted or is_heavy or self._is_last):
            return False
        update = self._decode(shard)
        if limits is not None:
            update = update.clipped(self._layout, limits)
        losses = islice(self.losses(task, update.dense(self._layout.parameters)), MOST_BATCHES)
        return not (_helps if is_heavy else _is_harmless)(losses)

    def _decode(self, shard: int) -> Update:
        return self._codec.decode(self.read_blob(self.updates[shard]))

    @cached_property
    def _base(self) -> Checkpoint:
        return Checkpoint.decode(self._layout, self.read_blob(self.tasks[0].inputs[0]))


def _grown(sizes: Sizes, reach: float) -> Array:
    """Return the norms, with allowance for more steps or a higher learning rate."""
    growth = reach / sizes.reach if 0 < sizes.reach < reach else 1
    return cast(Array, np.minimum(np.array(sizes.norms) * growth, np.finfo(np.float32).max))


def _median(sizes: list[Sizes]) -> Sizes:
    """Return each tensor's lower median, which one of two shards cannot raise."""
    reach = max(each.reach for each in sizes)
    ranked = np.sort([_grown(each, reach) for each in sizes], axis=0)
    return Sizes(norms=tuple(ranked[(len(sizes) - 1) // 2].tolist()), reach=reach)


def _is_opposed(direction: Array, total: Array) -> bool:
    others = total - direction
    return exact_dot(direction, others) < _OPPOSED * exact_norm(others)


def _helps(losses: Iterator[tuple[float, float]]) -> bool:
    """Return whether the loss falls by more than chance explains, as it does not for noise."""
    pairs, mean, error = [], 0.0, 0.0
    for before, after in losses:
        if not math.isfinite(before - after):
            return False
        pairs.append((before, after))
        if len(pairs) >= _LEAST_BATCHES:
            gains = [without - with_it for without, with_it in pairs]
            mean = fmean(gains)
            error = math.sqrt(fmean((g - mean) * (g - mean) for g in gains) / (len(gains) - 1))
            if mean > _EARLY_ERRORS * error:
                return True
    is_learnt = fmean(abs(before) for before, _ in pairs) < _LEARNT_LOSS
    return mean > _FINAL_ERRORS * error or (is_learnt and _is_harmless(pairs))


def _is_harmless(losses: Iterable[tuple[float, float]]) -> bool:
    """Return whether the loss rises by little or not at all.

    The trial ends once the batches so far show a gain, which for an honest update is at once.
    """
    rise, sizes = 0.0, []
    for before, after in islice(losses, _HARMLESS_BATCHES):
        if not math.isfinite(after - before):
            return False
        rise += after - before
        sizes.append(max(abs(before), LEAST_LOSS))
        if rise <= 0:
            break
    return rise <= _HARMLESS_RISE * fmean(sizes)
