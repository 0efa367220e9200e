"""This module describes, without torch, what makes MKL and oneDNN choose other kernels.

They choose by the processor's model, and size blocks by its caches. Another size adds up in another
order, and so rounds differently.
"""

import os
import platform
from functools import cache
from pathlib import Path

_FACTS = Path("/proc/cpuinfo")
_CORES = Path("/sys/devices/system/cpu")
_MODEL = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
_CACHE = ("level", "type", "size", "ways_of_associativity")


def cpu_fact(name: str, number: int | None = None) -> str:
    """Return a field of /proc/cpuinfo for the CPU `number` or the first, or else nothing."""
    for facts in _facts(_FACTS):
        if name in facts and (number is None or facts.get("processor") == str(number)):
            return facts[name]
    return ""


def model(number: int | None = None) -> str:
    """Return the maker and its numbers for the design, such as "AuthenticAMD 25 17"."""
    return " ".join(filter(None, (cpu_fact(name, number) for name in _MODEL))) or platform.system()


def caches(number: int) -> list[str]:
    """Describe each cache of one CPU, with how many share it: oneDNN divides its size by that."""
    return [
        " ".join([*(_read(each / name) for name in _CACHE), _count(each / "shared_cpu_map")])
        for each in sorted((_CORES / f"cpu{number}" / "cache").glob("index*"))
    ]


def first_cpu() -> int:
    return min(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0


def keep_to_one_kind_of_core() -> None:
    """Stay on like cores, since the libraries tune for whichever one they happen to load on."""
    if hasattr(os, "sched_getaffinity"):
        kinds = {number: (model(number), caches(number)) for number in os.sched_getaffinity(0)}
        if len(alike := {n for n, kind in kinds.items() if kind == kinds[min(kinds)]}) < len(kinds):
            os.sched_setaffinity(0, alike)


@cache
def _facts(path: Path) -> list[dict[str, str]]:
    blocks = (block.splitlines() for block in _read(path).split("\n\n"))
    fields = ((line.partition(":") for line in lines) for lines in blocks)
    return [{key.strip(): value.strip() for key, _, value in each} for each in fields]


def _count(mask: Path) -> str:
    return str(int(_read(mask).replace(",", "") or "0", 16).bit_count())


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
