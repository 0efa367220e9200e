"""A node's cores go to the calls that are under way, in equal shares."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Share = Callable[[], int]
"""Such a function returns how many threads a call may use at present."""


class Cores:
    def __init__(self, count: int) -> None:
        self._count = count
        self._calls: list[object] = []

    @contextmanager
    def sharing(self) -> Iterator[Share]:
        """Count a call as under way. Its share changes as other calls begin and end."""

        def share() -> int:
            each, spare = divmod(self._count, len(self._calls))
            return max(1, each + (self._calls.index(share) < spare))

        self._calls.append(share)
        try:
            yield share
        finally:
            self._calls.remove(share)
