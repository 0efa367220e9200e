"""A worker runs in one of these arithmetic classes. Nodes import this, so it needs no torch."""

import ctypes
import platform
from array import array
from functools import cache
from importlib.metadata import version
from typing import Literal

from blake3 import blake3

from node.worker.processor import cpu_fact

Profile = Literal["native", "portable"]
RULES = "rules 2"
"""This is part of each class's name. Raise it with any change to the bits that a task gives."""

_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}
_FEW_PAGE_FAULTS = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
"""glibc keeps a step's activations for the next, and asks for huge pages for larger tensors."""
_PORTABLE = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_CBWR": "COMPATIBLE"}
_MATH_FUNCTIONS = ("cos", "erf", "exp", "expm1", "log", "log1p", "sin", "tanh")
_MATH_SAMPLES = 512


def environment(profile: Profile) -> dict[str, str]:
    """Return the variables that the libraries read as they load."""
    return _ONE_THREAD | _FEW_PAGE_FAULTS | (_PORTABLE if profile == "portable" else {})


@cache
def portable_arithmetic() -> str | None:
    """Return the portable class's name on this host, or None if the host cannot run it."""
    if platform.machine() != "x86_64" or not {"avx2", "fma"} <= set(cpu_fact("flags").split()):
        return None
    return f"torch {version('torch')}, {RULES}, portable x86_64, {math_library()}"


@cache
def math_library() -> str:
    """Name the C library by how it rounds, since torch's scalar loops call it.

    Its version would keep apart the many releases that round alike.
    """
    library = ctypes.CDLL("libm.so.6" if platform.libc_ver()[0] == "glibc" else None)
    results = array("d")
    for suffix, number in (("f", ctypes.c_float), ("", ctypes.c_double)):
        for name in _MATH_FUNCTIONS:
            function = ctypes.CFUNCTYPE(number, number)((name + suffix, library))
            results.extend(function((index + 1) / 127) for index in range(_MATH_SAMPLES))
    return f"libm {blake3(results.tobytes()).hexdigest(4)}"
