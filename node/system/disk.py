"""These functions check that a node's disk has the room that its work needs."""

import logging
import shutil
from pathlib import Path

import trio

from market.base.files import NoRoomError

log = logging.getLogger(__name__)

RESERVE_BYTES = 16 << 20
"""This much is kept free of blobs, so that the books can still record what a node is owed."""
_POLL_SECONDS = 1


def lack_of_room(folder: Path, needed: int = 0) -> str | None:
    """Return advice if the disk of `folder` cannot take `needed` bytes beyond the reserve."""
    try:
        free = shutil.disk_usage(folder).free
    except FileNotFoundError:
        return lack_of_room(folder.parent, needed)
    if free >= (wanted := RESERVE_BYTES + needed):
        return None
    return f"The disk of {folder} has less than {wanted >> 20:,} MiB free. Free some space on it."


def validate_room(path: Path, size: int) -> None:
    """Raise `NoRoomError` if a file of `size` bytes at `path` would eat into the reserve."""
    if trouble := lack_of_room(path.parent, size):
        raise NoRoomError(trouble, path)


async def wait_for_room(folder: Path) -> None:
    """Return once the disk has its reserve free. Stopping the node is the only other way out."""
    if trouble := lack_of_room(folder):
        log.warning("%s The node waits until then.", trouble)
        while lack_of_room(folder):  # noqa: ASYNC110 - nothing announces free space
            await trio.sleep(_POLL_SECONDS)
