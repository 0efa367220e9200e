"""Write a job's losses, learning rates and scores in TensorBoard's format, as the job runs."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from market.base.files import writing
from market.base.record import Digest
from node.poster.records.folder import Score, Trained
from node.poster.records.metrics import paired

FOLDER = "tensorboard"
Scalar = tuple[int, str, float]
"""A scalar is a number of rounds, a tag and a value."""
_START = Trained(step=0, loss=None, lr=0, seconds=0)


class EventLog:
    """This writes a TensorBoard event file, and every method blocks.

    tensorboardX is imported late, since it loads torch.
    """

    def __init__(self, out: Path, job: Digest, created: float) -> None:
        self._folder, self._suffix, self._created = out / FOLDER, job[:10], created
        self._file: Any = None
        self._trained: Sequence[Trained] = ()
        self._curve: Sequence[Score] = ()

    def write(self, trained: Sequence[Trained], curve: Sequence[Score]) -> None:
        """Add what is new. If what was written has changed, as after a rollback, begin again."""
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        with writing(self._folder):
            starts = trained[: len(self._trained)], curve[: len(self._curve)]
            if self._file is None or starts != (self._trained, self._curve):
                self._begin()
            new = _scalars(trained, len(self._trained), curve[len(self._curve) :])
            for number, tag, value in sorted(new, key=lambda each: each[0]):
                after = trained[number - 1] if number else _START
                self._add(Event(step=after.step, summary=scalar(tag, value)), after.seconds)
            self._file.flush()
        self._trained, self._curve = trained, curve

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with writing(self._folder):
                file.close()

    def _begin(self) -> None:
        """Start a new event file, and remove the job's earlier ones.

        A running TensorBoard moves on to a file of a later name, and forgets its points at a
        `START` event.
        """
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter

        self.close()
        self._folder.mkdir(parents=True, exist_ok=True)
        for old in self._folder.glob(f"events.out.tfevents.*.{self._suffix}"):
            old.unlink()
        name = f"events.out.tfevents.{time.time():.6f}.{self._suffix}"
        self._file, self._trained, self._curve = RecordWriter(str(self._folder / name)), (), ()
        self._add(Event(file_version="brain.Event:2"))
        self._add(Event(session_log=SessionLog(status=SessionLog.START)))

    def _add(self, event: Any, seconds: float = 0) -> None:
        event.wall_time = self._created + seconds
        self._file.write(event.SerializeToString())


def _scalars(trained: Sequence[Trained], written: int, curve: Sequence[Score]) -> Iterator[Scalar]:
    """The tags are those of `transformers.Trainer`, so that its runs share a job's charts."""
    for number, each in enumerate(trained[written:], written + 1):
        yield number, "train/learning_rate", each.lr
        if each.loss is not None:
            yield number, "train/loss", each.loss
    for score in curve:
        for metric in paired(score.metrics):
            yield score.round, f"eval/{metric.label}", metric.value
            if metric.baseline is not None:
                yield score.round, f"eval/{metric.label}_baseline", metric.baseline
