"""Makes what a coordinator claims of a job's progress safe to store, show and draw."""

import re

from market.base.errors import PeerError
from market.base.text import printable
from node.poster.batch.plan import BatchPlan
from node.poster.records.folder import Failure, JobFolder, Progress, Score, Trained
from node.poster.records.metrics import LONGEST_NAME

_LARGEST = 1e30
_DECIMALS = 12
_SHOWN_FAILURES = 20
_MOST_METRICS = 256


def believable(text: str, folder: JobFolder) -> Progress:
    """Return the progress with no path, no control character and no count beyond the job's."""
    try:
        told, record = Progress.decode(text), folder.record()
    except PeerError:
        return Progress()
    scores = {score.round: score for score in told.curve if _is_drawable(score, record.rounds)}
    names = folder.plan(BatchPlan).names if told.failures and record.inputs else ()
    failures = (_named(failure, names) for failure in told.failures[:_SHOWN_FAILURES])
    return Progress(
        state=told.state,
        error=told.error and printable(told.error),
        train_seconds=min(max(told.train_seconds, 0), _LARGEST),
        leases=told.leases,
        traffic=told.traffic,
        rounds_done=min(max(told.rounds_done, 0), record.rounds),
        curve=tuple(_rounded(scores[number]) for number in sorted(scores)),
        trained=told.trained if told.trained and _is_plain(told.trained) else None,
        inputs_done=min(max(told.inputs_done, 0), record.inputs),
        inputs_failed=min(max(told.inputs_failed, 0), record.inputs),
        failures=tuple(filter(None, failures)),
    )


def _is_plain(trained: Trained) -> bool:
    return all(abs(number) < _LARGEST for number in (trained.step, trained.loss or 0, trained.lr))


def _is_drawable(score: Score, rounds: int) -> bool:
    is_plain = len(score.metrics) <= _MOST_METRICS and all(
        name == printable(name, LONGEST_NAME) and abs(value) < _LARGEST
        for name, value in score.metrics.items()
    )
    is_placed = 0 <= score.round <= rounds and 0 <= score.step < _LARGEST
    return is_plain and is_placed and "loss" in score.metrics


def _rounded(score: Score) -> Score:
    """Round the metrics, and drop the fields by which the poster chooses a checkpoint."""
    metrics = {name: round(value, _DECIMALS) for name, value in score.metrics.items()}
    return Score(round=score.round, step=score.step, metrics=metrics)


def _named(failure: Failure, names: tuple[str, ...]) -> Failure | None:
    """Give a failure its input's name, since the coordinator knows only the input's index."""
    if not re.fullmatch(r"[0-9]{1,12}", failure.input) or int(failure.input) >= len(names):
        return None
    name = names[int(failure.input)].encode(errors="surrogateescape")
    shown = {"input": name.decode(errors="backslashreplace"), "reason": printable(failure.reason)}
    return failure.model_copy(update=shown)
