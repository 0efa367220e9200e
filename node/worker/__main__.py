"""The worker process: `python -m node.worker LAUNCH`."""

import ctypes
import os
import platform
import queue
import resource
import sys
import threading
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import BinaryIO, NoReturn

from market.base.errors import TensorbidError
from market.base.record import Record
from market.protocol.kinds import KINDS
from node.system.heap import finish_loading, start_loading
from node.worker.calls import WorkerCall
from node.worker.dispatch import Dispatcher
from node.worker.launch import Introductions, Launch
from node.worker.libraries import hide_optional_libraries
from node.worker.processor import keep_to_one_kind_of_core
from node.worker.sandbox.confinement import confine_calls, confine_files, limit

_M_PERTURB = -6


def _fill_heap(byte: int) -> None:
    """Make stray memory differ from that of any other process, in more than its addresses."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_PERTURB, byte)


def _listen(lines: queue.SimpleQueue[bytes]) -> None:
    for line in sys.stdin.buffer:
        lines.put(line)
    # The node is gone, perhaps killed, and its worker must not compute on alone.
    os._exit(0)


def _say(pipe: BinaryIO, record: Record) -> None:
    pipe.write(record.encode() + b"\n")
    pipe.flush()


def _give_up(reason: str) -> NoReturn:
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)


def _introduce(
    pipe: BinaryIO, lines: queue.SimpleQueue[bytes], own: Introductions
) -> Introductions:
    _say(pipe, own)
    return Introductions.decode(lines.get())


def _prepare(launch: Launch, pipe: BinaryIO, lines: queue.SimpleQueue[bytes]) -> Dispatcher:
    """A rig's other ranks never return from here."""
    # Here, so that torch loads after `start_loading`.
    from node.worker.arithmetic import fix_arithmetic
    from node.worker.rig.ranks import Leader, Rank

    finish_loading()
    seat, folder = launch.seat, Path(launch.folder)
    if launch.sandbox:
        is_follower = seat is not None and seat.rank > 0
        confine_files(launch.model_copy(update={"folder": os.devnull}) if is_follower else launch)
    threading.Thread(target=_listen, args=(lines,), daemon=True).start()
    ready = fix_arithmetic(launch.device, launch.profile)
    rank = Rank(seat, launch.device, ready, partial(_introduce, pipe, lines)) if seat else None
    if launch.memory is not None:
        limit(resource.RLIMIT_DATA, launch.memory)
    if launch.sandbox:
        confine_calls(launch)
    _say(pipe, rank.ready if rank else ready)
    if rank is None:
        return Dispatcher(folder, launch.device)
    return Leader(folder, launch.device, rank) if rank.is_first else rank.follow()


def main() -> None:
    start_loading()
    launch = Launch.decode(sys.argv[1].encode())
    if launch.profile == "native" and not launch.uses_cuda:
        keep_to_one_kind_of_core()
    if launch.heap_fill is not None:
        _fill_heap(launch.heap_fill)
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for kind in KINDS.values():
        resolve_name(kind.runner)
    hide_optional_libraries()
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    try:
        dispatcher = _prepare(launch, pipe, lines)
    except TensorbidError as error:
        _give_up(str(error))
    except MemoryError:
        _give_up("it ran out of memory")
    except OSError as error:
        _give_up(f"it could not set up its sandbox or its limits: {error}")
    while True:
        _say(pipe, dispatcher.answer(WorkerCall.decode(lines.get())))


if __name__ == "__main__":
    main()
