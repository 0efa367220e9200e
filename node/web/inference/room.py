"""Shares out the stages' memory for KV caches, so that no request can overfill a miner."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class CacheRoom:
    def __init__(self, tokens: int) -> None:
        self._free = tokens
        self._freed = threading.Condition()
        # This is held while waiting, so that small requests cannot keep passing a large one.
        self._first_in_line = threading.Lock()

    @contextmanager
    def taken(self, tokens: int) -> Iterator[None]:
        """Reserve room for tokens. This waits only for running answers, which always end."""
        with self._first_in_line, self._freed:
            self._freed.wait_for(lambda: self._free >= tokens)
            self._free -= tokens
        try:
            yield
        finally:
            with self._freed:
                self._free += tokens
                self._freed.notify()
