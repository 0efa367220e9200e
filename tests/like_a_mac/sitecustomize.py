"""With this folder on PYTHONPATH, the project's own code sees none of what only Linux has.

Libraries still see Linux, since they were built for it. `mypy --platform darwin` finds any other
name of the standard library that macOS lacks.
"""

import ctypes
import resource
import sys
from importlib import import_module
from types import ModuleType

import psutil

OWN = ("cli", "ledger", "market", "node", "tensorbid")
MISSING = {
    "os": "sched_getaffinity sched_setaffinity pidfd_open memfd_create eventfd pipe2 splice unshare"
    " fdatasync posix_fallocate posix_fadvise copy_file_range getrandom getxattr O_PATH O_TMPFILE",
    "resource": "prlimit",
    "select": "epoll",
    "socket": "TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_CORK SO_PEERCRED AF_NETLINK",
    "termios": "TCGETS",
    "mmap": "MAP_POPULATE MADV_HUGEPAGE",
}


def is_own():
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("pathlib"):
        frame = frame.f_back
    spec = frame.f_globals.get("__spec__")
    return spec is not None and spec.name.partition(".")[0] in OWN


def disguise(name):
    missing, changed = set(MISSING.get(name, "").split()), CHANGED.get(name, {})

    class Disguised(ModuleType):
        def __getattribute__(self, key):
            if key in missing and is_own():
                raise AttributeError(f"macOS has no {name}.{key}")
            return changed[key] if key in changed and is_own() else super().__getattribute__(key)

    import_module(name).__class__ = Disguised


def hide_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")) and is_own():
        raise FileNotFoundError(arguments[0])


def set_limit(kind, limits, real=resource.setrlimit):
    """macOS refuses a limit below what the process has mapped, which is hundreds of gigabytes."""
    if kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS):
        raise ValueError("current limit exceeds maximum limit")
    real(kind, limits)


def open_library(name, *arguments, real=ctypes.CDLL, **options):
    return object() if name is None else real(name, *arguments, **options)


CHANGED = {
    "sys": {"platform": "darwin"},
    "platform": {"system": lambda: "Darwin", "libc_ver": lambda: ("", "")},
    "psutil": {"LINUX": False, "MACOS": True},
    "ctypes": {"CDLL": open_library},
}
for each in (*MISSING, *CHANGED):
    disguise(each)
sys.addaudithook(hide_files)
resource.setrlimit = set_limit
del psutil.Process.cpu_affinity
