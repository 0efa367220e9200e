from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

from node.pipeline.tenure import Tenure


@contextmanager
def counted():
    """Gives the units that each lease has answered, replays included."""
    answered, accept = Counter(), Tenure.accept

    async def counting(tenure, flight, reply):
        answered[tenure.lease] += flight.call.units
        return await accept(tenure, flight, reply)

    with patch.object(Tenure, "accept", counting):
        yield answered
