"""Count the cores on which this process can compute at once."""

from contextlib import suppress
from math import ceil
from pathlib import Path

import psutil

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUP = Path("/proc/self/cgroup")


def count_cores() -> int:
    """Return the physical cores, or fewer if the process's affinity or CPU quota allows fewer."""
    allowed = len(psutil.Process().cpu_affinity() or ()) if psutil.LINUX else 0
    return min(filter(None, (allowed, psutil.cpu_count(logical=False), *_quotas())), default=1)


def _quotas() -> list[int]:
    """Return the quota, in cores, of each control group around this process that has one."""
    quotas, own = [], Path()
    with suppress(OSError):
        own = Path(_OWN_GROUP.read_text().partition("0::/")[2].strip())
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):
            time, period = map(int, (_CONTROL_GROUPS / group / "cpu.max").read_text().split())
            quotas.append(ceil(time / period))
    return quotas
