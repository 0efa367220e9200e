"""This is the worker process, which a node starts as `python -m node.worker LAUNCH`."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import BinaryIO

from market.base.errors import TensorbidError
from market.base.record import Record
from market.protocol.kinds import KINDS
from node.system.heap import finish_loading, start_loading
from node.worker.calls import Introductions, Launch, WorkerCall
from node.worker.dispatch import Dispatcher, give_up, listen_to_node
from node.worker.processor import keep_to_one_kind_of_core
from node.worker.sandbox.confinement import confine_calls, confine_files, limit

_OPTIONAL_LIBRARIES = """
    accelerate anyio bitsandbytes cv2 deepspeed flash_attn h2 kernels librosa pandas peft PIL scipy
    sklearn torchao torchaudio torchvision trio triton xielu
"""
"""Some start programs as they load, some swap in other kernels, and all take a miner's memory."""
_M_PERTURB = -6


def _hide_optional_libraries() -> None:
    """Hide what `transformers` may import, so that it can neither change a result nor fail."""
    for name in _OPTIONAL_LIBRARIES.split():
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # torch's compiler wants a folder as it loads. It never runs, so one that exists will do.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = sys.prefix


def _say(pipe: BinaryIO, record: Record) -> None:
    pipe.write(record.encode() + b"\n")
    pipe.flush()


def _prepare(launch: Launch, pipe: BinaryIO) -> tuple[Dispatcher, Callable[[], bytes]]:
    """Return the dispatcher and the reader of calls. A rig's other ranks never return from here."""
    # These imports are here so that torch loads after `start_loading`.
    from node.worker.arithmetic import fix_arithmetic
    from node.worker.rig.ranks import Leader, Rank

    def introduce(own: Introductions) -> Introductions:
        _say(pipe, own)
        return Introductions.decode(next_line())

    finish_loading()
    place, folder = launch.seat, Path(launch.folder)
    if launch.sandbox:
        is_follower = place is not None and place.rank > 0
        confine_files(launch.model_copy(update={"folder": os.devnull}) if is_follower else launch)
    next_line = listen_to_node()
    ready = fix_arithmetic(launch.device, launch.profile)
    rank = Rank(place, launch.device, ready, introduce) if place else None
    if launch.memory is not None:
        limit(resource.RLIMIT_DATA, launch.memory)
    if launch.sandbox:
        confine_calls(launch)
    _say(pipe, rank.ready if rank else ready)
    if rank is None:
        return Dispatcher(folder, launch.device), next_line
    return (Leader(folder, launch.device, rank), next_line) if rank.is_first else rank.follow()


def main() -> None:
    start_loading()
    launch = Launch.decode(sys.argv[1].encode())
    if launch.profile == "native" and not launch.uses_cuda:
        keep_to_one_kind_of_core()
    if launch.heap_fill is not None and platform.libc_ver()[0] == "glibc":
        # Make stray memory differ from that of any other process, in more than its addresses.
        ctypes.CDLL(None).mallopt(_M_PERTURB, launch.heap_fill)
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for kind in KINDS.values():
        resolve_name(kind.runner)
    _hide_optional_libraries()
    try:
        dispatcher, next_line = _prepare(launch, pipe)
    except TensorbidError as error:
        give_up(str(error))
    except MemoryError:
        give_up("it ran out of memory")
    except OSError as error:
        give_up(f"it could not set up its sandbox or its limits: {error}")
    while True:
        _say(pipe, dispatcher.answer(WorkerCall.decode(next_line())))


if __name__ == "__main__":
    main()
