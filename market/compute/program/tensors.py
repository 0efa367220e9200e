"""Pack named arrays into blobs. Each is a safetensors file that carries its kind and version."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, StringConstraints
from safetensors import SafetensorError, deserialize

from market.base.errors import TaskError
from market.base.record import Record
from market.base.text import printable
from market.compute.program.machines.interface import BFLOAT16
from market.compute.program.primitives import ProgramError

VERSION = 1
MAX_ELEMENTS = 1 << 40
FORMAT_KEY = ".format"
"""No module can have a tensor of this name."""

DTYPE_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
_STORED_TYPES = {code: np.dtype(name) for name, code in DTYPE_CODES.items()} | {"BF16": BFLOAT16}
_STORED_CODES = {dtype: code for code, dtype in _STORED_TYPES.items()}

Array = NDArray[Any]
Arrays = dict[str, Array]


def _not_too_large(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(max(1, size) for size in shape) > MAX_ELEMENTS:
        raise ValueError("the shape has too many elements")
    return shape


DType = Literal["float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"]
Name = Annotated[str, StringConstraints(min_length=1, max_length=512)]
Shape = Annotated[
    tuple[Annotated[int, Field(ge=0)], ...], Field(max_length=12), AfterValidator(_not_too_large)
]


class TensorSpec(Record):
    name: Name
    dtype: DType
    shape: Shape

    @classmethod
    def of(cls, name: str, array: Array) -> Self:
        return cls.model_validate({"name": name, "dtype": array.dtype.name, "shape": array.shape})

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize


def vector(name: str, size: int, dtype: DType = "float32") -> TensorSpec:
    return TensorSpec(name=name, dtype=dtype, shape=(size,))


def write_safetensors(arrays: Mapping[str, Array], **metadata: str) -> bytes:
    """Write the file here, since digests are compared and a library's order or padding may vary."""
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    entries, offset = {}, 0
    for name in names:
        array = arrays[name]
        entries[name] = {
            "dtype": _STORED_CODES[array.dtype],
            "shape": array.shape,
            "data_offsets": (offset, offset + array.nbytes),
        }
        offset += array.nbytes
    described: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    header = json.dumps(described | entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    contents = (
        np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data for name in names
    )
    return b"".join([len(header).to_bytes(8, "little"), header, *contents])


def read_safetensors(kind: str, blob: bytes) -> Arrays:
    """Read a stranger's file. Each array has memory of its own."""
    try:
        return {
            name: np.frombuffer(each["data"], _STORED_TYPES[each["dtype"]]).reshape(each["shape"])
            for name, each in deserialize(blob)  # type: ignore[no-untyped-call]
        }
    except (SafetensorError, KeyError, ValueError, TypeError):
        raise TaskError(f"the {kind} is not a readable safetensors file") from None


def pack(kind: str, arrays: Mapping[str, Array], version: int = VERSION) -> bytes:
    label = np.frombuffer(f"{kind} {version}".encode(), np.uint8)
    return write_safetensors({FORMAT_KEY: label, **arrays})


def unpack(
    kind: str,
    blob: bytes,
    specs: Iterable[TensorSpec] | None,
    optional: str = "",
    *,
    version: int = VERSION,
    of_any_length: str = "",
) -> Arrays:
    """Read a stranger's blob. It must hold just the arrays in any `specs`, or lack `optional`.

    It must also hold the bytes that `of_any_length` names, if that names any.
    """
    arrays = read_safetensors(kind, blob)
    label = arrays.pop(FORMAT_KEY, np.zeros(0)).tobytes()[:40].decode(errors="replace")
    if label != f"{kind} {version}":
        raise TaskError(f"the blob's format is {label!r}, where '{kind} {version}' was expected")
    if specs is None:
        return arrays
    found = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
    expected = {spec.name: (spec.dtype, spec.shape) for spec in specs}
    if of_any_length:
        expected[of_any_length] = "uint8", (np.size(arrays.get(of_any_length, ())),)
    if optional not in found:
        expected.pop(optional, None)
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name):
            theirs, ours = found.get(name, "nothing"), expected.get(name, "nothing")
            fault = f"the {kind} has {theirs} for {name!r:.80}, where this job has {ours}"
            raise TaskError(printable(fault))
    return arrays


@contextmanager
def blaming_task() -> Iterator[None]:
    """Turn a fault of a stranger's program, or of the arrays for it, into a `TaskError`."""
    try:
        yield
    except ProgramError as error:
        raise TaskError(printable(str(error))) from None


def packed_bytes(specs: Iterable[TensorSpec]) -> int:
    """Return an upper bound on the size of a blob of these arrays."""
    return 256 + sum(spec.bytes + len(json.dumps(spec.name)) + 256 for spec in specs)


def within(array: Array, limit: float) -> bool:
    """Whether every value lies in [-limit, limit]. NaN does not."""
    return array.size == 0 or (-limit <= float(array.min()) and float(array.max()) <= limit)


def versions_up_to(newest: int) -> AfterValidator:
    """Return the check of a record's `version`, for a format whose earlier versions still open."""
    known = f"up to {newest}" if newest > 1 else "version 1"

    def check(version: int) -> int:
        if not 1 <= version <= newest:
            raise ValueError(f"it has version {version} and this Tensorbid reads {known}")
        return version

    return AfterValidator(check)


Version = Annotated[int, versions_up_to(VERSION)]
