"""Check an output folder against its signed record, with no network."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load

from market.base.blobs import ReadBlob, digest_of
from market.base.errors import InputError, PeerError, TaskError, TensorbidError
from market.base.record import Digest
from market.base.text import printable
from market.compute.training.checkpoint import Checkpoint, bound_of, merge
from market.compute.training.plan import MODEL_PREFIX, Training, merge_step
from market.protocol.task import UPGRADE
from market.protocol.training_rounds import Round
from node.poster.batch.output import VerifiedBatch, verify_batch
from node.poster.batch.plan import RECORD
from node.poster.records.adapter_folder import place_of
from node.poster.records.sealing import Sealed
from node.poster.training.output import TrainingHistory


@dataclass(frozen=True)
class Verified:
    job: Digest
    poster: str
    rounds: int
    kept_round: int
    """The model is the checkpoint after this round. Any later rounds were paid for and checked."""
    updates: dict[str, int]
    """This counts how many of the record's updates each miner signed."""
    bounded: int
    """So many of them stood out, passed no replay, and were clipped or left out."""

    def __str__(self) -> str:
        bounded = f" The merge clipped or left out {self.bounded} of those updates."
        first = f"the first {self.kept_round} of " * (self.kept_round < self.rounds)
        return (
            f"The model follows from {first}{self.rounds} rounds of updates that "
            f"{len(self.updates)} miners signed for job {self.job[:10]} of {self.poster}."
            f"{bounded * bool(self.bounded)}"
        )


def verify_any(folder: Path) -> Verified | VerifiedBatch:
    if not (folder / RECORD).is_file():
        return verify_output(folder)
    with _explained(folder):
        return verify_batch(folder)


def verify_output(folder: Path) -> Verified:
    """Prove that the model is the merge of the signed updates. No task is replayed."""
    history = open_history(folder)
    with _explained(folder):
        return _verify(folder, history)


def open_history(folder: Path) -> TrainingHistory:
    path = folder / "record" / "record.json"
    if not path.is_file():
        raise InputError(f"{folder} holds no signed record. Give a job's output folder.")
    with _explained(folder):
        return Sealed[TrainingHistory].decode(path.read_bytes()).opened()


def read_recorded(folder: Path, blob: Digest) -> bytes:
    with _explained(folder):
        return _read_checked(folder / "record" / "blobs" / blob, blob)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (PeerError, TaskError, OSError, SafetensorError) as error:
        reason = printable(str(error)).rstrip(".")
        raise TensorbidError(f"{folder} does not match its record: {reason}.") from None


def _verify(folder: Path, history: TrainingHistory) -> Verified:
    read = partial(read_recorded, folder)
    if history.first_checkpoint not in history.spec.probe.inputs:
        raise PeerError("the first weights are another job's")
    training = Training.decode(read(history.spec.work))
    rounds = len(history.rounds)
    kept = rounds if history.kept is None else history.kept
    if not 1 <= kept <= rounds <= len(training.rounds) or history.model not in history.files:
        raise PeerError("the record does not fit the job")
    checkpoint, updates = read(history.first_checkpoint), Counter[str]()
    for index, merged in enumerate(history.rounds):
        updates.update(round_signers(history, training, index, digest_of(checkpoint), merged))
        checkpoint = merge_round(training, index, checkpoint, merged, read)
        if digest_of(checkpoint) != merged.recipe.target:
            raise PeerError(f"merging round {index + 1} gives other weights")
        if index < kept:
            weights = checkpoint
    files = {
        name: _read_checked(folder / place_of(Path(name).name), blob)
        for name, blob in history.files.items()
    }
    _validate_model(files[history.model], training, weights)
    bounded = sum(len(bound_of(training, each.recipe.step).shards) for each in history.rounds)
    return Verified(history.job, history.terms.poster, rounds, kept, dict(updates), bounded)


def merge_round(
    training: Training, index: int, base: bytes, merged: Round, read: ReadBlob
) -> bytes:
    """Return the checkpoint that follows from a round's signed updates."""
    units = [each.delivery.order.task.units for each in merged.contributions]
    bound = bound_of(training, merged.recipe.step)
    step = merge_step(index, [each.output for each in merged.contributions], units, bound)
    step, checkpoint = merge(training, base, step, read)
    if merged.recipe.step != step:
        raise PeerError(f"round {index + 1} merges other updates than were signed")
    return checkpoint


def round_signers(
    history: TrainingHistory, training: Training, index: int, base: Digest, merged: Round
) -> list[str]:
    shards = training.shards
    starts = history.rounds[index - 1].stops if index else [0] * shards
    recipe = history.rounds[index - 1].recipe if index else None
    deliveries = [contribution.delivery for contribution in merged.contributions]
    units = [delivery.order.task.units for delivery in deliveries]
    if (len(units), sum(units)) != (shards, shards * len(training.rounds[index])):
        raise PeerError(f"round {index + 1} has other steps than were planned")
    for shard, delivery in enumerate(deliveries):
        steps = range(starts[shard], starts[shard] + units[shard])
        planned = training.task(index, shard, base, recipe, steps)
        asked = {k: v for k, v in delivery.order.task.parameters.items() if k != UPGRADE}
        if asked != planned.parameters:
            raise PeerError(f"an update in round {index + 1} is for another task")
    return [history.signer_of(delivery) for delivery in deliveries]


def _validate_model(model: bytes, training: Training, checkpoint: bytes) -> None:
    saved = load(model)
    trained = Checkpoint.decode(training.layout, checkpoint).tensors(training.layout)
    contents = {digest_of(array.tobytes()) for array in saved.values()}
    weights = {spec.name for spec in training.layout.weights if spec.name.startswith(MODEL_PREFIX)}
    for name, array in trained.items():
        key, content = name.removeprefix(MODEL_PREFIX), array.tobytes()
        # An adapter is saved under another key, and a buffer may not be saved at all.
        is_lost = key not in saved and name in weights and digest_of(content) not in contents
        if is_lost or (key in saved and saved[key].tobytes() != content):
            raise PeerError(f"{key!r} in the model is not what the updates give")


def _read_checked(path: Path, blob: Digest) -> bytes:
    data = path.read_bytes()
    if digest_of(data) != blob:
        raise PeerError(f"{path.name} has been changed")
    return data
