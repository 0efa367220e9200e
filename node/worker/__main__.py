"""The worker process: `python -m node.worker LAUNCH`."""

import os
import queue
import resource
import sys
import threading
from pathlib import Path
from pkgutil import resolve_name
from typing import BinaryIO, NoReturn

from market.errors import TaskError
from market.record import Record
from node.heap import finish_loading, start_loading
from node.worker.calls import KINDS, Call, Ready
from node.worker.dispatch import Dispatcher
from node.worker.launch import Launch
from node.worker.sandbox.stages import confine_calls, confine_files, limit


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


def _prepare(launch: Launch, lines: queue.SimpleQueue[bytes]) -> Ready:
    # Here, so that torch loads after `start_loading`.
    from node.worker.arithmetic import fix_arithmetic

    finish_loading()
    if launch.sandbox:
        confine_files(launch)
    threading.Thread(target=_listen, args=(lines,), daemon=True).start()
    ready = fix_arithmetic(launch.device, launch.profile)
    if launch.memory is not None:
        limit(resource.RLIMIT_DATA, launch.memory)
    if launch.sandbox:
        confine_calls(launch)
    return ready


def main() -> None:
    start_loading()
    launch = Launch.decode(sys.argv[1].encode())
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for runner in KINDS.values():
        resolve_name(runner)
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    try:
        _say(pipe, _prepare(launch, lines))
    except TaskError as error:
        _give_up(str(error))
    except OSError as error:
        _give_up(f"it could not set up its sandbox or its limits: {error}")
    dispatcher = Dispatcher(Path(launch.folder), launch.device)
    while True:
        _say(pipe, dispatcher.answer(Call.decode(lines.get())))


if __name__ == "__main__":
    main()
