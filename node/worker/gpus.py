"""Ask NVIDIA's driver about its GPUs, in a process of its own, since the driver starts threads."""

import subprocess
import sys
from pathlib import Path

_DEVICE_FILES = (Path("/dev/nvidiactl"), Path("/dev/nvidia-uvm"))
_SECONDS = 60
_COUNT = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def count_gpus() -> int:
    """Return how many GPUs this process may use, which is 0 if the driver does not answer."""
    try:
        command = [sys.executable, "-I", "-S", "-c", _COUNT]
        return int(subprocess.run(command, capture_output=True, timeout=_SECONDS).stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return 0


def make_device_files() -> None:
    """Have the driver make its device files now, since a sandbox would refuse its set-id helper."""
    if not all(file.exists() for file in _DEVICE_FILES):
        count_gpus()
