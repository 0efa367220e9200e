"""Remembers a key's transactions in files, until the user has been told their outcome."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from eth_utils.address import to_checksum_address
from filelock import FileLock

from ledger.chain.client import BehindError, Chain, ChainError, RejectedError
from ledger.chain.search import changes
from ledger.damage import set_aside
from market.base.blobs import digest_of
from market.base.errors import InputError, PeerError
from market.base.record import Record

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_LATER_VERSION = re.compile(rb'\{"version":([3-9]|[0-9]{2,}),')


class Journal(Record):
    """A journal is stored before each broadcast, so no crash or time-out loses a transaction."""

    version: Literal[1, 2] = 2
    fields: dict[str, str | int]
    since: int
    """No block before this one can hold the transaction."""
    tip: int = 0
    cap: int = 0
    hashes: tuple[str, ...] = ()
    is_awaited: bool = True
    """Whether a command has yet to tell its user of the outcome. In version 1, any may have."""

    @property
    def nonce(self) -> int:
        return int(self.fields["nonce"])


def call_name(call: Mapping[str, object]) -> str:
    """Return a short name that two calls share only if they do the same thing."""
    return digest_of(f"{call.get('to') or ''} {call.get('data')}".lower().encode())[2:34]


class Journals:
    """Locates one key's journals on one chain. Those confirmed but still awaited are in `done/`."""

    def __init__(self, folder: Path, address: str, chain_id: int) -> None:
        self._folder = folder
        self._prefix = f"{address}-{chain_id}-"

    def nonces(self) -> list[int]:
        """Return the nonces of the transactions in flight, lowest first."""
        paths = self._folder.glob(f"{self._prefix}*.json")
        names = (path.stem.removeprefix(self._prefix) for path in paths)
        return sorted(int(name) for name in names if name.isdecimal())

    def in_flight(self, nonce: int) -> Path:
        return self._folder / f"{self._prefix}{nonce}.json"

    def done(self, call: Mapping[str, object]) -> Path:
        return self._folder / "done" / f"{self._prefix}{call_name(call)}.json"


@contextmanager
def holding(path: Path, seconds: float) -> Iterator[Path]:
    """Lock a journal. Raise `TimeoutError` if another process keeps it for that long."""
    lock = path.with_suffix(".lock")
    with FileLock(lock, timeout=seconds):
        try:
            yield path
        finally:
            if not path.exists():
                lock.unlink(missing_ok=True)


def read_journal(path: Path) -> Journal | None:
    """Return the journal at `path`, or None if the file is damaged."""
    data = path.read_bytes()
    try:
        return Journal.decode(data)
    except PeerError:
        if _LATER_VERSION.match(data):
            raise InputError(f"A newer Tensorbid wrote {path}. Upgrade this one.") from None
        return None


def set_journal_aside(path: Path) -> None:
    log.warning("A transaction's journal was damaged, and is now %s.", set_aside(path))


def rebuild_journal(chain: Chain, address: str, nonce: int, patience: float) -> Journal | None:
    """Wait for a transaction whose journal is lost, and describe it from its block.

    Return None if the endpoint knows of none with that nonce, or cannot show it.
    """
    deadline = time.monotonic() + patience
    while chain.nonce(address, head := chain.height()) <= nonce:
        if chain.nonce(address) <= nonce:
            return None
        if time.monotonic() > deadline:
            raise ChainError(
                f"An earlier transaction from {address} is not mined after {patience:g} s, and "
                "this home has no record of it. Nothing new was sent. Try again later."
            )
        time.sleep(_POLL_SECONDS)
    with suppress(RejectedError, BehindError):
        for block in changes(lambda number: chain.nonce(address, number) > nonce, 0, head):
            if found := chain.find_transaction(block, address, nonce):
                fields: dict[str, str | int] = {"from": address, "data": found["input"]}
                fields |= {name: int(found[name], 16) for name in ("gas", "nonce", "value")}
                fields["chainId"] = chain.chain_id()
                if found.get("to"):
                    fields["to"] = to_checksum_address(found["to"])
                return Journal(fields=fields, since=block, hashes=(found["hash"],))
    log.warning("%s cannot show what transaction %d from %s did.", chain.name, nonce, address)
    return None
