"""A running node writes its status to a file, which other commands read."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from market.base.errors import PeerError
from market.base.files import NoRoomError, write_file
from market.base.record import Record
from node.system.processes import ProcessId

_KEPT_WARNINGS = 5
_LOGGERS = ("ledger", "node")


class RigStatus(Record):
    ranks: int
    """This counts the ranks that work. It is one if the rig could not form."""
    tasks: int
    """This counts the training tasks and probes since the node started."""
    shared_tasks: int


class NodeStatus(Record):
    version: Literal[1] = 1
    process: ProcessId
    peer: str
    verifiers: int
    """The node is connected to this many of the network's other verifiers."""
    trouble: str | None
    hears_offers: bool = False
    arithmetic: str | None = None
    leases: int = 0
    activity: str | None = None
    rate: int | None = None
    rig: RigStatus | None = None
    warnings: tuple[str, ...] = ()
    """These are the run's latest warnings, with their times, since a trouble may have passed."""


class RecentWarnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: deque[str] = deque(maxlen=_KEPT_WARNINGS)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(f"{time.strftime('%F %T')} {record.getMessage():.500}")

    @contextmanager
    def recording(self) -> Iterator[None]:
        for name in _LOGGERS:
            logging.getLogger(name).addHandler(self)
        try:
            yield
        finally:
            for name in _LOGGERS:
                logging.getLogger(name).removeHandler(self)


def status_path(data: Path) -> Path:
    return data / "status.json"


def write_status(data: Path, status: NodeStatus) -> bool:
    """Write the status. If the disk is full, try to overwrite the old file and return False."""
    try:
        write_file(status_path(data), status.encode())
    except NoRoomError:
        with suppress(OSError), status_path(data).open("r+b") as file:
            file.write(status.encode())
            file.truncate()
        return False
    return True


def last_status(data: Path) -> NodeStatus | None:
    """Return the status last written. A node that is stopped removes it; one that dies does not."""
    try:
        return NodeStatus.decode(status_path(data).read_bytes())
    except (FileNotFoundError, PeerError):
        return None


def read_status(data: Path) -> NodeStatus | None:
    """Return the node's status, or None if it is not running."""
    status = last_status(data)
    return status if status and status.process.find() else None
