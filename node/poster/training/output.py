"""Write a training job's output folder: the model, with its card, curve, receipt and record."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from eth_account.signers.local import LocalAccount
from pydantic import Field

from market.base.blobs import ReadBlob, digest_of
from market.base.files import write_file
from market.base.record import Digest
from market.compute.training.plan import MODEL_PREFIX, Training, program_pieces
from market.protocol.arithmetic import EXACT
from market.protocol.training_rounds import Round
from node.blobs.store import BlobStore, DamagedBlobError
from node.poster.records.adapter_folder import CONFIG_FILE, place_of, with_absolute_base
from node.poster.records.folder import JobRecord, Trained
from node.poster.records.prepared import Prepared
from node.poster.records.receipt import Receipt, receipt_table
from node.poster.records.sealing import JobHistory, seal_history
from node.poster.training.card import CARD_FILE, Outcome, model_card
from node.poster.training.curve import curve_picture, curve_table

log = logging.getLogger(__name__)

ARITHMETIC_FILE = "record/arithmetic.txt"
"""This names the class of the job's results, so that a release with another calls none false."""
_LARGEST_COPIED = 16 << 20
"""A replay takes larger blobs of the model's frozen weights from the job file."""


class TrainingHistory(JobHistory):
    first_checkpoint: Digest
    rounds: tuple[Round, ...]
    files: dict[str, Digest]
    """Each file's digest is under the name from which `place_of` gives its path."""
    model: str
    """This names the file that holds the weights."""
    kept: int | None = Field(default=None, exclude_if=lambda kept: kept is None)
    """Those are the weights after this round. The first release always kept the last."""


def write_output(
    record: JobRecord,
    prepared: Prepared,
    rounds: Sequence[Round],
    outcome: Outcome,
    trained: Sequence[Trained],
    files: Mapping[str, Digest],
    store: BlobStore,
    key: LocalAccount,
) -> Path:
    """Write everything but the receipt, and return the model's path."""
    out, curve = Path(record.out), outcome.curve
    written = write_model(out, files, store.read)
    if card := model_card(out, files, outcome):
        _write_card(out / CARD_FILE, card)
    write_file(out / "curve.csv", curve_table(curve, trained))
    if curve:
        write_file(out / "curve.png", curve_picture(curve, trained))
    for blob in _recorded_blobs(prepared, rounds, store):
        try:
            write_file(out / "record" / "blobs" / blob, store.read(blob))
        except DamagedBlobError as error:
            log.warning("The model is whole, but `job verify` will refuse its record: %s.", error)
    write_file(out / ARITHMETIC_FILE, f"{EXACT}\n".encode())
    history = TrainingHistory(
        **JobHistory.fields_of(record),
        first_checkpoint=prepared.checkpoint,
        rounds=tuple(rounds),
        files=written,
        model=prepared.model_file,
        kept=outcome.kept,
    )
    write_file(out / "record" / "record.json", seal_history(history, key))
    return out / prepared.model_file


def _write_card(path: Path, card: bytes) -> None:
    """Write the card unless a file is there. The record omits it, so its owner may edit it."""
    if not path.exists():
        write_file(path, card)
    elif not path.is_file() or path.read_bytes() != card:
        log.warning("%s is there already, so the model gets no card.", path)


def _recorded_blobs(prepared: Prepared, rounds: Sequence[Round], store: BlobStore) -> set[Digest]:
    """Return what `job verify` reads, and what a replay could not make again on any machine."""
    blobs = {prepared.work, prepared.checkpoint}
    for each in (each for merged in rounds for each in merged.contributions):
        blobs.update((each.output, *program_pieces(each.delivery.order.task)))
    training = Training.decode(store.read(prepared.work))
    large = {
        frozen.digest
        for frozen in training.frozen
        if all(name.startswith(MODEL_PREFIX) for name in frozen.names)
        and store.path(frozen.digest).stat().st_size > _LARGEST_COPIED
    }
    return blobs.union(training.inputs) - large


def write_model(out: Path, files: Mapping[str, Digest], read_blob: ReadBlob) -> dict[str, Digest]:
    """Write the files that the model is loaded from, and return their digests as written."""
    written = {}
    for name, blob in files.items():
        content = read_blob(blob)
        if name == CONFIG_FILE:
            content = with_absolute_base(content, out)
        write_file(out / place_of(name), content)
        written[name] = digest_of(content)
    return written


def write_receipt(out: Path, receipt: Receipt) -> None:
    write_file(out / "receipt.json", receipt.model_dump_json(indent=2).encode() + b"\n")
    write_file(out / "receipt.csv", receipt_table(receipt).encode())
