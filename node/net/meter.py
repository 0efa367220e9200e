"""A meter counts a node's bytes, and holds them to its bandwidth."""

import math

import trio

_BURST_SECONDS = 0.25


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
