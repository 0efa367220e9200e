"""How a worker process reads its node's calls, and how it tells the node that it has failed."""

import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import NoReturn


def listen_to_node() -> Callable[[], bytes]:
    """Read stdin on a new thread, and return a function that waits for the next line."""

    def listen() -> None:
        for line in sys.stdin.buffer:
            lines.put(line)
        # The node is gone, perhaps killed, and its worker must not compute on alone.
        os._exit(0)

    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=listen, daemon=True).start()
    return lines.get


def give_up(reason: str) -> NoReturn:
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)
