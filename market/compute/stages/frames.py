"""A call, reply or state travels as a frame: a record that lists arrays, and then their bytes.

Unlike a safetensors blob, a frame is read where it lies, so a large one is never in memory twice.
"""

from collections.abc import Mapping
from typing import Annotated, TypeVar

import numpy as np
from pydantic import Field

from market.base.errors import TaskError
from market.base.framing import framed, unframed
from market.base.record import Record
from market.compute.program.tensors import VERSION, Array, Arrays, TensorSpec, Version

MAX_HEAD_BYTES = 64 << 20
MAX_ARRAYS = 1 << 17
_ALIGNMENT = 8

F = TypeVar("F", bound="Frame")


class Frame(Record):
    version: Version = VERSION
    arrays: Annotated[tuple[TensorSpec, ...], Field(max_length=MAX_ARRAYS)] = ()


def write_frame(head: Frame, arrays: Mapping[str, Array]) -> bytes:
    specs = tuple(TensorSpec.of(name, array) for name, array in arrays.items())
    start = framed(head.model_copy(update={"arrays": specs}))
    if len(start) > MAX_HEAD_BYTES or len(specs) > MAX_ARRAYS:
        raise TaskError(f"the {type(head).__name__} has too many parts")
    parts: list[bytes | memoryview] = [start]
    end = len(start)
    for array in arrays.values():
        parts += [bytes(-end % _ALIGNMENT), np.ascontiguousarray(array).reshape(-1).data]
        end += -end % _ALIGNMENT + array.nbytes
    return b"".join(parts)


def read_frame(kind: type[F], data: bytes) -> tuple[F, Arrays]:
    """Read a stranger's frame. The arrays cannot be written to."""
    head, body = unframed(kind, data, MAX_HEAD_BYTES)
    end, arrays = len(data) - len(body), {}
    for spec in head.arrays:
        start = end + -end % _ALIGNMENT
        end = start + spec.bytes
        if end > len(data):
            break
        array: Array = np.frombuffer(data, spec.dtype, spec.size, start)
        if spec.dtype == "bool":  # Kernels assume that a boolean's byte is 0 or 1.
            array = array.view(np.uint8) != 0
        arrays[spec.name] = array.reshape(spec.shape)
    if end != len(data) or len(arrays) != len(head.arrays):
        raise TaskError(f"the {kind.__name__} does not hold the arrays that it lists")
    return head, arrays
