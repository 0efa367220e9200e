"""Pins the settings that change the bits of torch's results, and names the rest."""

import platform
import time

import torch

from market.errors import TaskError
from node.worker.calls import Ready
from node.worker.profiles import Profile, cpu_fact, math_library, portable_arithmetic

_TIMED_SIZE = 256


def fix_arithmetic(device: str, profile: Profile) -> Ready:
    """The process must have started with the profile's `environment`."""
    torch.set_num_threads(1)
    # The public switch also imports the compiler, which takes longer than torch itself.
    torch._C._set_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    if profile == "portable":
        # Both pick their kernels by the processor's model and caches.
        torch._C._set_mkldnn_enabled(False)
        torch._C._set_nnpack_enabled(False)
    try:
        speed = measure_speed(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise TaskError(f"torch cannot use the device {device!r}: {reason}") from None
    if profile == "portable":
        return Ready(arithmetic=_portable_name(), speed=speed)
    return Ready(arithmetic=f"torch {torch.__version__}, {_hardware(device)}", speed=speed)


def _portable_name() -> str:
    name = portable_arithmetic()
    has_kernels = torch.backends.cpu.get_cpu_capability() == "AVX2" and torch._C.has_mkl
    if name is None or not has_kernels:
        raise TaskError("the portable class needs a build of torch with AVX2 and MKL")
    return name


def _hardware(device: str) -> str:
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    kind = f"{torch.device(device).type} {platform.machine()}"
    vendor = cpu_fact("vendor_id") or platform.system()
    return f"{kind} {vendor} {torch.backends.cpu.get_cpu_capability()}, 1 thread, {math_library()}"


def measure_speed(device: str) -> int:
    matrix = torch.ones(_TIMED_SIZE, _TIMED_SIZE, device=device)
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return int(2 * _TIMED_SIZE**3 / min(seconds))
