"""Writes files so that a crash leaves either the old content or the new, and resolves paths."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from market.base.errors import TensorbidError

AnyPath = str | os.PathLike[str]

PRIVATE_FILE = 0o600
_PRIVATE_FOLDER = 0o700


class WriteError(TensorbidError):
    """A file on this machine cannot be written."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


class NoRoomError(WriteError):
    """The disk is full, or its user's quota is spent."""


def absolute(path: AnyPath | None) -> Path | None:
    """Make a path absolute at once, since a notebook may change its folder while a job runs."""
    return None if path is None else Path(path).expanduser().absolute()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` from writing `path` into a `WriteError` that names its cause."""
    try:
        yield
    except OSError as error:
        problem = f"Cannot write {path}: {error.strerror}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoRoomError(f"{problem} Free some space on that disk.", path) from None
        raise WriteError(f"{problem} Check the folder and its permissions.", path) from None


def write_file(path: Path, data: bytes, *, mode: int = 0o644, durable: bool = True) -> None:
    """Replace a file atomically. The umask may narrow `mode`.

    Unless `durable` is set, a power cut may still leave an incomplete file.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        part = path.with_name(f".part-{secrets.token_hex(8)}")
        try:
            with open(part, "xb", opener=partial(os.open, mode=mode)) as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)


def make_private(folder: Path) -> None:
    """Create a folder that only its owner can enter, or close an existing one to other users.

    A folder that is another user's, or that all users share as they do /tmp, is left as it is. So
    is one that cannot be made: the first write to it will say why.
    """
    with suppress(OSError):
        folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
        status = folder.stat()
        is_shared = status.st_mode & stat.S_ISVTX or folder.resolve() == Path("/")
        if status.st_uid == os.geteuid() and not is_shared and status.st_mode & 0o077:
            folder.chmod(_PRIVATE_FOLDER)
