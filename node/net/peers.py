"""Peers that have proved their addresses exchange requests and replies on direct streams."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, cast

import trio
from eth_account.signers.local import LocalAccount
from libp2p.abc import INetStream
from libp2p.custom_types import TProtocol
from libp2p.peer.id import ID

from market.base.errors import PeerError, TaskError, TensorbidError
from market.base.record import Record
from market.base.text import printable
from market.protocol.messages import Card
from market.protocol.signing import Domain, Signed, sign
from market.protocol.wire import CALL_SECONDS, Method, Q, R, RefusedError
from market.settings.network import Network, Verifier
from node.net.host import Contact, Host, is_connected, open_stream
from node.net.limits import Quota
from node.net.pipe import BrokenStreamError, Frames, UnreachableError

log = logging.getLogger(__name__)

VERSION = 2
"""The requests' version travels in a stream's first frame, so that a mismatch can be explained."""
MAX_MESSAGE_BYTES = 2 << 20
MAX_VERIFIER_MESSAGE_BYTES = 32 << 20
_IDLE_SECONDS = 60
_KEPT_STREAMS = 8
_PARTING_SECONDS = 2
_RETRY_SECONDS = 1
_DISCARD_BYTES = 64 << 10
_REPLY_WINDOW = 4 << 20
"""With this much, a chunk never waits for a window update, which libp2p polls for every 10 ms."""


def protocol_of(domain: Domain) -> TProtocol:
    """Return the network's protocol id. Each network has its own, so that their DHTs never mix."""
    return TProtocol(f"/tensorbid/{domain.chain_id}/{domain.market}/frames/1")


def not_a_member(address: str) -> str:
    return f"{address} is not a member of this network. Have it added to members in network.toml"


class Peers:
    def __init__(self, host: Host, key: LocalAccount, network: Network) -> None:
        self.host = host
        self.network = network
        self.verifiers: dict[str, Contact] = {}
        """These are the present verifiers, and the former ones that this node knows of."""
        self._key = key
        self._places = host.listening
        self._card: Signed[Card] | None = None
        self._protocol = protocol_of(network.domain)
        self._handlers: dict[str, tuple[Method[Any, Any], Callable[..., Awaitable[Any]]]] = {}
        self._idle: dict[ID, list[tuple[float, Frames]]] = {}
        self._quotas: dict[ID, Quota] = {}
        self.follow(network)
        host.set_stream_handler(self._protocol, self._serve)

    def follow(self, network: Network, former: Sequence[Verifier] = ()) -> None:
        self.network = network
        for verifier in (*former, *network.verifiers):
            self.verifiers[verifier.address] = Contact.from_verifier(verifier)
        self.host.roster.follow(network, former)

    @property
    def committee(self) -> list[Contact]:
        """Return the network's present verifiers."""
        return [each for each in self.verifiers.values() if each.address in self.network.committee]

    @property
    def card(self) -> Signed[Card]:
        if self._card is None or self._card.message.addresses != self._places:
            card = Card(peer=str(self.host.get_id()), addresses=self._places)
            self._card = sign(card, self._key, self.network.domain)
        return self._card

    def announce(self, places: tuple[str, ...]) -> None:
        self._places = places

    def admit(self, contact: Contact) -> bool:
        """Return whether the contact is a member, and if so let its peer gossip and use relays."""
        if not self.host.roster.admits(contact.peer) and self.network.admits(contact.address):
            self.host.roster.enrol(contact.peer)
            self.host.changes.notify()
        return self.host.roster.admits(contact.peer)

    @property
    def connected_verifiers(self) -> int:
        return sum(is_connected(self.host, contact) for contact in self.committee)

    def handle(self, method: Method[Q, R], handler: Callable[[Contact, Q], Awaitable[R]]) -> None:
        """Answer `method` with `handler`. Its `TensorbidError` reaches the caller as a refusal."""
        self._handlers[method.name] = method, handler

    async def call(
        self, contact: Contact, method: Method[Q, R], request: Q, seconds: float = CALL_SECONDS
    ) -> R:
        """Return the reply. If the link is cut, ask again over a new one while time lasts."""
        self.admit(contact)
        with trio.move_on_after(seconds):
            tag, body = await self._ask_with_retries(contact, method.name, request.encode())
            if tag != "ok":
                reason = printable(body[:2000].decode(errors="replace"))
                raise RefusedError(reason, blames_task=tag == "bad task")
            reply = method.reply.decode(body) if issubclass(method.reply, Record) else body
            return cast(R, reply)
        raise PeerError(f"{contact.address} did not answer `{method.name}` in {seconds:g} s")

    async def tidy(self) -> None:
        await self._drop_idle_streams()
        self._quotas = {peer: q for peer, q in self._quotas.items() if not q.is_idle}

    async def _ask_with_retries(
        self, contact: Contact, name: str, body: bytes
    ) -> tuple[str, bytes]:
        while True:
            try:
                return await self._ask(contact, name, body)
            except UnreachableError:
                if contact.is_hub or not self.host.may_return(contact.peer):
                    raise
            await trio.sleep(_RETRY_SECONDS)

    async def _ask(self, contact: Contact, name: str, body: bytes) -> tuple[str, bytes]:
        if kept := self._idle.get(contact.peer):
            try:
                return await self._exchange(contact, kept.pop()[1], [(name, body)])
            except BrokenStreamError:
                log.debug("A kept stream to %s was dead.", contact.address)
        opened = await open_stream(self.host, contact, self._protocol)
        stream = Frames(opened, _REPLY_WINDOW, self.host.meter)
        hello = (f"hello {VERSION}", self.card.encode())
        return await self._exchange(contact, stream, [hello, (name, body)])

    async def _exchange(
        self, contact: Contact, stream: Frames, frames: list[tuple[str, bytes]]
    ) -> tuple[str, bytes]:
        reusable = False
        try:
            for tag, body in frames:
                await stream.write(tag, body)
            reply = await stream.read(self._limit(contact))
            kept = self._idle.setdefault(contact.peer, [])
            if reusable := len(kept) < _KEPT_STREAMS and reply[0] != "goodbye":
                kept.append((trio.current_time(), stream))
            return reply
        finally:
            if not reusable:
                await stream.abandon()

    async def _drop_idle_streams(self) -> None:
        oldest = trio.current_time() - _IDLE_SECONDS / 2
        stale = [stream for kept in self._idle.values() for at, stream in kept if at < oldest]
        fresh = {peer: [k for k in kept if k[0] >= oldest] for peer, kept in self._idle.items()}
        self._idle = {peer: kept for peer, kept in fresh.items() if kept}
        for stream in stale:
            await stream.abandon()

    async def _serve(self, opened: INetStream) -> None:
        stream = Frames(opened, meter=self.host.meter)
        try:
            with trio.fail_after(CALL_SECONDS):
                caller = await self._greet(stream)
            while True:
                with trio.fail_after(_IDLE_SECONDS):
                    name, size = await stream.read_head()
                with self._quota(stream).admit(size, self._limit(caller)):
                    with trio.fail_after(_IDLE_SECONDS):
                        body = await stream.read_bytes(size)
                    await stream.write(*await self._answer(caller, name, body))
        except (BrokenStreamError, trio.TooSlowError) as error:
            log.debug("A stream ended: %s", error)
        except PeerError as error:
            # Resetting the stream at once could discard the reason unread.
            with trio.move_on_after(_PARTING_SECONDS), suppress(BrokenStreamError):
                await stream.write("goodbye", str(error).encode())
                while True:
                    await stream.read_bytes(_DISCARD_BYTES)
        finally:
            await stream.abandon()

    async def _greet(self, stream: Frames) -> Contact:
        tag, size = await stream.read_head()
        with self._quota(stream).admit(size, MAX_MESSAGE_BYTES):
            if tag != f"hello {VERSION}":
                raise PeerError(
                    f"this node speaks protocol version {VERSION} and yours speaks "
                    f"{tag.removeprefix('hello ')!r:.20}. Upgrade the older one"
                )
            card = Signed[Card].decode(await stream.read_bytes(size))
        caller = Contact.from_card(card, self.network.domain)
        if caller.peer != stream.peer:
            raise PeerError("the card is for another peer")
        if not self.admit(caller):
            raise PeerError(not_a_member(caller.address))
        return caller

    def _quota(self, stream: Frames) -> Quota:
        return self._quotas.setdefault(stream.peer, Quota())

    async def _answer(self, caller: Contact, name: str, body: bytes) -> tuple[str, bytes]:
        try:
            if name not in self._handlers:
                raise PeerError(f"this node does not answer {name!r}")
            method, handler = self._handlers[name]
            reply = await handler(caller, method.request.decode(body))
        except TensorbidError as error:
            return "bad task" if isinstance(error, TaskError) else "refused", str(error).encode()
        except Exception:
            # No request may take down a node that holds other people's money and work.
            log.exception("Answering `%s` failed.", name)
            return "refused", b"the node hit an internal error"
        return "ok", reply if isinstance(reply, bytes) else reply.encode()

    def _limit(self, peer: Contact) -> int:
        return MAX_VERIFIER_MESSAGE_BYTES if peer.address in self.verifiers else MAX_MESSAGE_BYTES
