"""A training job's output folder: the model, its loss curve, its receipt and its signed record."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from eth_account.signers.local import LocalAccount

from market.files import write_file
from market.record import Digest
from market.work.plan import Prepared
from node.poster.curve import curve_picture, curve_table
from node.poster.folder import JobRecord, Round, Score
from node.poster.receipt import Receipt, receipt_table
from node.poster.sealing import History, seal_history
from node.store import BlobStore


class TrainingHistory(History):
    first_checkpoint: Digest
    rounds: tuple[Round, ...]
    files: dict[str, Digest]
    model: str
    """Which of the files holds the weights."""


def write_output(
    record: JobRecord,
    prepared: Prepared,
    rounds: Sequence[Round],
    curve: Sequence[Score],
    files: Mapping[str, Digest],
    store: BlobStore,
    key: LocalAccount,
) -> Path:
    """Returns the model's path."""
    out = Path(record.out)
    for name, blob in files.items():
        write_file(out / name, store.read(blob))
    write_file(out / "curve.csv", curve_table(curve))
    if curve:
        write_file(out / "curve.png", curve_picture(curve))
    updates = (each.output for merged in rounds for each in merged.contributions)
    for blob in (prepared.work, prepared.checkpoint, *updates):
        write_file(out / "record" / "blobs" / blob, store.read(blob))
    history = TrainingHistory(
        **History.fields_of(record),
        first_checkpoint=prepared.checkpoint,
        rounds=tuple(rounds),
        files=dict(files),
        model=prepared.model_file,
    )
    write_file(out / "record" / "record.json", seal_history(history, key))
    return out / prepared.model_file


def write_receipt(out: Path, receipt: Receipt) -> None:
    write_file(out / "receipt.json", receipt.model_dump_json(indent=2).encode() + b"\n")
    write_file(out / "receipt.csv", receipt_table(receipt).encode())
