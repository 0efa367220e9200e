"""Noise runs over a link: a TCP socket or a circuit through a relay. Both notice a silent peer."""

import errno
import math
import os
import socket
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import trio
from libp2p.abc import IRawConnection
from libp2p.connection_types import ConnectionType
from libp2p.io.exceptions import ConnectionClosedError
from libp2p.relay.circuit_v2.pb.circuit_pb2 import Limit
from multiaddr import Multiaddr

from node.net.pipe import WRITE_BYTES, BrokenStreamError, Pipe, UnreachableError
from node.net.places import Place

SILENCE_SECONDS = 60
"""Yamux pings twice a minute, so this catches a frozen peer or relay."""
_KERNEL_TIMERS = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 20_000}
"""The kernel gives up on a dead path in 20 s, and keeps a NAT's mapping alive, at no cost to us."""
_READ_BYTES = 256 << 10
_HUNG_UP = (errno.ECONNRESET, errno.EPIPE)
_USABLE_SHARE = 0.9
"""The rest of a relay's limit is left for the bytes that are on their way."""


class Link(IRawConnection):
    remote: Place | None = None
    """This is None for a circuit."""

    def __init__(self, *, is_initiator: bool) -> None:
        self.is_initiator = is_initiator
        self.ended = trio.Event()
        self.on_end: Callable[[bool], None] = lambda was_cut: None
        """Its argument is true if the network path failed, so the peer may still be running."""
        self._unread = bytearray()
        self._unsent = bytearray()
        self._reading = trio.CancelScope()

    async def read(self, n: int | None = None) -> bytes:
        while len(self._unread) < (1 if n is None else n):
            self._unread += await self._receive_in_time()
        data = bytes(self._unread[:n])
        del self._unread[:n]
        return data

    async def write(self, data: bytes) -> None:
        """Send `data` after whatever a cancelled write left, or Noise's nonces would go astray."""
        self._unsent += data
        try:
            while self._unsent:
                sent = await self._send_some(self._unsent)
                del self._unsent[:sent]
        except (OSError, trio.ClosedResourceError, BrokenStreamError) as error:
            await self.close(was_cut=self._was_cut(error))
            raise ConnectionClosedError("the link has ended") from None

    async def close(self, *, was_cut: bool = False) -> None:
        if not self.ended.is_set():
            self.ended.set()
            self._reading.cancel()
            self.on_end(was_cut)
            await self._release()

    def get_remote_address(self) -> tuple[str, int] | None:
        return (self.remote.host, self.remote.port) if self.remote else None

    def get_transport_addresses(self) -> list[Multiaddr]:
        return []

    def get_connection_type(self) -> ConnectionType:
        return ConnectionType.DIRECT if self.remote else ConnectionType.RELAYED

    async def _receive_in_time(self) -> bytes:
        was_cut = True
        if not self.ended.is_set():
            with trio.move_on_after(SILENCE_SECONDS) as self._reading:
                try:
                    if data := await self._receive():
                        return data
                    was_cut = False
                except (OSError, trio.ClosedResourceError, BrokenStreamError) as error:
                    was_cut = self._was_cut(error)
        await self.close(was_cut=was_cut)
        raise ConnectionClosedError("the link has ended")

    @abstractmethod
    async def _receive(self) -> bytes: ...

    @abstractmethod
    async def _send_some(self, data: bytearray) -> int: ...

    @abstractmethod
    async def _release(self) -> None: ...

    @abstractmethod
    def _was_cut(self, error: Exception) -> bool: ...


class SocketLink(Link):
    def __init__(self, connected: trio.socket.SocketType, *, is_initiator: bool) -> None:
        super().__init__(is_initiator=is_initiator)
        self._socket = connected
        self.remote = Place.of_ip(*connected.getpeername()[:2])
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for name, value in _KERNEL_TIMERS.items():
            with suppress(AttributeError, OSError):
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    @classmethod
    async def connect(cls, ip: str, port: int) -> Self:
        try:
            stream = await trio.open_tcp_stream(ip, port)
            return cls(stream.socket, is_initiator=True)
        except (socket.gaierror, ValueError):
            raise UnreachableError("its IP address is malformed") from None
        except OSError as error:
            cause = getattr(error.__cause__, "exceptions", [error])[0]
            raise UnreachableError(os.strerror(cause.errno or errno.EIO).lower()) from None

    async def _receive(self) -> bytes:
        return await self._socket.recv(_READ_BYTES)

    async def _send_some(self, data: bytearray) -> int:
        return await self._socket.send(data)

    async def _release(self) -> None:
        self._socket.close()

    def _was_cut(self, error: Exception) -> bool:
        return isinstance(error, OSError) and error.errno not in _HUNG_UP


class CircuitLink(Link):
    """This link ends itself as cut just before the relay's limit, so requests move to a new one.

    Both directions count together, as they do at most relays.
    """

    def __init__(self, pipe: Pipe, limit: Limit, *, is_initiator: bool) -> None:
        super().__init__(is_initiator=is_initiator)
        self._pipe = pipe
        self._opened = trio.current_time()
        self._carried = 0
        self._most_seconds = _USABLE_SHARE * (limit.duration or math.inf)
        self._most_bytes = _USABLE_SHARE * (limit.data or math.inf)

    async def _receive(self) -> bytes:
        with trio.move_on_at(self._opened + self._most_seconds):
            data = await self._pipe.receive()
            self._count(len(data))
            return data
        raise BrokenStreamError("the circuit has used the time that its relay allows")

    async def _send_some(self, data: bytearray) -> int:
        sent = await self._pipe.send_some(bytes(data[:WRITE_BYTES]))
        self._count(sent)
        return sent

    async def _release(self) -> None:
        await self._pipe.abandon()

    def _was_cut(self, error: Exception) -> bool:
        """Count a clean end as a cut late in a limited circuit, since some relays end one so."""
        age = trio.current_time() - self._opened
        is_late = 2 * age > self._most_seconds or 2 * self._carried > self._most_bytes
        return is_late or not self._pipe.is_finished

    def _count(self, size: int) -> None:
        self._carried += size
        if self._carried > self._most_bytes:
            raise BrokenStreamError("the circuit has used the bytes that its relay allows")
