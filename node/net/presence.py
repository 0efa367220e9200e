"""How a node takes part in its network, apart from where it listens."""

from dataclasses import dataclass
from pathlib import Path

LEAST_BANDWIDTH = 125_000
"""1 Mbit/s. Below it, a few chunks in flight would outlast their deadline."""


@dataclass(frozen=True)
class Presence:
    announce: tuple[str, ...] = ()
    """Where others dial it, if not where it listens."""
    relay: bool = False
    """Whether it carries others' connections and serves the DHT."""
    mdns: bool | None = None
    """By default, as the network's file says."""
    bandwidth: int | None = None
    """In bytes a second, each way."""
    folder: Path | None = None
    """Where it remembers peers."""
