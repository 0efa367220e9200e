"""A pipe moves bytes on a libp2p stream, within the stream's window and the node's bandwidth."""

import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar, cast

import trio
from libp2p.abc import INetStream
from libp2p.exceptions import BaseLibp2pError
from libp2p.network.stream.net_stream import NetStream
from libp2p.stream_muxer.yamux.yamux import DEFAULT_WINDOW_SIZE, Yamux, YamuxStream

from market.base.errors import PeerError
from node.net.limits import Meter, validate_size
from node.system.waiting import backing_off, shielded

T = TypeVar("T")

NETWORK_ERRORS = (BaseLibp2pError, OSError, trio.BrokenResourceError, trio.ClosedResourceError)
WRITE_BYTES = 65_507
"""This is the most that fits one Noise frame."""
_WRITE_SECONDS = 20
_WINDOW_SECONDS = 60
_FIRST_POLL_SECONDS = 0.003
_URGENT_BYTES = 4096
"""A message this small is counted, but does not queue behind blobs."""
_HEADER = struct.Struct(">BI")


class UnreachableError(PeerError):
    """The peer gave no answer at all, as opposed to a bad one."""


class BrokenStreamError(UnreachableError):
    """The stream ended. A killed peer looks the same as one that closed it."""


class Muxer(Yamux):
    """This muxer drops a peer that overruns a window. libp2p's buffers until memory runs out."""

    _unchecked = 0

    async def _read_data_body(self, length: int) -> bytes:
        self._unchecked += length
        if self._unchecked > DEFAULT_WINDOW_SIZE:
            self._unchecked = 0
            if any(map(self._is_overrun, self.streams.values())):
                # libp2p ends the connection at this error, and carries on after any other.
                raise trio.TooSlowError
        return await super()._read_data_body(length)

    def _is_overrun(self, stream: YamuxStream) -> bool:
        """Allow some slack, since libp2p may grant a larger window than it aims to."""
        return len(self.stream_buffers.get(stream.stream_id, b"")) > 4 * stream.target_recv_window


class Pipe:
    """The peer may send `window` bytes ahead of what has been read.

    libp2p's own `read` answers every call with a window update, which costs both sides as much
    as a message. This reads from the muxer, and sends one update for half a window. Holding
    that update back is what limits incoming bandwidth.
    """

    def __init__(
        self, stream: INetStream, window: int = DEFAULT_WINDOW_SIZE, meter: Meter | None = None
    ) -> None:
        self.peer = stream.muxed_conn.peer_id
        self._stream = stream
        self._muxed = cast(YamuxStream, cast(NetStream, stream).muxed_stream)
        self._meter = meter or Meter()
        self._window = int(max(DEFAULT_WINDOW_SIZE, min(window, self._meter.burst)))
        self._muxed.target_recv_window = max(self._muxed.target_recv_window, self._window)
        self._allowed = DEFAULT_WINDOW_SIZE
        self._unread = b""

    @property
    def is_orphaned(self) -> bool:
        """Return whether the connection that carries the stream has ended."""
        return self._muxed.conn.event_shutting_down.is_set()

    @property
    def is_finished(self) -> bool:
        """Return whether the peer closed the stream cleanly."""
        return self._muxed.recv_closed and not (self._muxed.reset_received or self.is_orphaned)

    async def send(self, data: bytes) -> None:
        sent = 0
        while sent < len(data):
            sent += await self.send_some(data[sent : sent + WRITE_BYTES])

    async def send_some(self, data: bytes) -> int:
        """Send a prefix of `data` and return its length. If this is cancelled, nothing was sent."""
        piece = data[: min(WRITE_BYTES, await self._room())]
        self._meter.outgoing.draw(len(piece))
        if len(piece) > _URGENT_BYTES:
            await self._meter.outgoing.refill()
        await _send(self._stream.write, piece)
        return len(piece)

    async def read_bytes(self, size: int) -> bytes:
        parts = []
        while size:
            arrived = await self.receive()
            part, self._unread = arrived[:size], arrived[size:]
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    async def receive(self) -> bytes:
        if data := self._unread:
            self._unread = b""
            return data
        incoming = self._meter.incoming
        if self._allowed <= (0 if incoming.is_overdrawn else self._window // 2):
            await incoming.refill()
            # A peer that has gone may have left a last frame to read.
            with suppress(BrokenStreamError):
                await _send(self._widen, self._window - self._allowed)
        try:
            data = await self._muxed.conn.read_stream(self._muxed.stream_id, self._window)
        except NETWORK_ERRORS:
            raise BrokenStreamError("the connection broke") from None
        self._allowed -= len(data)
        incoming.draw(len(data))
        return data

    async def finish(self) -> None:
        with shielded(1), suppress(*NETWORK_ERRORS):
            await self._muxed.close()

    async def abandon(self) -> None:
        await abandon(self._stream)

    async def _widen(self, more: int) -> None:
        self._allowed += more
        self._muxed.recv_window += more
        await self._muxed.send_window_update(more)

    async def _room(self) -> int:
        """Wait for the send window. libp2p would give up after 5 s, too soon for a slow peer."""
        if self._muxed.send_window <= 0:
            deadline = trio.current_time() + _WINDOW_SECONDS
            for pause in backing_off(_FIRST_POLL_SECONDS):
                await trio.sleep(pause)
                if self._muxed.send_window > 0:
                    break
                if self._muxed.closed or trio.current_time() > deadline:
                    raise BrokenStreamError("the peer stopped reading")
        return self._muxed.send_window


async def abandon(stream: INetStream) -> None:
    with shielded(1), suppress(*NETWORK_ERRORS):
        await stream.reset()


async def _send(write: Callable[[T], Awaitable[None]], what: T) -> None:
    await trio.lowlevel.checkpoint_if_cancelled()
    # After a cancelled write, nobody knows whether it went out.
    with shielded(_WRITE_SECONDS) as scope:
        try:
            await write(what)
        except NETWORK_ERRORS:
            raise BrokenStreamError("the connection broke") from None
    if scope.cancelled_caught:
        raise BrokenStreamError("the peer stopped reading")


class Frames(Pipe):
    """Messages travel on this pipe as length-prefixed frames: a short tag, then a body."""

    async def write(self, tag: str, body: bytes) -> None:
        head = _HEADER.pack(len(tag), len(body)) + tag.encode("ascii")
        room = WRITE_BYTES - len(head)
        await self.send(head + body[:room])
        await self.send(body[room:])

    async def read(self, limit: int) -> tuple[str, bytes]:
        tag, size = await self.read_head()
        validate_size(size, limit)
        return tag, await self.read_bytes(size)

    async def read_head(self) -> tuple[str, int]:
        """Return the next frame's tag, and the size of the body that follows."""
        tag_size, body_size = _HEADER.unpack(await self.read_bytes(_HEADER.size))
        return (await self.read_bytes(tag_size)).decode("ascii", "replace"), body_size
