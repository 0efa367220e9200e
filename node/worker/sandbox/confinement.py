"""A worker confines itself in two steps, both before it reads its first call."""

import errno
import os
import resource
from pathlib import Path

from node.worker.launch import Launch
from node.worker.sandbox import landlock, seccomp
from node.worker.sandbox.calls import allowed_calls
from node.worker.sandbox.files import allowed_files

_OPEN_FILES = 64
_OPEN_FILES_WITH_CUDA = 1024


def confine_files(launch: Launch) -> None:
    """Restrict files. Landlock binds only the calling thread and those that it starts later."""
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        raise OSError(errno.EBUSY, "a library started a thread that Landlock would not bind")
    landlock.restrict(allowed_files(Path(launch.folder), launch.uses_cuda, bool(launch.seat)))


def confine_calls(launch: Launch) -> None:
    """Restrict system calls. Open the device first, so that the calls for that can be refused."""
    assert launch.memory is not None
    limit(resource.RLIMIT_CORE, 0)
    limit(resource.RLIMIT_FSIZE, launch.memory)
    limit(resource.RLIMIT_NOFILE, _OPEN_FILES_WITH_CUDA if launch.uses_cuda else _OPEN_FILES)
    # RLIMIT_DATA misses shared mappings. CUDA reserves far more addresses than it uses.
    if not launch.uses_cuda:
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limit(resource.RLIMIT_AS, mapped + launch.memory)
    seccomp.restrict(allowed_calls(os.getpid(), launch.uses_cuda, bool(launch.seat)))


def limit(kind: int, most: int) -> None:
    """Lower a limit for good, unless the operator's own is lower."""
    present = resource.getrlimit(kind)[0]
    if present != resource.RLIM_INFINITY:
        most = min(most, present)
    resource.setrlimit(kind, (most, most))
