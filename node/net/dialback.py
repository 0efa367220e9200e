"""A relay tells a caller whether a port of the caller's own IP address can be dialled."""

from contextlib import suppress
from typing import Annotated

import trio
from pydantic import Field

from market.base.errors import PeerError
from market.base.record import Record
from market.protocol.wire import Method
from node.net.host import Contact, Host
from node.net.links import SocketLink
from node.net.places import Place

KNOCK_SECONDS = 4


class Knock(Record):
    peer: Annotated[str, Field(max_length=128)]
    port: Annotated[int, Field(ge=1, lt=2**16)]


class Knocked(Record):
    ip: Annotated[str, Field(pattern=r"^[0-9a-f.:]{2,45}$")]
    is_open: bool


DIAL_BACK = Method("dial back", Knock, Knocked)


async def dial_back(host: Host, caller: Contact, knock: Knock) -> Knocked:
    """Dial the caller and stop after the Noise handshake, so its real link is not disturbed."""
    ip, peer, is_open = host.seen_at(caller.peer), Contact.from_hub(knock.peer).peer, False
    if ip is None or not host.roster.may_dial(str(Place.of_ip(ip, knock.port))):
        raise PeerError("this relay cannot see where the caller is")
    async with host.lock_for((DIAL_BACK.name, ip)):
        with trio.move_on_after(KNOCK_SECONDS), suppress(PeerError):
            link = await SocketLink.connect(ip, knock.port)
            try:
                is_open = bool(await host.secure(link, peer))
            finally:
                await link.close()
    return Knocked(ip=ip, is_open=is_open)
