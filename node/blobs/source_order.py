"""This module decides whom a verifier asks first for a blob."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import trio

from node.net.host import Contact


class SourceOrder:
    """A source loses first place after `seconds` of waiting, so it cannot stall an audit."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._waited: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def ordering(self, sources: Sequence[Contact]) -> Iterator[Sequence[Contact]]:
        """Yield the sources in order, and count the time inside the block against the first."""
        start = trio.current_time()
        ordered = sorted(sources, key=lambda each: self._waited[each.address] // self._seconds)
        try:
            yield ordered
        finally:
            if ordered:
                self._waited[ordered[0].address] += trio.current_time() - start
