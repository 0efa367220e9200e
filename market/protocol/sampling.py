"""Decides which tasks a verifier replays."""

from blake3 import blake3

from market.base.record import Digest
from market.protocol.spec import FULL_COVERAGE

_DRAWS = 2**64


class Sampler:
    """A sampler decides for one lease's tasks, in order. Nobody without the secret can predict it.

    Each assignment draws a number by keyed hash, so a restart or a retry draws the same. A task is
    replayed if its draw is within the coverage, or is the lowest of the lease so far. Task k is
    thus replayed with a chance of at least max(coverage, 1/k): the first always, and by the end
    one that was chosen evenly from them all.
    """

    def __init__(self, secret: bytes, coverage: int) -> None:
        self._secret = secret
        self._covered = _DRAWS * coverage // FULL_COVERAGE
        self._lowest = _DRAWS

    def selects(self, assignment: Digest) -> bool:
        draw = int.from_bytes(blake3(bytes.fromhex(assignment[2:]), key=self._secret).digest(8))
        selected = draw < max(self._covered, self._lowest)
        self._lowest = min(self._lowest, draw)
        return selected


def replayed_share(coverage: int, tasks: int) -> float:
    """Return the expected share of a lease's tasks that one verifier replays."""
    least = coverage / FULL_COVERAGE
    early = min(tasks, FULL_COVERAGE // coverage)
    return (sum(1 / k for k in range(1, early + 1)) + least * (tasks - early)) / max(tasks, 1)
