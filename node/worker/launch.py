"""These records say how a worker process is to run. The node passes them on its command line."""

from typing import Literal

from market.base.record import Record
from market.protocol.rigs import Pace, Split
from node.worker.calls import Ready
from node.worker.profiles import Profile

RANKS_USED = "ranks"
"""An answer's numbers have this key if a rig's ranks shared its task."""


class RigPlace(Record):
    rank: int
    ranks: int
    neighbours: int
    """This many ranks compute on this host's CPU."""
    address: str
    """This is the IP address of the first rank's host."""
    backend: Literal["gloo", "nccl"]
    min_gain: float


class Introductions(Record):
    """Ranks exchange these through the node before they connect. The values are hexadecimal."""

    entries: dict[str, str]


class Formed(Ready):
    """A rig's first rank sends this in place of `Ready`. `speed` is that of the one rank alone."""

    pace: Pace

    def gains(self, split: Split, least: float) -> bool:
        return self.pace.speed_on(split) >= least * self.speed


class Launch(Record):
    folder: str
    device: str
    profile: Profile
    sandbox: bool
    memory: int | None
    """This limit in bytes also bounds what a call writes, which was all in memory first."""
    seat: RigPlace | None = None
    heap_fill: int | None = None
    """If this is set, the C library fills memory from this byte as it allocates and frees it."""

    @property
    def uses_cuda(self) -> bool:
        return self.device.partition(":")[0] == "cuda"
