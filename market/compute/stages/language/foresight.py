"""Check a generated answer in a few passes, since its replay knows all the tokens in advance.

No token's result depends on those after it, so the bits are those of one pass for each token.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from market.base.errors import TaskError
from market.compute.program.tensors import Array, Arrays
from market.compute.stages.calls import Extend, Release, StageCall
from market.compute.stages.frames import read_frame
from market.compute.stages.language.caches import Cache
from market.compute.stages.language.decoder import MOST_JOINED, LayerSegment

_MOST_HELD_BYTES = 24 << 20
"""The replies that are made before they are asked for take at most this much."""
_LEAST_JOINED = 3
_CALLS_SEARCHED = 1024


class Foresight:
    def __init__(self) -> None:
        self.calls: Sequence[bytes] = ()
        """The replayed task has these calls after the one that is being answered."""
        self._replies: dict[int, deque[Arrays]] = {}
        """This has the replies that were computed in advance for each cache's next calls."""

    def extend(
        self, action: Extend, segment: LayerSegment, first: Array, cache: Cache, caches: int
    ) -> Arrays:
        """Return what `Decoder.extend` would. `caches` counts the caches that share the memory."""
        replies = self._replies.pop(action.cache, None) or self._join(
            action, segment, first, cache, caches
        )
        if not replies:
            return segment.decoder.extend(segment.layers, first, cache)
        cache.length += 1
        if len(replies) > 1:
            self._replies[action.cache] = replies
        return replies.popleft()

    def _join(
        self, action: Extend, segment: LayerSegment, first: Array, cache: Cache, caches: int
    ) -> deque[Arrays]:
        layers, language = segment.layers, segment.decoder.skeleton.language
        if not self.calls or first.shape[1] > 1:
            return deque()
        reply_bytes = 4 * (language.vocabulary if layers.has_head else language.width)
        held = sum(map(len, self._replies.values()))
        room = _MOST_HELD_BYTES // reply_bytes
        most = min(MOST_JOINED, room // caches, room - held, language.positions - action.past)
        tokens = [first, *islice(self._next_tokens(action, first), max(most - 1, 0))]
        if len(tokens) >= _LEAST_JOINED:
            # A token that is out of range is refused before any work, and again in its own turn.
            with suppress(TaskError):
                return deque(segment.decoder.extend_each(layers, np.concatenate(tokens, 1), cache))
        return deque()

    def _next_tokens(self, action: Extend, first: Array) -> Iterator[Array]:
        """Yield the single tokens that extend the same cache, until something else touches it."""
        for call in islice(self.calls, _CALLS_SEARCHED):
            try:
                head, arrays = read_frame(StageCall, call)
            except TaskError:
                return
            match head.action:
                case Extend(cache=other) if other != action.cache:
                    continue
                case Release(caches=released) if action.cache not in released:
                    continue
            action = action.model_copy(update={"past": action.past + 1})
            forms = [(each.dtype, each.shape) for each in arrays.values()]
            if head.action != action or forms != [(first.dtype, first.shape)]:
                return
            yield from arrays.values()
