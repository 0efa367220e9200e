"""Define what every machine offers, and the helpers that the machines share."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from market.compute.program.primitives import Node, Program, ProgramError

BFLOAT16 = np.dtype([("bfloat16", "<u2")])
"""NumPy lacks this type, so an array of it holds the upper halves of float32 numbers."""

Buffer = Any
"""A buffer is an array in a machine's own memory, which can be sliced, reshaped and added to."""


class DeviceError(Exception):
    """The device failed, which says nothing about the program. The process cannot go on."""


@dataclass(frozen=True)
class Fixed:
    """These inputs never change, so what follows from them alone is computed once.

    Programs that are loaded with the same `Fixed` share those results.
    """

    arrays: Mapping[str, Buffer] = field(default_factory=dict)
    derived: WeakValueDictionary[bytes, Buffer] = field(default_factory=WeakValueDictionary)
    is_lazy: bool = False
    """If true, looking at one of the `arrays` makes it, and none is narrow."""


class Loaded(Protocol):
    def __call__(
        self, inputs: Mapping[str, Buffer], into: Mapping[str, Buffer] | None = None
    ) -> dict[str, Buffer]:
        """Run the program. An input may also be a NumPy array, and those it lacks are ignored.

        An output goes to its buffer in `into`, or else to a new one. Such a buffer may be the
        input of the same name, and must share memory with no other.
        """


class Machine(Protocol):
    name: str
    """This says which kernels run. It is for people, since all give the same bits."""
    threads: int
    """A program that starts now may use this many cores."""

    def put(self, array: NDArray[Any]) -> Buffer:
        """Copy an array to the machine, with floats as float32 and integers as int64."""

    def get(self, buffer: Buffer) -> NDArray[Any]:
        """Return a buffer as a NumPy array, which may share its memory."""

    def empty(self, size: int) -> Buffer:
        """Return a vector of floats that is yet to be written."""

    def load(self, program: Program, fixed: Fixed | None = None) -> Loaded:
        """Prepare to run a program that the checker has passed."""


def widened(array: NDArray[Any], *, copy: bool = False) -> NDArray[Any]:
    """Return an array in the type that programs use for it, dense and aligned."""
    array = np.asarray(array)
    if array.dtype == BFLOAT16:
        words = array.view(np.uint16).astype(np.uint32, order="C")
        words <<= 16
        return words.view(np.float32)
    if array.dtype.kind == "b":
        return np.asarray(array.view(np.uint8) != 0, order="C")
    dtype = np.float32 if array.dtype.kind == "f" else np.int64
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned and not copy:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype, order="C")


def narrow_type(node: Node, array: Buffer) -> str | None:
    """Name the type in which a machine can keep this array for an input, if that is narrower."""
    if not isinstance(array, np.ndarray) or array.shape != node.numbers:
        return None
    if array.dtype == BFLOAT16 and node.type == "float32":
        return "bfloat16"
    return "int8" if array.dtype == np.int8 and node.type == "int64" else None


def is_narrow(node: Node) -> bool:
    return str(node.type) in ("bfloat16", "int8")


def check_input(node: Node, dtype: str, shape: tuple[int, ...]) -> None:
    if (dtype, shape) != (node.type, node.numbers):
        raise ProgramError(
            f"the program takes {node.type} {list(node.numbers)} as {node.name!r:.80}, "
            f"and was given {dtype} {list(shape)}"
        )


def given(inputs: Mapping[str, Buffer], node: Node) -> Buffer:
    if node.name not in inputs:
        raise ProgramError(f"the program reads {node.name!r:.80}, which it was not given")
    return inputs[node.name]


def constant_array(node: Node) -> NDArray[Any]:
    """Return the value of a `constant` or an `iota`."""
    if node.primitive == "iota":
        return np.arange(node.size, dtype=np.int64)
    is_float = node.type == "float32"
    return np.array(node.numbers, np.uint32 if is_float else node.type).view(node.type)


def keys_of(nodes: Sequence[Node], once: set[int]) -> dict[int, bytes]:
    """Name each value that never changes by how it is computed, whichever program has it."""
    keys: dict[int, bytes] = {}
    for number in sorted(once):
        operands = [(keys[view.value], *view[1:]) for view in nodes[number].operands]
        described = repr((nodes[number][:3], operands, nodes[number][4:]))
        keys[number] = hashlib.sha256(described.encode()).digest()
    return keys
