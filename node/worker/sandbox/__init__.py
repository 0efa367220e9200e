"""The sandbox needs no root and no other program. `docs/workers.md` lists what it refuses."""

import platform
import sys

from node.worker.sandbox import landlock, seccomp
from node.worker.sandbox.syscalls import MACHINES


def sandbox_trouble() -> str | None:
    """Return why this host cannot sandbox a worker, or None if it can."""
    if sys.platform != "linux":
        return f"the sandbox needs Linux, and this is {platform.system()}"
    if platform.machine() not in MACHINES or sys.maxsize < 2**32:
        return f"the sandbox needs a 64-bit Python on {' or '.join(MACHINES)}"
    try:
        landlock.version()
    except OSError as error:
        return (
            f"the kernel offers no Landlock ({error.strerror}); it needs Linux 5.13 or later, "
            "with `landlock` in the `lsm=` boot option"
        )
    if not seccomp.is_available():
        return "the kernel offers no seccomp filters"
    return None
