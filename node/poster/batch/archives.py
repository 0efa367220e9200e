"""Reads what `podman save` or `docker save` wrote, and lays its layers over each other."""

import lzma
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from market.base.blobs import WriteBlob
from market.base.errors import InputError
from market.base.record import Digest
from market.compute.batch import images
from market.compute.batch.images import MAX_FILES, MAX_IMAGE_BYTES, WHITEOUT, ImageEntry

_ADVICE = "Write it with `podman save -o FILE IMAGE`"
_REBUILD = "Build it with --platform linux/amd64"
_OPAQUE = ".wh..wh..opq"
_MAX_JSON_BYTES = 4 << 20
_MAX_LINKS = 40
_MAX_DEPTH = 128
_MAX_MEMBERS = 5 * MAX_FILES
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RecursionError, OSError)
_MACHINES: dict[str, Literal["amd64", "arm64"]] = {"linux/amd64": "amd64", "linux/arm64": "arm64"}
_ZSTD = b"\x28\xb5\x2f\xfd"

T = TypeVar("T")


@dataclass(frozen=True)
class Image:
    files: Digest
    command: tuple[str, ...]
    """The command that it runs if the job names no other."""
    environment: tuple[str, ...]
    directory: str | None
    machine: Literal["amd64", "arm64"]


class _Defaults(BaseModel):
    entrypoint: tuple[str, ...] | None = Field(None, alias="Entrypoint")
    command: tuple[str, ...] | None = Field(None, alias="Cmd")
    environment: tuple[str, ...] | None = Field(None, alias="Env")
    directory: str | None = Field(None, alias="WorkingDir")


class _Config(BaseModel):
    architecture: str
    os: str
    config: _Defaults | None = None


class _SavedImage(BaseModel):
    config: str = Field(alias="Config")
    layers: list[str] = Field(alias="Layers")


class _Descriptor(BaseModel):
    digest: str

    @property
    def path(self) -> str:
        return "blobs/" + self.digest.replace(":", "/")


class _Index(BaseModel):
    manifests: list[_Descriptor]


class _Manifest(BaseModel):
    config: _Descriptor
    layers: list[_Descriptor]


@dataclass(frozen=True, eq=False)
class _File:
    data: bytes
    kind: Literal["file", "program"]


_Folder = dict[str, "_Folder | _File | str"]
"""In a folder, a string stands for a symbolic link to that path."""


class _ArchiveError(Exception):
    """The archive cannot be used. The message is to follow the name of the file."""


def read_archive(path: Path, write_blob: WriteBlob) -> Image:
    """Read an image archive in Docker's format or OCI's, compressed or not."""
    tree = _Tree()
    try:
        with tarfile.open(path) as archive:
            saved = _only_image(archive)
            config = _parse(archive, saved.config, _Config)
            made_for = f"{config.os}/{config.architecture}"
            if not (machine := _MACHINES.get(made_for)):
                raise _ArchiveError(f"is for {made_for!r:.40}. {_REBUILD}")
            for layer in saved.layers:
                tree.add_layer(_member(archive, layer))
        listed = list(tree.entries())
    except _ArchiveError as error:
        raise InputError(f"{path} {error}.") from None
    except _DAMAGE as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {path}: {reason}. Check the path.") from None
        raise InputError(f"{path} is not an image archive, or is cut short. {_ADVICE}.") from None
    blob = images.pack_files([entry for entry, _ in listed], [data for _, data in listed])
    own = config.config or _Defaults.model_validate({})
    command = (*(own.entrypoint or ()), *(own.command or ()))
    directory = "/" + own.directory.lstrip("/") if own.directory else None
    return Image(write_blob(blob), command, own.environment or (), directory, machine)


def _only_image(archive: tarfile.TarFile) -> _SavedImage:
    if {"manifest.json", "./manifest.json"} & set(archive.getnames()):
        return _only(_parse(archive, "manifest.json", list[_SavedImage]))
    chosen = _only(_parse(archive, "index.json", _Index).manifests)
    manifest = _parse(archive, chosen.path, _Manifest)
    layers = [layer.path for layer in manifest.layers]
    return _SavedImage.model_validate({"Config": manifest.config.path, "Layers": layers})


def _only(found: list[T]) -> T:
    if len(found) != 1:
        raise _ArchiveError(f"holds {len(found)} images, and a job runs one. {_ADVICE}")
    return found[0]


def _member(archive: tarfile.TarFile, name: str) -> IO[bytes]:
    for spelling in (name, f"./{name}"):
        with suppress(KeyError):
            if file := archive.extractfile(spelling):
                return file
    raise _ArchiveError(f"is not an image archive: it has no {name!r:.100}. {_ADVICE}")


def _parse(archive: tarfile.TarFile, name: str, model: type[T]) -> T:
    try:
        return TypeAdapter(model).validate_json(_member(archive, name).read(_MAX_JSON_BYTES))
    except ValidationError:
        raise _ArchiveError(f"does not describe one image in {name!r:.100}. {_ADVICE}") from None


class _Tree:
    def __init__(self) -> None:
        self._root: _Folder = {}
        self._members = self._bytes = 0

    def add_layer(self, file: IO[bytes]) -> None:
        if file.read(len(_ZSTD)) == _ZSTD:
            raise _ArchiveError(f"has layers in zstd. {_ADVICE}")
        file.seek(0)
        with tarfile.open(fileobj=file) as layer:
            members = [(self._admit(member), member) for member in layer]
            # A whiteout hides only what earlier layers hold, wherever it stands in its own.
            for parts, _ in members:
                if parts and parts[-1] == _OPAQUE:
                    self._folder(parts[:-1]).clear()
                elif parts and parts[-1].startswith(WHITEOUT):
                    self._folder(parts[:-1]).pop(parts[-1].removeprefix(WHITEOUT), None)
            for parts, member in members:
                if parts and not any(part.startswith(WHITEOUT) for part in parts):
                    self._place(self._folder(parts[:-1]), parts[-1], member, layer)

    def entries(self) -> Iterator[tuple[ImageEntry, bytes]]:
        """Yield the files in sorted order, so that an image has one digest however it was saved."""
        first_names: dict[_File, str] = {}
        kept = {name: node for name, node in self._root.items() if name not in images.MOUNTED}
        for count, (path, node) in enumerate(_walk(kept, ""), start=1):
            if count > MAX_FILES:
                raise _ArchiveError(f"has over {MAX_FILES:,} files. Make the image smaller")
            if isinstance(node, dict):
                yield ImageEntry(path=path, kind="folder"), b""
            elif isinstance(node, str):
                yield ImageEntry(path=path, kind="link", target=node), b""
            elif (first := first_names.setdefault(node, path)) != path:
                yield ImageEntry(path=path, kind="alias", target=first), b""
            else:
                yield ImageEntry(path=path, kind=node.kind, size=len(node.data)), node.data

    def _admit(self, member: tarfile.TarInfo) -> list[str]:
        self._members, self._bytes = self._members + 1, self._bytes + max(0, member.size)
        if self._members > _MAX_MEMBERS or self._bytes > MAX_IMAGE_BYTES:
            limits = f"{MAX_IMAGE_BYTES >> 30} GiB or {MAX_FILES:,} files"
            raise _ArchiveError(f"unpacks to over {limits}. Make the image smaller")
        _validate_path(member.linkname)
        parts = _parts(_validate_path(member.name))
        if ".." in parts:
            raise _ArchiveError(f"has a file outside the image, {member.name!r:.80}. {_ADVICE}")
        return parts

    def _place(
        self, folder: _Folder, name: str, member: tarfile.TarInfo, layer: tarfile.TarFile
    ) -> None:
        """Put a layer's member into `folder`. Devices and pipes are left out."""
        if member.isdir():
            if not isinstance(folder.get(name), dict):
                folder[name] = {}
        elif member.issym() and member.linkname:
            folder[name] = member.linkname
        elif member.islnk():
            *place, last = _parts(member.linkname) or [""]
            if not isinstance(other := self._folder(place).get(last), _File | str):
                raise _ArchiveError(f"links to {member.linkname!r:.80}, which it lacks. {_ADVICE}")
            folder[name] = other
        elif member.isreg() and (file := layer.extractfile(member)):
            folder[name] = _File(file.read(), "program" if member.mode & 0o111 else "file")

    def _folder(self, parts: list[str]) -> _Folder:
        """Find or make a folder. Links are followed, and none leads out of the root."""
        trail, pending, links = [self._root], parts[::-1], 0
        while pending:
            if (name := pending.pop()) == "..":
                trail = trail[:-1] or trail
            elif isinstance(node := trail[-1].setdefault(name, {}), dict):
                trail.append(node)
            elif isinstance(node, str) and (links := links + 1) <= _MAX_LINKS:
                trail = trail[:1] if node.startswith("/") else trail
                pending += _parts(node)[::-1]
            else:
                raise _ArchiveError(f"uses {name!r:.80} as a folder, which it is not. {_ADVICE}")
        return trail[-1]


def _walk(folder: _Folder, prefix: str) -> Iterator[tuple[str, "_Folder | _File | str"]]:
    for name, node in sorted(folder.items()):
        yield _validate_path(prefix + name), node
        if isinstance(node, dict):
            yield from _walk(node, f"{prefix}{name}/")


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _validate_path(path: str) -> str:
    is_text = path.encode(errors="replace").decode() == path and "\0" not in path
    if not is_text or len(path) > images.MAX_PATH or path.count("/") > _MAX_DEPTH:
        raise _ArchiveError(f"has a path that is too long or is not UTF-8, {path!r:.80}. Rename it")
    return path
