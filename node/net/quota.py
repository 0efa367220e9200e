"""A quota limits how much one peer may ask of a node."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from market.base.errors import PeerError
from node.net.pipe import validate_size

REQUESTS_A_SECOND = 500
BURST_REQUESTS = 2000
OPEN_MESSAGES = 4
"""A peer's requests may take up as much memory at once as this many of the largest size."""


class Quota:
    def __init__(self) -> None:
        self._tokens = float(BURST_REQUESTS)
        self._filled = trio.current_time()
        self._bytes = 0

    @property
    def is_idle(self) -> bool:
        self._refill()
        return self._tokens >= BURST_REQUESTS and not self._bytes

    @contextmanager
    def admit(self, size: int, limit: int) -> Iterator[None]:
        """Admit or refuse a request by its stated size, before any of it is read."""
        self._refill()
        if self._tokens < 1:
            raise PeerError(f"over the limit of {REQUESTS_A_SECOND} requests a second")
        self._tokens -= 1
        validate_size(size, limit)
        if self._bytes + size > OPEN_MESSAGES * limit:
            raise PeerError(f"over the limit of {OPEN_MESSAGES * limit:,} bytes of open requests")
        self._bytes += size
        try:
            yield
        finally:
            self._bytes -= size

    def _refill(self) -> None:
        now = trio.current_time()
        self._tokens = min(BURST_REQUESTS, self._tokens + (now - self._filled) * REQUESTS_A_SECOND)
        self._filled = now
