"""A blob that starts with a record: its length in four bytes, its JSON, and what it describes."""

from collections.abc import Iterable
from typing import TypeVar

from market.base.errors import PeerError, TaskError
from market.base.record import Record
from market.base.text import printable

_LENGTH_BYTES = 4

R = TypeVar("R", bound=Record)


def framed(head: Record, parts: Iterable[bytes] = ()) -> bytes:
    encoded = head.encode()
    return b"".join((len(encoded).to_bytes(_LENGTH_BYTES, "big"), encoded, *parts))


def unframed(kind: type[R], blob: bytes, most: int) -> tuple[R, memoryview]:
    """The record, which must end within `most` bytes, and the rest."""
    end = _LENGTH_BYTES + int.from_bytes(blob[:_LENGTH_BYTES], "big")
    if end > min(len(blob), most):
        raise TaskError("the blob is cut short, or is of another format")
    return decode_record(kind, blob[_LENGTH_BYTES:end]), memoryview(blob)[end:]


def decode_record(kind: type[R], blob: bytes) -> R:
    """A part of a task, whose faults are the task's."""
    try:
        return kind.decode(blob)
    except PeerError as error:
        raise TaskError(printable(str(error))) from None
