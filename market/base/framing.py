"""A framed blob holds a record's length in four bytes, its JSON, and then what it describes."""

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
    """Return the record, which must end within `most` bytes, and the rest of the blob."""
    end = _LENGTH_BYTES + int.from_bytes(blob[:_LENGTH_BYTES], "big")
    if end > min(len(blob), most):
        raise TaskError("the blob is cut short, or is of another format")
    return decode_record(kind, blob[_LENGTH_BYTES:end]), memoryview(blob)[end:]


def decode_record(kind: type[R], blob: bytes) -> R:
    """Decode a record that is part of a task, so that a fault in it raises `TaskError`."""
    try:
        return kind.decode(blob)
    except PeerError as error:
        raise TaskError(printable(str(error))) from None
