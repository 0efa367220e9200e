"""Learns how many blocks of logs an endpoint serves in one request."""

_MOST_BLOCKS = 10_000
_PAGES_BEFORE_WIDENING = 200


class PageSize:
    """Searches for the limit from both sides, and forgets it now and then in case it has risen."""

    def __init__(self) -> None:
        self.blocks = _MOST_BLOCKS
        self._widest_served = 0
        self._narrowest_refused: int | None = None
        self._served = 0

    @property
    def likely(self) -> int:
        """An answer probably holds this many blocks. During the search, `blocks` asks for more."""
        is_bracketed = self._narrowest_refused and self._widest_served
        return self._widest_served if is_bracketed else self.blocks

    def note_refusal(self, blocks: int) -> None:
        if blocks <= self._widest_served:
            self._widest_served = 0
        self._narrowest_refused, self._served = blocks, 0
        self.blocks = max(1, blocks // 2, self._widest_served)

    def note_answer(self, blocks: int) -> None:
        if blocks < self.blocks:
            return
        self._widest_served, self._served = blocks, self._served + 1
        if self._served > _PAGES_BEFORE_WIDENING:
            self._narrowest_refused = None
        limit = self._narrowest_refused or 3 * blocks
        self.blocks = min(max(blocks, (blocks + limit) // 2), _MOST_BLOCKS)
