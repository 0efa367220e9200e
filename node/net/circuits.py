"""A peer that nobody can dial holds a slot at a relay, which joins callers to it (relay v2).

The messages are libp2p's. Its own relay is not used: a peer's second circuit closes its first,
anyone can reserve in another's name, and it has no place for a list of members.
"""

import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

import trio
from google.protobuf.message import DecodeError
from libp2p.abc import INetStream
from libp2p.peer.id import ID
from libp2p.relay.circuit_v2.pb.circuit_pb2 import HopMessage, PeerId, Status, StopMessage
from libp2p.relay.circuit_v2.protocol import PROTOCOL_ID as HOP
from libp2p.relay.circuit_v2.protocol import STOP_PROTOCOL_ID as STOP
from libp2p.utils.varint import encode_varint_prefixed

from market.base.errors import PeerError
from node.net import reservations
from node.net.host import Contact, Host, open_stream
from node.net.limits import Meter
from node.net.links import CircuitLink
from node.net.pipe import BrokenStreamError, Pipe

log = logging.getLogger(__name__)
M = TypeVar("M", HopMessage, StopMessage)

MAX_CIRCUITS = 256
MAX_CIRCUITS_A_CALLER = 16
_WINDOW = 1 << 20
_ANSWER_SECONDS = 10
_LATE_SLOT_SECONDS = 1
_PARTING_SECONDS = 1


class RelayRefusalError(PeerError):
    def __init__(self, status: Status.ValueType) -> None:
        name = Status.Name(status) if status in Status.values() else str(status)
        super().__init__(f"the relay says: {name.lower().replace('_', ' ')}")
        self.status = status


@dataclass(frozen=True)
class Slot:
    relay: Contact
    seconds: float
    """The slot lasts for this long, or until the link to the relay ends."""
    is_limited: bool
    """The relay limits each circuit's time or bytes."""


async def reserve(host: Host, relay: Contact) -> Slot:
    pipe, reply = await _ask(host, relay, HopMessage(type=HopMessage.RESERVE))
    await pipe.abandon()
    seconds = reservations.seconds_granted(reply.reservation, relay.peer, host.get_id())
    reservations.validate_limit(reply.limit)
    return Slot(relay, seconds, is_limited=bool(reply.limit.duration or reply.limit.data))


async def connect(host: Host, relay: Contact, peer: ID) -> CircuitLink:
    request = HopMessage(type=HopMessage.CONNECT, peer=PeerId(id=peer.to_bytes()))
    pipe, reply = await _ask(host, relay, request)
    try:
        reservations.validate_limit(reply.limit)
    except reservations.UnusableRelayError:
        await pipe.abandon()
        raise
    return CircuitLink(pipe, reply.limit, is_initiator=True)


def accept_circuits(host: Host) -> None:
    """Accept relayed callers. Noise runs end to end, so a relay cannot read or pose as one."""

    async def stop(stream: INetStream) -> None:
        async with _serving(Pipe(stream, _WINDOW)) as pipe:
            # A limit that is too low is left for the caller to refuse, as it can report why.
            limit = (await _read(pipe, StopMessage())).limit
            status = Status.OK if host.roster.admits(pipe.peer) else Status.PERMISSION_DENIED
            await _write(pipe, StopMessage(type=StopMessage.STATUS, status=status))
            if status == Status.OK:
                await host.accept(CircuitLink(pipe, limit, is_initiator=False))

    host.set_stream_handler(STOP, stop)


class Relay:
    """A relay neither sets nor states a limit on a circuit, since jobs are long and large.

    The node's bandwidth bounds them all together, and its links bound the slots.
    """

    def __init__(self, host: Host, places: tuple[str, ...]) -> None:
        self._host = host
        self._places = places
        self._slots: dict[ID, float] = {}
        self._circuits: Counter[ID] = Counter()
        host.set_stream_handler(HOP, self._serve)

    async def _serve(self, stream: INetStream) -> None:
        host = self._host
        async with _serving(Pipe(stream, _WINDOW, host.meter)) as caller:
            request = await _read(caller, HopMessage())
            try:
                if not host.roster.admits(caller.peer) or not host.seen_at(caller.peer):
                    raise RelayRefusalError(Status.PERMISSION_DENIED)
                if request.type == HopMessage.RESERVE:
                    await self._reserve(caller)
                elif request.type == HopMessage.CONNECT:
                    await self._connect(caller, ID(request.peer.id))
                else:
                    raise RelayRefusalError(Status.UNEXPECTED_MESSAGE)
            except RelayRefusalError as refusal:
                await _write(caller, HopMessage(type=HopMessage.STATUS, status=refusal.status))
            await trio.sleep(_PARTING_SECONDS)

    async def _reserve(self, caller: Pipe) -> None:
        host = self._host
        self._slots = {peer: at for peer, at in self._slots.items() if host.connections(peer)}
        self._slots[caller.peer] = trio.current_time() + reservations.SLOT_SECONDS
        host.changes.notify()
        # rust-libp2p rejects a reservation with no address, so a local one is better than none.
        places = list(filter(host.roster.may_dial, self._places)) or self._places
        slot = reservations.issue_reservation(host.get_private_key(), places, caller.peer)
        await _write(caller, HopMessage(type=HopMessage.STATUS, status=Status.OK, reservation=slot))

    async def _connect(self, caller: Pipe, peer: ID) -> None:
        is_full = self._circuits.total() >= MAX_CIRCUITS
        if is_full or self._circuits[caller.peer] >= MAX_CIRCUITS_A_CALLER:
            raise RelayRefusalError(Status.RESOURCE_LIMIT_EXCEEDED)
        self._circuits[caller.peer] += 1
        try:
            async with _serving(await self._call(peer, caller.peer)) as callee:
                await _write(caller, HopMessage(type=HopMessage.STATUS, status=Status.OK))
                await self._splice(caller, callee)
        finally:
            self._circuits -= Counter([caller.peer])

    async def _call(self, peer: ID, caller: ID) -> Pipe:
        host = self._host
        # A poster's offer may travel faster than its request for a slot.
        with trio.move_on_after(_LATE_SLOT_SECONDS):
            await host.changes.until(lambda: peer in self._slots or not host.connections(peer))
        if self._slots.get(peer, 0) < trio.current_time() or not host.connections(peer):
            raise RelayRefusalError(Status.NO_RESERVATION)
        knock = StopMessage(type=StopMessage.CONNECT, peer=PeerId(id=caller.to_bytes()))
        try:
            pipe, _ = await _ask(host, Contact(str(peer), peer, (), is_hub=True), knock, host.meter)
        except PeerError:
            raise RelayRefusalError(Status.CONNECTION_FAILED) from None
        return pipe

    async def _splice(self, *ends: Pipe) -> None:
        """Copy bytes both ways. Then close the ends, or reset them if a lost peer may return."""

        async def pour(source: Pipe, sink: Pipe) -> None:
            with suppress(BrokenStreamError):
                while True:
                    await sink.send(await source.receive())
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(pour, *ends)
            nursery.start_soon(pour, *reversed(ends))
        is_cut = any(end.is_orphaned and self._host.may_return(end.peer) for end in ends)
        for end in ends:
            await (end.abandon() if is_cut else end.finish())
        await trio.sleep(_PARTING_SECONDS)


@asynccontextmanager
async def _serving(pipe: Pipe) -> AsyncIterator[Pipe]:
    try:
        yield pipe
    except PeerError as error:
        log.debug("A circuit with %s ended: %s", pipe.peer, error)
    finally:
        await pipe.abandon()


async def _ask(host: Host, peer: Contact, request: M, meter: Meter | None = None) -> tuple[Pipe, M]:
    """Return a relay stream and the reply. A circuit's ends pass no `meter`: they count frames."""
    protocol = HOP if isinstance(request, HopMessage) else STOP
    pipe = Pipe(await open_stream(host, peer, protocol), _WINDOW, meter)
    try:
        await _write(pipe, request)
        if (reply := await _read(pipe, type(request)())).status != Status.OK:
            raise RelayRefusalError(reply.status)
    except BaseException:
        await pipe.abandon()
        raise
    return pipe, reply


async def _write(pipe: Pipe, message: HopMessage | StopMessage) -> None:
    await pipe.send(encode_varint_prefixed(message.SerializeToString()))


async def _read(pipe: Pipe, message: M) -> M:
    """Read a message that follows its length: a varint of one or two bytes, so under 16 KiB."""
    with trio.move_on_after(_ANSWER_SECONDS), suppress(DecodeError):
        (size,) = await pipe.read_bytes(1)
        if size >= 0x80:
            size += ((await pipe.read_bytes(1))[0] - 1) << 7
        if size < 1 << 14:
            message.ParseFromString(await pipe.read_bytes(size))
            return message
    raise PeerError("no valid message of the relay protocol arrived")
