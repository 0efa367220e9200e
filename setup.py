"""Compile the kernels of the exact class, once for each kind of processor that has its own."""

import platform
from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("market/compute/program/machines/cpu")
FLAGS = """
    -O3 -std=gnu11 -pthread -fvisibility=hidden -fopenmp-simd -g0
    -fno-fast-math -ffp-contract=off -fwrapv -fno-strict-aliasing -fno-math-errno -fno-trapping-math
"""
"""The second line fixes the bits: every float operation rounds once, and integers wrap around."""
BUILDS = {"plain": ""}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = "-mavx2"
    BUILDS["avx512"] = "-mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mprefer-vector-width=512"

setup(
    ext_modules=[
        Extension(
            ".".join((*FOLDER.parts, f"kernels_{name}")),
            sources=sorted(map(str, FOLDER.glob("*.c"))),
            depends=sorted(map(str, FOLDER.glob("*.h"))),
            extra_compile_args=f"{FLAGS} {flags}".split(),
            libraries=["m", "pthread"],
        )
        for name, flags in BUILDS.items()
    ]
)
