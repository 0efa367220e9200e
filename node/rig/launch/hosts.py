"""This module reads lists of hosts, which are spelled as for horovodrun."""

import ipaddress
import re
import socket
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from market.base.errors import InputError
from market.base.text import read_text

_MAX_FILE_BYTES = 1 << 20
_ENTRY = re.compile(
    r"(?P<name>(?:\w[\w.-]*@)?(?:\w[\w.-]*|\[[0-9a-f:]+\]))"
    r"(?:\s*:\s*|\s+slots\s*=\s*)(?P<slots>[0-9]{1,6})(?:\s+max[_-]slots\s*=\s*[0-9]+)?",
    re.ASCII | re.IGNORECASE,
)


def parse_hosts(text: str) -> dict[str, int]:
    return _count((f"-H {text!r:.80}", entry) for entry in text.split(","))


def read_hostfile(path: Path) -> dict[str, int]:
    lines = enumerate(read_text(path, _MAX_FILE_BYTES).split("\n"), start=1)
    return _count((f"{path}, line {number}", line.partition("#")[0]) for number, line in lines)


def _count(entries: Iterable[tuple[str, str]]) -> dict[str, int]:
    slots = Counter[str]()
    for place, entry in entries:
        if entry := " ".join(entry.split()):
            if not (match := _ENTRY.fullmatch(entry)):
                raise InputError(f"{place}: write HOST:SLOTS or HOST slots=N, not {entry!r:.80}.")
            slots[re.sub(r"[\[\]]", "", match["name"])] += int(match["slots"])
    return slots


def place_ranks(ranks: int, slots: dict[str, int]) -> dict[str, int]:
    """Fill the hosts in their order, and leave out those that get no rank."""
    if ranks > (total := sum(slots.values())):
        raise InputError(f"-np asks for {ranks} ranks, and the hosts have {total} slots.")
    placed: dict[str, int] = {}
    for name, room in slots.items():
        if taken := min(room, ranks):
            placed[name], ranks = taken, ranks - taken
    return placed


def is_local(name: str) -> bool:
    """Return whether the name is this host's. One with a user in it always goes through ssh."""
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback or name in interfaces()
    own = socket.gethostname().lower()
    return name.lower() in ("localhost", own, own.partition(".")[0])


def interfaces() -> dict[str, str]:
    """Return the name of the interface that has each of this host's addresses, IPv4 first."""
    return {
        each.address: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == family
    }
