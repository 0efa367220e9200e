"""Describe a model's stages as every party knows them, and their first weights, with no torch."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, StringConstraints, model_validator

from market.base.blobs import ReadBlob, WriteBlob
from market.base.errors import TaskError
from market.base.record import Digest, Record
from market.compute.program.graph import Word
from market.compute.program.tensors import Array, Name, TensorSpec, versions_up_to
from market.compute.training.plan import MAX_TENSORS, Specs

WORK_VERSION = 2
"""Version 1 has no `fixed_buffers`."""
MAX_STAGES = 64
MAX_BLOBS = 256
LEAST_BLOB_BYTES = 16 << 20
_LABEL = b"tensorbid weights 1\n"
"""No state or log has this label. One that doubled as weights would be missing in later tasks."""

Family = Literal[
    "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral",
    "olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3", "stablelm", "starcoder2",
]  # fmt: skip
"""Miners can build a causal language model from a config with one of these `model_type`s."""
Index = Annotated[int, Field(ge=0, lt=MAX_TENSORS)]
"""An index is a tensor's position in its stage's `Holding.specs`."""


class Language(Record):
    family: Family
    library: Word
    """This is the version of `transformers`. Another version may round differently."""
    config: Annotated[str, StringConstraints(max_length=1 << 16)]
    """The config is JSON."""


class Holding(Record):
    """This lists the tensors of one stage."""

    parameters: Specs
    buffers: Specs = ()
    blobs: Annotated[tuple[Digest, ...], Field(max_length=MAX_BLOBS)]
    """These hold the first values end to end, cut so that loading them takes little memory."""
    language: Language | None = None
    """The tensors belong to this model. Without one, each call brings a graph."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if len({spec.name for spec in self.specs}) != len(self.specs):
            raise ValueError("a tensor's name is repeated")
        if len(self.specs) > MAX_TENSORS:
            raise ValueError(f"a stage may hold at most {MAX_TENSORS:,} tensors")
        if any(spec.dtype != "float32" for spec in self.parameters):
            raise ValueError("parameters must be float32")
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


def read_weights(holding: Holding, targets: Sequence[Array | None], read_blob: ReadBlob) -> None:
    """Fill the array of each of the holding's tensors. Blobs that no target needs are not read."""
    size, total = blob_bytes(holding.bytes), holding.bytes
    if len(holding.blobs) != -(-total // size):
        raise TaskError("the stage lists another number of blobs than its tensors fill")
    loaded, blob = -1, b""
    for number, start, place in _stretches(holding.specs, targets, size):
        if number != loaded:
            loaded, blob = number, read_blob(holding.blobs[number])
            length = len(_LABEL) + min(size, total - number * size)
            if len(blob) != length or not blob.startswith(_LABEL):
                raise TaskError("a blob of the stage's weights has the wrong size or format")
        place[:] = memoryview(blob)[len(_LABEL) + start :][: len(place)]
    for target in targets:
        if target is not None and target.dtype == np.bool_:
            np.not_equal(target.view(np.uint8), 0, out=target)


def _stretches(
    specs: Sequence[TensorSpec], targets: Sequence[Array | None], size: int
) -> Iterator[tuple[int, int, memoryview]]:
    """Yield a blob's number, an offset in it, and the memory to fill from there."""
    start = 0
    for spec, target in zip(specs, targets, strict=True):
        rest, at = memoryview(b"") if target is None else _as_bytes(target), start
        while rest:
            number, offset = divmod(at, size)
            yield number, offset, rest[: size - offset]
            rest, at = rest[size - offset :], at + size - offset
        start += spec.bytes


def _as_bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
