"""This drives an engine: `python -m node.worker.containers.worker LAUNCH SETTINGS OWNER`.

OWNER is the folder after which all of one slot's containers and images are labelled.
The worker forks a janitor process, which removes its containers and images however it ends.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from market.base.errors import TaskError
from market.base.record import Digest
from market.protocol.kinds import CONTAINER
from node.worker.calls import Answer, Launch, Ready, WorkerCall
from node.worker.containers.engine import Engine, EngineError
from node.worker.containers.runner import EngineRunner, Images
from node.worker.containers.settings import Containers
from node.worker.dispatch import Dispatcher, give_up, listen_to_node

_SWEEP_SECONDS = 0.5
_PATIENCE_SECONDS = 30


class _Dispatcher(Dispatcher):
    """This checks memory itself, since containers would inherit a limit from the kernel."""

    def __init__(self, folder: Path, memory: int, images: Images) -> None:
        super().__init__(folder, "cpu")
        self._memory = memory
        self._images = images

    def _perform(self, call: WorkerCall) -> Answer:
        self._runner(call.kind, call.work).memory = min(self._memory, call.memory or self._memory)
        return super()._perform(call)

    def _build(self, kind: str, work: Digest) -> EngineRunner:
        if kind != CONTAINER:
            raise TaskError(f"the lease's class is not one that runs {kind} tasks")
        return EngineRunner(self._read(work), self._read, self._images, self._memory)

    def _read(self, blob: Digest) -> bytes:
        with suppress(FileNotFoundError):
            if (self._folder / "in" / blob).stat().st_size > self._memory // 2:
                raise MemoryError
        return super()._read(blob)


def _leave_janitor(engine: Engine) -> None:
    """Fork a process that cleans up when the worker's group, engine clients included, has ended."""
    group, (ended, held) = os.getpid(), os.pipe()
    if os.fork():
        os.close(ended)
        return
    os.setsid()
    for stream in (held, sys.stdin.fileno(), sys.stdout.fileno()):
        os.close(stream)
    os.read(ended, 1)
    # A client that outlives the worker may yet create its container.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        is_last = not _has_members(group)
        with suppress(EngineError):
            engine.sweep()
            if is_last:
                break
        time.sleep(_SWEEP_SECONDS)
    os._exit(0)


def _has_members(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


def main() -> None:
    launch = Launch.decode(sys.argv[1].encode())
    assert launch.memory is not None
    engine = Engine(Containers.model_validate_json(sys.argv[2]), Path(sys.argv[3]))
    _leave_janitor(engine)
    next_line = listen_to_node()
    dispatcher = _Dispatcher(Path(launch.folder), launch.memory, Images(engine))
    print(Ready(arithmetic=CONTAINER, speed=0).model_dump_json(), flush=True)
    try:
        while True:
            print(dispatcher.answer(WorkerCall.decode(next_line())).model_dump_json(), flush=True)
    except (EngineError, OSError) as error:
        give_up(str(error))


if __name__ == "__main__":
    main()
