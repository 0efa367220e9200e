"""How a worker process is to run. The node passes this on the worker's command line."""

from typing import Literal

from market.base.record import Record
from market.protocol.rigs import Pace, Split
from node.worker.calls import Ready
from node.worker.profiles import Profile

RANKS_USED = "ranks"
"""Among the numbers of an answer, if a rig's ranks shared its task."""


class RigPlace(Record):
    """A worker's place in a rig."""

    rank: int
    ranks: int
    neighbours: int
    """The ranks that compute on this host's CPU."""
    address: str
    """Of the first rank's host."""
    backend: Literal["gloo", "nccl"]
    min_gain: float


class Introductions(Record):
    """What ranks tell each other through the node before they connect. Values are hexadecimal."""

    entries: dict[str, str]


class Formed(Ready):
    """A rig's first rank says this in place of `Ready`, whose `speed` is its own."""

    pace: Pace

    def gains(self, split: Split, least: float) -> bool:
        return self.pace.speed_on(split) >= least * self.speed


class Launch(Record):
    folder: str
    device: str
    profile: Profile
    sandbox: bool
    memory: int | None
    """In bytes. It also bounds what a call writes, which was all in memory first."""
    seat: RigPlace | None = None
    heap_fill: int | None = None
    """If set, the C library fills memory from this byte as it hands it out and takes it back."""

    @property
    def uses_cuda(self) -> bool:
        return self.device.partition(":")[0] == "cuda"
