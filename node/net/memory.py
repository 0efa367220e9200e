"""A node remembers servers between runs, in case its bootstrap peers are down."""

import logging
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from market.base.errors import PeerError, TensorbidError
from market.base.files import write_file
from market.base.record import Record
from market.protocol.signing import Domain
from node.net.kademlia import PeerEntry
from node.system.waiting import blocking

log = logging.getLogger(__name__)

MAX_REMEMBERED = 64
_MAX_BYTES = 1 << 20


class _Remembered(Record):
    version: Literal[1] = 1
    servers: Annotated[tuple[PeerEntry, ...], Field(max_length=MAX_REMEMBERED)] = ()


class Memory:
    """The file of servers only saves time, so a failure to read or write it stops nothing."""

    def __init__(self, folder: Path, domain: Domain) -> None:
        self.path = folder / f"peers-{domain.chain_id}-{domain.market.lower()}.json"
        self._saved = _Remembered()

    def recall(self) -> tuple[PeerEntry, ...]:
        try:
            with self.path.open("rb") as file:
                self._saved = _Remembered.decode(file.read(_MAX_BYTES))
        except FileNotFoundError:
            pass
        except (OSError, PeerError) as error:
            log.warning("Ignoring the peers remembered in %s: %s", self.path, error)
        return self._saved.servers

    async def save(self, servers: Iterable[PeerEntry]) -> None:
        latest = _Remembered(servers=tuple(islice(servers, MAX_REMEMBERED)))
        if latest.servers and latest != self._saved:
            self._saved = latest
            try:
                await blocking(write_file, self.path, latest.encode(), durable=False)
            except TensorbidError as error:
                log.warning("%s", error)
