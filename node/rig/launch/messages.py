"""The launcher sends each host an order, and hosts and ranks send reports back.

An order is JSON on stdin, where no shell or `ps` sees it. Only stdout and stderr come back through
ssh, and both are the script's. So a report is a line on stderr that starts with a unique mark.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Literal

COMMAND_VARIABLE = "TENSORBID_RIG_COMMAND"
_MARK = b"\0tensorbid-rig-1:"
# Even when escaped, this much fits the 4,096 bytes which a pipe keeps in one piece.
_MAX_CHARACTERS = 300
_MAX_BYTES = 4096

Kind = Literal["ready", "listening", "refused", "raised", "exited", "abandoned", "ended"]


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


@dataclass(frozen=True)
class LaunchReport:
    """A host is ready, listening, refused or ended. A rank raised, exited or was abandoned."""

    kind: Kind
    text: str = ""
    rank: int | None = None


def report(kind: Kind, text: str = "", rank: int | None = None) -> None:
    line = json.dumps(asdict(LaunchReport(kind, text[:_MAX_CHARACTERS], rank)))
    with suppress(OSError):
        os.write(2, _MARK + line.encode() + b"\n")


def sift(chunks: Iterable[bytes], show: Callable[[bytes], None]) -> Iterator[LaunchReport]:
    """Yield the reports in stderr, and show all else at once so that progress bars move."""
    held = b""
    for chunk in chunks:
        held += chunk
        while held:
            text, zero, rest = held.partition(b"\0")
            show(text)
            held = zero + rest
            line, newline, rest = held.partition(b"\n")
            if not newline and _MARK.startswith(held[: len(_MARK)]) and len(held) < _MAX_BYTES:
                break
            if found := _parse(line):
                yield found
                held = rest
            else:
                zeros = len(held) - len(held.lstrip(b"\0"))
                cut = max(zeros - 1, 1)
                show(held[:cut])
                held = held[cut:]
    show(held)


def _parse(line: bytes) -> LaunchReport | None:
    with suppress(ValueError, TypeError):
        if line.startswith(_MARK):
            return LaunchReport(**json.loads(line.removeprefix(_MARK)))
    return None
