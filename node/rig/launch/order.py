"""The launcher sends each host an order, as JSON on stdin, where no shell or `ps` sees it."""

import json
from dataclasses import asdict, dataclass
from importlib.metadata import version


@dataclass(frozen=True)
class HostOrder:
    command: list[str]
    folder: str
    variables: dict[str, str]
    number: int
    hosts: int
    ranks: int
    """This many ranks run on this host."""
    start_seconds: int
    interface: str | None
    towards: str | None
    """This names a host on another machine. Without one, nothing listens beyond loopback."""
    secret: str
    """The secret is new for each launch. Only those who know it can take part."""
    meeting: str | None = None
    """The first host listens at this address, which it chooses itself."""

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"


def versions() -> str:
    return ", ".join(f"{name} {version(name).partition('+')[0]}" for name in ("tensorbid", "torch"))
