"""This is the worker process, which a node starts as `python -m node.worker LAUNCH`."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import BinaryIO

from market.base.errors import TensorbidError
from market.base.record import Record
from market.compute.program.devices import open_machine
from market.compute.program.machines.interface import DeviceError
from market.protocol.arithmetic import EXACT
from market.protocol.kinds import KINDS, TRAINING
from node.system.heap import finish_loading, start_loading
from node.worker.calls import Introductions, Launch, Ready, WorkerCall
from node.worker.dispatch import Dispatcher, give_up, listen_to_node
from node.worker.gpus import make_device_files
from node.worker.sandbox.confinement import confine_calls, confine_files, limit
from node.worker.speed import measure_speed

_M_PERTURB = -6


def _load(launch: Launch) -> None:
    """Load what nearly every job needs. Other kinds' runners load at their first call."""
    resolve_name(KINDS[TRAINING].runner)
    if launch.uses_cuda or launch.seat:
        # Triton starts a compiler, which the sandbox would refuse.
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
        import_module("torch")
    if launch.uses_cuda:
        make_device_files()


def _open_device(launch: Launch) -> Ready:
    """Try the device on the conformance vectors, start all its threads, and measure it."""
    gpu_memory = _gpu_memory(launch.device) if launch.uses_cuda else None
    machine = open_machine(launch.device)
    machine.threads = launch.threads
    return Ready(
        arithmetic=EXACT,
        speed=measure_speed(machine, is_gpu=launch.uses_cuda),
        kernels=machine.name,
        threads=machine.threads,
        gpu_memory=gpu_memory,
    )


def _gpu_memory(device: str) -> int:
    """Return a GPU's memory in bytes, and make it the one that torch uses by default."""
    import torch

    try:
        torch.cuda.set_device(device)
        return torch.cuda.mem_get_info(device)[1]
    except (RuntimeError, AssertionError, AttributeError) as error:
        reason = str(error).strip().partition("\n")[0]
        reason = reason if torch.version.cuda else "this build of torch has no CUDA"
        raise DeviceError(f"torch cannot use {device}: {reason}") from None


def _say(pipe: BinaryIO, record: Record) -> None:
    pipe.write(record.encode() + b"\n")
    pipe.flush()


def _prepare(launch: Launch, pipe: BinaryIO) -> tuple[Dispatcher, Callable[[], bytes]]:
    """Return the dispatcher and the reader of calls. A rig's other ranks never return from here.

    Every thread starts after Landlock, which binds only later ones, and before seccomp.
    """

    def introduce(own: Introductions) -> Introductions:
        _say(pipe, own)
        return Introductions.decode(next_line())

    def use_threads(count: int) -> None:
        if (count := min(count, ready.threads)) != (machine := open_machine(device)).threads:
            machine.threads = count

    place, folder, device = launch.seat, Path(launch.folder), launch.device
    if launch.sandbox:
        is_follower = place is not None and place.rank > 0
        confine_files(launch.model_copy(update={"folder": os.devnull}) if is_follower else launch)
    next_line = listen_to_node(use_threads)
    ready, rank = _open_device(launch), None
    if place:
        from node.worker.rig.ranks import Leader, Rank

        rank = Rank(place, device, ready, introduce)
    finish_loading()
    if launch.memory is not None:
        limit(resource.RLIMIT_DATA, launch.memory)
    if launch.sandbox:
        confine_calls(launch)
    _say(pipe, rank.ready if rank else ready)
    if rank is None:
        return Dispatcher(folder, device), next_line
    return (Leader(folder, device, rank), next_line) if rank.is_first else rank.follow()


def main() -> None:
    start_loading()
    launch = Launch.decode(sys.argv[1].encode())
    if launch.heap_fill is not None and platform.libc_ver()[0] == "glibc":
        # Make stray memory differ from that of any other process, in more than its addresses.
        ctypes.CDLL(None).mallopt(_M_PERTURB, launch.heap_fill)
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    _load(launch)
    try:
        dispatcher, next_line = _prepare(launch, pipe)
    except (TensorbidError, DeviceError, ImportError) as error:
        give_up(str(error))
    except MemoryError:
        give_up("it ran out of memory")
    except OSError as error:
        give_up(f"it could not set up its sandbox or its limits: {error}")
    try:
        while True:
            _say(pipe, dispatcher.answer(WorkerCall.decode(next_line())))
    except DeviceError as error:
        # A GPU's context stays broken, so the node must start another process.
        give_up(f"{launch.device} failed: {error}")


if __name__ == "__main__":
    main()
