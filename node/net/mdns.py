"""Multicast DNS finds a network's relays on the LAN, and announces this node if it is one."""

import logging
from collections.abc import Callable
from contextlib import suppress

import trio
from zeroconf import Error, ServiceBrowser, ServiceInfo, ServiceStateChange, Zeroconf

from market.base.blobs import digest_of
from market.base.errors import PeerError
from market.protocol.signing import Domain
from node.net.host import Contact
from node.net.places import Place, Scope, scope_of
from node.system.waiting import blocking

log = logging.getLogger(__name__)

_ANSWER_MILLISECONDS = 3000
_PENDING_NAMES = 64


async def search_lan(domain: Domain, own: Contact | None, found: Callable[[Contact], None]) -> None:
    """Search until cancelled. Each find is only a hint, which Noise and the DHT then check."""
    network = digest_of(f"{domain.chain_id} {domain.market}".encode())[2:10]
    kind, token = f"_tbid-{network}._tcp.local.", trio.lowlevel.current_trio_token()
    names, heard = trio.open_memory_channel[str](_PENDING_NAMES)

    def queue(name: str) -> None:
        with suppress(trio.WouldBlock):
            names.send_nowait(name)

    def on_change(name: str, state_change: ServiceStateChange, **_: object) -> None:
        if state_change is not ServiceStateChange.Removed:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(queue, name)

    try:
        lan = await blocking(Zeroconf)
    except (OSError, RuntimeError) as error:
        log.warning("Cannot search the LAN: %s. Check the network, or turn mdns off.", error)
        return
    try:
        await blocking(ServiceBrowser, lan, kind, handlers=[on_change])
        if own and (service := _describe(own, kind)):
            await blocking(lan.register_service, service, cooperating_responders=True)
        async for name in heard:
            with suppress(Error, PeerError):
                if info := await blocking(lan.get_service_info, kind, name, _ANSWER_MILLISECONDS):
                    places = (Place.of_ip(ip, info.port or 0) for ip in info.parsed_addresses())
                    peer = Contact.from_hub(name.partition(".")[0])
                    found(Contact(peer.address, peer.peer, tuple(map(str, places)), is_hub=True))
    finally:
        with trio.CancelScope(shield=True):
            await blocking(lan.close)


def _describe(own: Contact, kind: str) -> ServiceInfo | None:
    places = [p for p in map(Place.parse, own.places) if p and scope_of(p.host) >= Scope.LAN]
    if not places:
        log.warning("Nobody on the LAN can dial this node. Set listen to /ip4/0.0.0.0/tcp/PORT.")
        return None
    return ServiceInfo(
        kind,
        f"{own.peer}.{kind}",
        port=places[0].port,
        parsed_addresses=[place.host for place in places],
        server=f"{own.peer}.local.",
    )
