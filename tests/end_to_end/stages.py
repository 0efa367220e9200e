from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

from node.poster.stages.live_lease import LiveLease


@contextmanager
def counted():
    """Gives the units that each lease has answered, replays included."""
    answered, accept = Counter(), LiveLease.accept

    async def counting(live, pending, reply):
        answered[live.lease] += pending.call.units
        return await accept(live, pending, reply)

    with patch.object(LiveLease, "accept", counting):
        yield answered
