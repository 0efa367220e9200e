"""A container image travels as a list of files, followed by their bytes.

A node never opens a stranger's archive, and no engine sees one. The node writes its own from this
list, which has no way to name a tag, a volume, a device, an owner or a set-id bit.
"""

import io
import tarfile
from collections.abc import Sequence
from typing import IO, Annotated, Literal

from pydantic import Field

from market.base.errors import TaskError
from market.base.framing import framed, unframed
from market.base.record import Record
from market.compute.batch.groups import Size

MAX_IMAGE_BYTES = 4 << 30
MAX_FILES = 200_000
MAX_PATH = 1024
MOUNTED = ("dev", "proc", "sys", "tmp")
"""The engine mounts over these, and a link in their place could send a mount elsewhere."""
WHITEOUT = ".wh."

_MAX_LIST_BYTES = 64 << 20
_MAX_NAME_BYTES = 255
_HOSTS_PATH = "etc/hosts"
_HOSTS = b"127.0.0.1\tlocalhost\n::1\tlocalhost\n"
"""Docker mounts such a file. podman would add the operator's own hosts to it, so it mounts none."""
_TYPES = {"folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE, "alias": tarfile.LNKTYPE}

PathText = Annotated[str, Field(max_length=MAX_PATH, pattern=r"^[^\x00]*$")]


class ImageEntry(Record):
    path: PathText
    kind: Literal["folder", "file", "program", "link", "alias"]
    size: Size = 0
    target: PathText = ""
    """This is a symbolic link's text, or the earlier file for which an alias is another name."""


class _Files(Record):
    version: Literal[1] = 1
    entries: Annotated[tuple[ImageEntry, ...], Field(max_length=MAX_FILES)]


def pack_files(entries: Sequence[ImageEntry], contents: Sequence[bytes]) -> bytes:
    return framed(_Files(entries=tuple(entries)), contents)


def write_tar(blob: bytes, target: IO[bytes]) -> None:
    """Write the image as a tar archive. Root owns everything in it, and anyone may read it."""
    files, body = unframed(_Files, blob, _MAX_LIST_BYTES)
    _validate(files.entries)
    if sum(entry.size for entry in files.entries) != len(body) or len(body) > MAX_IMAGE_BYTES:
        raise TaskError("the image is not as long as its list of files says, or is too long")
    contents = io.BytesIO(blob)
    contents.seek(len(blob) - len(body))
    with tarfile.open(fileobj=target, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for entry in (*files.entries, *_missing_for_hosts(files.entries)):
            member = tarfile.TarInfo(entry.path)
            member.type = _TYPES.get(entry.kind, tarfile.REGTYPE)
            member.mode = 0o644 if entry.kind == "file" else 0o755
            member.size, member.linkname = entry.size, entry.target
            if entry.path == _HOSTS_PATH and member.isreg():
                contents.seek(entry.size, io.SEEK_CUR)
                member.size = len(_HOSTS)
                tar.addfile(member, io.BytesIO(_HOSTS))
            else:
                tar.addfile(member, contents)


def _missing_for_hosts(entries: Sequence[ImageEntry]) -> list[ImageEntry]:
    kinds = {entry.path: entry.kind for entry in entries}
    needed = ImageEntry(path="etc", kind="folder"), ImageEntry(path=_HOSTS_PATH, kind="file")
    has_place = kinds.get("etc", "folder") == "folder"
    return [entry for entry in needed if has_place and entry.path not in kinds]


def _validate(entries: Sequence[ImageEntry]) -> None:
    """Require each entry to lie in an earlier folder, so that none is written through a link."""
    kinds = {"": "folder"}
    for entry in entries:
        folder, _, name = entry.path.rpartition("/")
        is_plain = name not in ("", ".", "..") and not name.startswith(WHITEOUT)
        is_placed = kinds.get(folder) == "folder" and not entry.path.startswith("/")
        is_new = entry.path not in kinds and entry.path not in MOUNTED
        is_short = len(name.encode()) <= _MAX_NAME_BYTES
        is_whole = {
            "file": not entry.target,
            "program": not entry.target,
            "link": not entry.size and entry.target,
            "alias": not entry.size and kinds.get(entry.target) in ("file", "program"),
            "folder": not entry.size and not entry.target,
        }[entry.kind]
        if not (is_plain and is_placed and is_new and is_short and is_whole):
            raise TaskError(f"the image may not hold {entry.path!r:.80}")
        kinds[entry.path] = entry.kind
