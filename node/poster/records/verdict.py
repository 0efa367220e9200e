"""Judge from a job's held-out scores whether its training helped."""

from collections.abc import Mapping, Sequence

from node.poster.records.folder import Score

_SLIGHT_FALL = 0.01
"""A model that beats a constant answer has improved if its loss fell by this share."""
_CLEAR_FALL = 0.1
"""Any other model's loss must fall by this share. Learning the mean label gains a few percent."""
_CLEAR_GAIN = 0.1
"""Whatever its loss, a model has improved if it corrects this share of the wrong answers."""
_CERTAIN_FALL = 0.2
"""The loss on the first held-out rows is well within this share of the loss on all of them."""
_ADVICE = "Try another lr (most often a lower one) or more steps, and check the labels."

Metrics = Mapping[str, float]


def up_to_kept(curve: Sequence[Score]) -> Sequence[Score]:
    """Return the scores as far as the output's. Until a job has chosen that, all are returned."""
    return next((curve[: n + 1] for n, score in enumerate(curve) if score.is_kept), curve)


def training_warnings(curve: Sequence[Score], rounds_done: int) -> tuple[str, ...]:
    """Return what the owner of a finished job should know before using its model."""
    curve = up_to_kept(curve)
    if not curve or not (curve[-1].is_kept or curve[-1].round == rounds_done):
        earlier = f" The scores shown are those after round {curve[-1].round}." if curve else ""
        return (f"The last model could not be scored, so it may be useless.{earlier}",)
    start, end = curve[0].metrics, curve[-1].metrics
    if curve[0].round == 0 and not _has_improved(start, end):
        degree = "little or no" if end["loss"] < start["loss"] else "no"
        changes = f"its held-out loss went from {start['loss']:.4g} to {end['loss']:.4g}"
        if "accuracy" in end:
            changes += f", and its accuracy from {start['accuracy']:.1%} to {end['accuracy']:.1%}"
        return (f"The model is {degree} better than at the start: {changes}. {_ADVICE}",)
    if "majority" in end and not _beats_majority(end):
        return (
            "The model is no better than always giving the commonest answer: its held-out "
            f"accuracy is {end['accuracy']:.1%}, and that answer's is {end['majority']:.1%}.",
        )
    return ()


def needs_exact_start(curve: Sequence[Score]) -> bool:
    """Whether the starting weights must be scored on all held-out rows to judge the last score."""
    return curve[0].round > 0 or not _has_fallen(curve[0].metrics, curve[-1].metrics, _CERTAIN_FALL)


def _has_improved(start: Metrics, end: Metrics) -> bool:
    if not _beats_majority(end):
        return _has_fallen(start, end, _CLEAR_FALL)
    before = max(start["accuracy"], end.get("majority", 0))
    is_more_accurate = end["accuracy"] - before > _CLEAR_GAIN * (1 - before)
    return is_more_accurate or _has_fallen(start, end, _SLIGHT_FALL)


def _beats_majority(metrics: Metrics) -> bool:
    return metrics.get("accuracy", 0) > metrics.get("majority", 0)


def _has_fallen(start: Metrics, end: Metrics, share: float) -> bool:
    return start["loss"] - end["loss"] > share * abs(start["loss"])
