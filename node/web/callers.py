"""Tells a server's owner from everyone else: by the user of the connecting socket, or by a key."""

import base64
import hmac
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

import psutil
import trio
from starlette.datastructures import Headers
from starlette.types import Scope

from market.base.errors import InputError

_KEY = re.compile("[!-~]{16,256}")
_SOCKET_TABLES = Path("/proc/self/net/tcp"), Path("/proc/self/net/tcp6")
_TABLE_READS = 3
"""The kernel may leave a socket out of a table that changes while it is read."""

Endpoint = tuple[str, int]


@dataclass
class Caller:
    """A caller is the other end of one connection. Its user is looked up once, when needed."""

    is_owner: bool | None = None


async def is_from_owner(scope: Scope) -> bool:
    """Return whether a local program of the user who runs this server sent the request."""
    caller: Caller = scope["state"]["caller"]
    if caller.is_owner is None and scope["client"]:
        user = await trio.to_thread.run_sync(user_of, scope["client"], scope["server"])
        caller.is_owner = user == os.geteuid()
    return bool(caller.is_owner)


def user_of(client: Endpoint, server: Endpoint) -> int | None:
    """Return the id of the local user whose socket connects `client` to `server`, if any."""
    if not psutil.LINUX:
        return _own_user_of(client, server)
    for table in _SOCKET_TABLES * _TABLE_READS:
        ends = [_as_listed(end, is_ipv6=table.name == "tcp6") for end in (client, server)]
        with suppress(FileNotFoundError), table.open() as rows:
            for row in rows:
                if f": {ends[0]} {ends[1]} " in row:
                    user, _, inode = row.split()[7:10]
                    # The kernel lists a socket that its program has closed as root's.
                    if int(inode):
                        return int(user)
    return None


def _own_user_of(client: Endpoint, server: Endpoint) -> int | None:
    """Other systems have no table of sockets, but show a user those of its own processes."""
    ends = tuple(client), tuple(server)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_own = process.uids().effective == os.geteuid()
            if is_own and any((c.laddr, c.raddr) == ends for c in process.net_connections("tcp")):
                return os.geteuid()
    return None


def shows_key(headers: Headers, key: str) -> bool:
    """Return whether a request has `key` as its bearer token or its basic-auth password."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    shown = b""
    if scheme.lower() == "bearer":
        shown = token.strip().encode()
    elif scheme.lower() == "basic":
        with suppress(ValueError):
            shown = base64.b64decode(token).partition(b":")[2]
    return hmac.compare_digest(shown, key.encode())


def parse_key(text: str, source: object) -> str:
    if not _KEY.fullmatch(text.strip()):
        raise InputError(
            f"The API key in {source} must be one word of 16 to 256 ASCII "
            "characters. `openssl rand -hex 32` makes one."
        )
    return text.strip()


def _as_listed(end: Endpoint, *, is_ipv6: bool) -> str:
    """Format an endpoint as the kernel's tables do, in 32-bit words of the host's byte order."""
    address = ip_address(end[0])
    if is_ipv6 and isinstance(address, IPv4Address):
        address = IPv6Address(f"::ffff:{address}")
    packed = address.packed
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{end[1]:04X}"
