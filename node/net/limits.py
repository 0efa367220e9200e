"""A meter holds a node to its bandwidth, and a quota limits how much one peer may ask of it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from market.base.errors import PeerError

_BURST_SECONDS = 0.25
REQUESTS_A_SECOND = 500
BURST_REQUESTS = 2000
OPEN_MESSAGES = 4
"""A peer's requests may take up as much memory at once as this many of the largest size."""


class Bucket:
    """This token bucket may be overdrawn, since bytes arrive before they can be counted."""

    def __init__(self, rate: int | None) -> None:
        self.count = 0
        self._rate = rate
        self._repaid_at = -math.inf

    @property
    def is_overdrawn(self) -> bool:
        return self._rate is not None and self._repaid_at > trio.current_time()

    def draw(self, size: int) -> None:
        self.count += size
        if self._rate is not None:
            full = trio.current_time() - _BURST_SECONDS
            self._repaid_at = max(self._repaid_at, full) + size / self._rate

    async def refill(self) -> None:
        """Wait until the draws so far, and not later ones, are repaid. Callers thus take turns."""
        if self.is_overdrawn:
            await trio.sleep_until(self._repaid_at)


class Meter:
    def __init__(self, rate: int | None = None) -> None:
        self.outgoing = Bucket(rate)
        self.incoming = Bucket(rate)
        self.burst = math.inf if rate is None else rate * _BURST_SECONDS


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


def validate_size(size: int, limit: int) -> None:
    if size > limit:
        raise PeerError(f"a message of {size:,} bytes is over the limit of {limit:,}")
