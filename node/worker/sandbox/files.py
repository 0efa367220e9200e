"""This module lists the files that a worker may open."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from node.worker.sandbox.landlock import CONTROL_DEVICE, CREATE, LIST, READ, TRUNCATE, WRITE

_OWN_PACKAGES = ("market", "node")
_SYSTEM = """
    /lib /lib64 /usr/lib /usr/lib64 /etc/ld.so.cache /proc/cpuinfo /proc/meminfo /proc/self/auxv
    /proc/self/statm /sys/devices/system/cpu /sys/devices/system/node /dev/urandom
"""
_FOR_CUDA = """
    /usr/local/cuda /proc/self /proc/driver/nvidia /proc/devices /proc/modules /proc/sys/vm
    /sys/bus/pci /sys/devices /sys/module
"""


def allowed_files(folder: Path, uses_cuda: bool, is_rank: bool) -> Iterator[tuple[Path, int]]:
    yield folder / "in", READ | LIST
    yield folder / "out", WRITE | CREATE | TRUNCATE
    for path in (*_python_install(), *_SYSTEM.split()):
        yield Path(path), READ | LIST
    for name in _OWN_PACKAGES:
        for package in map(Path, sys.modules[name].__path__):
            # Grant file by file, since an operator may keep anything beside the source.
            yield package, LIST
            yield from ((file, READ) for file in package.rglob("*.py") if not file.is_symlink())
    if is_rank:
        yield from _gloo_files()
    if uses_cuda:
        yield from _cuda_files()


def _python_install() -> Iterator[str]:
    """Yield Python's library folders, and not `sys.prefix`, which may be a checkout or a home."""
    yield sysconfig.get_path("stdlib")
    yield from (entry for entry in sys.path if entry.endswith("lib-dynload"))
    yield from site.getsitepackages()
    for name in ("torch", "numpy"):
        if name in sys.modules:
            yield from sys.modules[name].__path__


def _gloo_files() -> Iterator[tuple[Path, int]]:
    """Yield the files in which gloo looks for its network card. It fails if they are refused."""
    yield (devices := Path("/sys/bus/pci/devices")), LIST
    yield from ((file, READ) for file in devices.glob("*/class"))
    yield from ((folder, LIST) for folder in devices.glob("*/net"))


def _cuda_files() -> Iterator[tuple[Path, int]]:
    yield from ((Path(path), READ | LIST) for path in _FOR_CUDA.split())
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        yield from ((library, READ) for library in Path(folder).glob("*.so*"))
    for device in (*Path("/dev").glob("nvidia*"), Path("/dev/dxg")):
        yield device, READ | WRITE | CONTROL_DEVICE
    # The driver names its threads.
    yield Path("/proc/self/task"), WRITE | TRUNCATE
