"""This module pins the settings that change the bits of torch's results, and names the rest."""

import json
import os
import platform
import re
import time

import torch
from blake3 import blake3

from market.base.errors import TaskError
from node.worker.calls import Ready
from node.worker.processor import caches, first_cpu, model
from node.worker.profiles import RULES, Profile, math_library, portable_arithmetic

_TIMED_SIZE = 256
_IRRELEVANT = ("cpu_name", "num_")
_BUILD = re.compile(r"^  - ((?:GCC|clang|Intel).*)", re.MULTILINE)
"""This finds the compiler and the releases of MKL and oneDNN, in which builds may differ."""
_FOR_OPENBLAS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def fix_arithmetic(device: str, profile: Profile) -> Ready:
    """Pin torch's settings. The process must have started with the profile's `environment`."""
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
        has_kernels = torch.backends.cpu.get_cpu_capability() == "AVX2" and torch._C.has_mkl
        if (name := portable_arithmetic()) is None or not has_kernels:
            raise TaskError("the portable class needs a build of torch with AVX2 and MKL")
        return Ready(arithmetic=name, speed=speed)
    return Ready(arithmetic=f"torch {torch.__version__}, {RULES}, {_hardware(device)}", speed=speed)


def _hardware(device: str) -> str:
    if torch.device(device).type == "cuda":
        # A slice of a GPU has fewer multiprocessors, and cuBLAS splits its sums by their number.
        gpu, cudnn = torch.cuda.get_device_properties(device), torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
        return f"{gpu.name}, {gpu.multi_processor_count} multiprocessors, cuDNN {cudnn}"
    kind = f"{torch.device(device).type} {platform.machine()} {model(first_cpu())}"
    kernels = f"{torch.backends.cpu.get_cpu_capability()} kernels {_kernel_choices()}"
    return f"{kind} {kernels}, 1 thread, {math_library()}"


def _kernel_choices() -> str:
    """Return a hash of all else that the libraries choose kernels by."""
    abilities = torch.cpu.get_capabilities()
    choices = {
        # A hypervisor may hide instructions that the model has.
        "abilities": {k: v for k, v in abilities.items() if not k.startswith(_IRRELEVANT)},
        "caches": caches(first_cpu()),
        "build": _BUILD.findall(torch.__config__.show()),
        "openblas": [] if torch._C.has_mkl else [os.environ.get(name) for name in _FOR_OPENBLAS],
    }
    return blake3(json.dumps(choices, sort_keys=True).encode()).hexdigest(8)


def measure_speed(device: str) -> int:
    matrix = torch.ones(_TIMED_SIZE, _TIMED_SIZE, device=device)
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return int(2 * _TIMED_SIZE**3 / min(seconds))
