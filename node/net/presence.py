"""These settings say how a node takes part in its network, apart from where it listens."""

from dataclasses import dataclass
from pathlib import Path

LEAST_BANDWIDTH = 125_000
"""This is 1 Mbit/s. Below it, a few chunks in transit would outlast their deadline."""


@dataclass(frozen=True)
class Presence:
    announce: tuple[str, ...] = ()
    """Others dial the node here, if that is not where it listens."""
    relay: bool = False
    """A relay carries others' connections and serves the DHT."""
    mdns: bool | None = None
    """If this is None, the network's file decides."""
    bandwidth: int | None = None
    """The limit is in bytes a second, in each direction."""
    folder: Path | None = None
    """The node remembers peers in this folder."""
