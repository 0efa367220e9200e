"""Describe a model's stages as every party knows them, and their first weights."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from market.base.blobs import ReadBlob, WriteBlob
from market.base.errors import TaskError
from market.base.record import Digest, Record
from market.compute.program.primitives import BOOL, FLOAT, INTEGER
from market.compute.program.tensors import Array, Name, TensorSpec, versions_up_to
from market.compute.stages.language_options import Language
from market.compute.stages.recent import Recent
from market.compute.training.plan import MAX_TENSORS, Specs

WORK_VERSION = 2
"""Version 1 has no `fixed_buffers`, and its language models, which were configs, are refused."""
MAX_STAGES = 64
MAX_BLOBS = 256
LEAST_BLOB_BYTES = 16 << 20
_KEPT_BLOBS = 2
_LABEL = b"tensorbid weights 1\n"
"""No state or log has this label. One that doubled as weights would be missing in later tasks."""

Index = Annotated[int, Field(ge=0, lt=MAX_TENSORS)]
"""An index is a tensor's position in its stage's `Holding.specs`."""


class Holding(Record):
    """This lists the tensors of one stage."""

    parameters: Specs
    buffers: Specs = ()
    blobs: Annotated[tuple[Digest, ...], Field(max_length=MAX_BLOBS)]
    """These hold the first values end to end, cut so that loading them takes little memory."""
    language: Language | None = None
    """The tensors belong to this model. Without one, each call brings a program."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if len({spec.name for spec in self.specs}) != len(self.specs):
            raise ValueError("a tensor's name is repeated")
        if len(self.specs) > MAX_TENSORS:
            raise ValueError(f"a stage may hold at most {MAX_TENSORS:,} tensors")
        if any(spec.dtype != "float32" for spec in self.parameters):
            raise ValueError("parameters must be float32")
        if any(spec.dtype not in (FLOAT, INTEGER, BOOL) for spec in self.buffers):
            raise ValueError("buffers must be float32, int64 or bool")
        return self

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return self.parameters + self.buffers

    @property
    def bytes(self) -> int:
        return sum(spec.bytes for spec in self.specs)

    def indices(self) -> dict[Name, int]:
        return {spec.name: index for index, spec in enumerate(self.specs)}


class StageWork(Record):
    version: Annotated[int, versions_up_to(WORK_VERSION)] = WORK_VERSION
    training: bool
    """If this is false, no call changes a parameter, and no state can pretend that one did."""
    fixed_buffers: bool = False
    """If this is true, no call or state changes a buffer."""
    stages: Annotated[tuple[Holding, ...], Field(min_length=1, max_length=MAX_STAGES + 1)]
    """The last stage is the probe's."""


def blob_bytes(total: int) -> int:
    return max(LEAST_BLOB_BYTES, -(-total // MAX_BLOBS))


def write_weights(arrays: Iterable[Array], total: int, write_blob: WriteBlob) -> tuple[Digest, ...]:
    """Write `arrays`, which have `total` bytes, as blobs. They are read one at a time."""
    size, blobs, waiting = blob_bytes(total), [], bytearray()
    for array in arrays:
        rest = _as_bytes(np.ascontiguousarray(array))
        while len(waiting) + len(rest) >= size:
            cut = size - len(waiting)
            blobs.append(write_blob(b"".join([_LABEL, waiting, rest[:cut]])))
            waiting, rest = bytearray(), rest[cut:]
        waiting += rest
    return (*blobs, write_blob(_LABEL + waiting)) if waiting else tuple(blobs)


class FirstWeights:
    """This reads a holding's tensors from its blobs, in about the order in which they lie."""

    def __init__(self, holding: Holding, read_blob: ReadBlob) -> None:
        self._specs, self._blobs, self._read_blob = holding.specs, holding.blobs, read_blob
        self._starts = list(accumulate((spec.bytes for spec in self._specs), initial=0))
        self._size = blob_bytes(total := self._starts[-1])
        if len(self._blobs) != -(-total // self._size):
            raise TaskError("the stage lists another number of blobs than its tensors fill")
        self._loaded = Recent[int, bytes](_KEPT_BLOBS)

    def check(self, index: int) -> None:
        """Raise unless a tensor can be read."""
        for _ in self._stretches(index):
            pass

    def read(self, index: int) -> Array:
        spec = self._specs[index]
        array = np.empty(spec.shape, spec.dtype)
        rest = _as_bytes(array)
        for stretch in self._stretches(index):
            rest[: len(stretch)], rest = stretch, rest[len(stretch) :]
        return array

    def _stretches(self, index: int) -> Iterator[memoryview]:
        at, end = self._starts[index : index + 2]
        while at < end:
            number, offset = divmod(at, self._size)
            blob = memoryview(self._loaded.get(number, self._load))
            stretch = blob[len(_LABEL) + offset :][: end - at]
            yield stretch
            at += len(stretch)

    def _load(self, number: int) -> bytes:
        blob = self._read_blob(self._blobs[number])
        length = len(_LABEL) + min(self._size, self._starts[-1] - number * self._size)
        if len(blob) != length or not blob.startswith(_LABEL):
            raise TaskError("a blob of the stage's weights has the wrong size or format")
        return blob


def _as_bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
