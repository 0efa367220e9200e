"""Store the tensors that training reads and does not change.

A blob holds them by position and not by name. So one set of weights has one digest whatever
adapters are wrapped around it, and miners that hold it from an earlier job need not fetch it.
A published model's own safetensors file can be such a blob too.
"""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from market.base.blobs import ReadBlob, WriteBlob
from market.base.errors import TaskError
from market.base.record import Digest, Record
from market.compute.program.machines.interface import BFLOAT16
from market.compute.program.tensors import Array, Arrays, Name, pack, read_safetensors, unpack

MAX_FROZEN = 100_000
MAX_FROZEN_BLOBS = 56
_LEAST_PIECE_BYTES = 256 << 20
_MOST_PIECES = 24
"""Weights go into blobs of about equal size, since reading one briefly takes twice its memory."""


class FrozenPlace(NamedTuple):
    blob: Digest
    is_published: bool
    key: str


HeldTensors = MutableMapping[FrozenPlace, Array]
"""This has the frozen tensors that are in memory already, so that no blob is read for them."""


class Frozen(Record):
    digest: Digest
    names: Annotated[tuple[Name, ...], Field(max_length=MAX_FROZEN)]
    keys: Annotated[tuple[Name, ...], Field(exclude_if=lambda keys: not keys)] = ()
    """If the blob is a published file, the tensors have these names in it."""

    @model_validator(mode="after")
    def _has_one_key_each(self) -> Self:
        if self.keys and not len(self.names) == len(self.keys) == len(set(self.keys)):
            raise ValueError("each frozen tensor needs a key of its own")
        return self

    @property
    def places(self) -> dict[str, FrozenPlace]:
        keys = self.keys or map(str, range(len(self.names)))
        pairs = zip(self.names, keys, strict=True)
        return {name: FrozenPlace(self.digest, bool(self.keys), key) for name, key in pairs}


FrozenBlobs = Annotated[tuple[Frozen, ...], Field(max_length=MAX_FROZEN_BLOBS)]


def write_frozen(arrays: Arrays, write_blob: WriteBlob) -> tuple[Frozen, ...]:
    return tuple(write_frozen_piece(piece, write_blob) for piece in _pieces(arrays))


def write_frozen_piece(arrays: Arrays, write_blob: WriteBlob, *, narrows: bool = True) -> Frozen:
    """Write one blob of arrays. If it `narrows`, they are bfloat16 where that loses nothing."""
    stored = map(_narrowed, arrays.values()) if narrows else arrays.values()
    numbered = {str(number): array for number, array in enumerate(stored)}
    return Frozen(digest=write_blob(pack("frozen", numbered)), names=tuple(arrays))


def _narrowed(array: Array) -> Array:
    if array.dtype != np.float32 or array.ndim < 2:
        return array
    halves = np.ascontiguousarray(array).view(np.uint16)
    return array if halves[..., ::2].any() else halves[..., 1::2].copy().view(BFLOAT16)


def read_frozen(
    frozen: Sequence[Frozen], read_blob: ReadBlob, held: HeldTensors | None = None
) -> Arrays:
    """Read the frozen tensors as they are stored. A machine checks their shapes and types."""
    arrays, held = Arrays(), {} if held is None else held
    for each in frozen:
        places = each.places
        found = {at.key: known for at in places.values() if (known := held.get(at)) is not None}
        if len(found) < len(places):
            found = _read_blob(each, read_blob(each.digest)) | found
        for name, place in places.items():
            arrays[name] = held[place] = found[place.key]
    return arrays


def _read_blob(frozen: Frozen, blob: bytes) -> Arrays:
    found = read_safetensors("frozen", blob) if frozen.keys else unpack("frozen", blob, None)
    keys = {place.key for place in frozen.places.values()}
    if not (found.keys() >= keys if frozen.keys else found.keys() == keys):
        raise TaskError("the job and its blobs disagree on which tensors are frozen")
    return found


def _pieces(arrays: Arrays) -> Iterator[Arrays]:
    enough = max(sum(each.nbytes for each in arrays.values()) // _MOST_PIECES, _LEAST_PIECE_BYTES)
    piece, size = Arrays(), 0
    for name, array in arrays.items():
        piece[name] = array
        if (size := size + array.nbytes) >= enough:
            yield piece
            piece, size = {}, 0
    if piece:
        yield piece
