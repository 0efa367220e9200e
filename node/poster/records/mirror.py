"""Keep a spare copy of each of a job's files, so that damage to either copy loses nothing."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from market.base.errors import PeerError, TensorbidError
from market.base.files import PRIVATE_FILE, write_file, writing
from market.base.record import Record

S = TypeVar("S", bound=Record)


@dataclass(frozen=True)
class MirroredFile:
    """Only the main copy is synced to disk. The spare guards against later damage to it."""

    path: Path

    @property
    def _spare(self) -> Path:
        return self.path.parent / "spare" / self.path.name

    def exists(self) -> bool:
        return self.path.exists() or self._spare.exists()

    def write(self, records: Iterable[Record], end: bytes = b"") -> None:
        data = b"".join(record.encode() + end for record in records)
        # A job's record has the network's RPC URL, which may hold an API key.
        write_file(self.path, data, mode=PRIVATE_FILE)
        write_file(self._spare, data, mode=PRIVATE_FILE, durable=False)

    def append(self, record: Record) -> None:
        """Add a line to a file that `write` has begun."""
        for path in (self.path, self._spare):
            with writing(path), path.open("ab") as file:
                file.write(record.encode() + b"\n")
                if path == self.path:
                    file.flush()
                    os.fsync(file.fileno())

    def read_bytes(self) -> bytes:
        """Return the main copy as it is, or nothing if there is none."""
        return _read(self.path)

    def read(self, kind: type[S]) -> S | None:
        """Return the first copy that is whole, if either is."""
        return self._decode(kind, _read(self.path)) or self._decode(kind, _read(self._spare))

    def read_lines(self, kind: type[S]) -> list[S]:
        """Return the lines before the first bad one, from the copy that has more of them."""
        copies = dict.fromkeys(_read(path) for path in (self.path, self._spare))
        return max((self._whole_lines(kind, data) for data in copies), key=len)

    def _whole_lines(self, kind: type[S], data: bytes) -> list[S]:
        records = []
        for line in data.split(b"\n")[:-1]:
            if (record := self._decode(kind, line)) is None:
                break
            records.append(record)
        return records

    def _decode(self, kind: type[S], data: bytes) -> S | None:
        with suppress(PeerError):
            return kind.decode(data)
        # What a newer Tensorbid wrote must never be rebuilt or replaced.
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            if json.loads(data)["version"] > kind.model_fields["version"].default:
                raise TensorbidError(f"A newer Tensorbid wrote {self.path}. Upgrade this one.")
        return None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
