"""Paths as callers give them, and writes after which a crash leaves the old content or the new."""

import os
import tempfile
from pathlib import Path

from market.errors import TensorbidError

AnyPath = str | os.PathLike[str]


def absolute(path: AnyPath | None) -> Path | None:
    """At once, since a notebook may change its folder while a job runs."""
    return None if path is None else Path(path).expanduser().absolute()


def write_file(path: Path, data: bytes, *, mode: int = 0o644, durable: bool = True) -> None:
    """Unless `durable`, a power cut may still leave a part."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".part-")
        part = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(descriptor)
            part.chmod(mode)
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)
    except OSError as error:
        raise TensorbidError(
            f"Cannot write {path}: {error.strerror}. Check the folder's space and permissions."
        ) from None
