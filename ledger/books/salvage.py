"""Copies what can still be read of a node's own records out of damaged SQLite books."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sqlmodel import SQLModel

from ledger.books.tables import ArchiveRow, AuditRow, PostingRow, ResultRow, VoucherRow
from market.base.errors import PeerError
from market.protocol.lease import Delivery
from market.protocol.messages import Voucher
from market.protocol.signing import Signed
from market.protocol.spec import Posting

_RECORDS: dict[type[SQLModel], Callable[[Any], object]] = {
    PostingRow: lambda row: Posting.decode(row.posting),
    VoucherRow: lambda row: Signed[Voucher].decode(row.voucher),
    ResultRow: lambda row: Delivery.decode(row.delivery),
    AuditRow: lambda row: None,
    ArchiveRow: lambda row: None,
}
"""This maps each table to a call that raises if the signed message in a row is damaged."""


def salvage(path: Path) -> Iterator[SQLModel]:
    """Yield the undamaged rows. A lease's results stop before its first damaged one."""
    address = f"{path.absolute().as_uri()}?mode=ro"
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(address, uri=True)) as database:
        database.row_factory = sqlite3.Row
        # Without this, SQLite reads nothing from a file that is shorter than its header says.
        database.execute("PRAGMA writable_schema = ON")
        counts: dict[str, int] = {}
        for row in (each for kind in _RECORDS for each in _rows(database, kind)):
            if isinstance(row, ResultRow):
                if row.number != counts.get(row.lease, 0):
                    continue
                counts[row.lease] = row.number + 1
            yield row


def _rows(database: sqlite3.Connection, kind: type[SQLModel]) -> Iterator[SQLModel]:
    with suppress(sqlite3.DatabaseError):
        for found in database.execute(f"SELECT * FROM {kind.__tablename__} NOT INDEXED"):
            try:
                row = kind.model_validate(dict(found))
                _RECORDS[kind](row)
            except (ValueError, PeerError):
                continue
            yield row
