"""Load a build of the compiled kernels, and run plans on it."""

import ctypes
import threading
import weakref
from array import array
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from market.compute.program.machines.cpu.plan import ALIGNMENT, Plan


class MissingKernelsError(ImportError):
    """The package was not installed in a way that compiles its kernels."""


def address_of(buffer: NDArray[Any]) -> int:
    address: int = buffer.ctypes.data
    return address


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-address_of(memory) % ALIGNMENT :][:size]


class Arena:
    """Programs run one at a time, so all share this memory. It goes with the last of them."""

    def __init__(self) -> None:
        self._memory = aligned_bytes(0)

    def reserve(self, size: int) -> int:
        if len(self._memory) < size:
            self._memory = aligned_bytes(0)
            self._memory = aligned_bytes(size)
        return address_of(self._memory)


class Kernels:
    def __init__(self, build: str) -> None:
        spec = find_spec(f"{__package__}.kernels_{build}")
        if spec is None:
            raise MissingKernelsError(
                "Tensorbid's kernels are not compiled. Install it again with pip, which needs gcc."
            )
        self._library = library = ctypes.CDLL(spec.origin)
        library.instruction_names.restype = library.runnable_builds.restype = ctypes.c_char_p
        library.start_threads.argtypes = [ctypes.c_int64]
        library.start_threads.restype = ctypes.c_int64
        library.run_plan.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
        self.codes = {
            name: n for n, name in enumerate(library.instruction_names().decode().split())
        }
        self.runnable: list[str] = library.runnable_builds().decode().split()
        """This processor can run these builds, the fastest first."""
        self._lock = threading.Lock()
        self._arena = weakref.ref(Arena())

    def start_threads(self, count: int) -> int:
        """Grow the pool to `count` threads if the system allows, and return how many may work."""
        with self._lock:
            return min(int(self._library.start_threads(count)), count)

    def arena(self) -> Arena:
        arena = self._arena() or Arena()
        self._arena = weakref.ref(arena)
        return arena

    def run(self, plan: Plan, arena: Arena, buffers: Sequence[int], threads: int) -> None:
        """Run a plan, given the address of each of the caller's buffers."""
        with self._lock:
            start = arena.reserve(plan.arena_bytes + threads * plan.scratch_bytes)
            bases = array("q", [0, start, start + plan.arena_bytes, *buffers])
            run = array("q", [_start(plan.words), _start(bases), plan.scratch_bytes, threads])
            self._library.run_plan(_start(run), _start(plan.steps), len(plan.steps) // 2)


@cache
def load_kernels(build: str) -> Kernels:
    return Kernels(build)


def runnable_builds() -> list[str]:
    return load_kernels("plain").runnable


def _start(words: "array[int]") -> int:
    return words.buffer_info()[0]
