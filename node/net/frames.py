"""Length-prefixed frames on a libp2p stream: a short tag, then a body."""

import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar, cast

import trio
from libp2p.abc import INetStream
from libp2p.network.stream.net_stream import NetStream
from libp2p.stream_muxer.yamux.yamux import DEFAULT_WINDOW_SIZE, YamuxStream

from market.errors import PeerError
from node.net.host import NETWORK_ERRORS, abandon
from node.waiting import shielded

T = TypeVar("T")

_HEADER = struct.Struct(">BI")
_WRITE_BYTES = 65_507
"""The most that fits one Noise frame."""
_WRITE_SECONDS = 20


class BrokenStreamError(PeerError):
    """The stream ended. A killed peer looks the same as one that closed it."""


class Frames:
    """The peer may send `window` bytes ahead of what has been read.

    libp2p's own `read` answers every call with a window update, which costs both sides as much
    as a message. This reads from the muxer, and sends one update for half a window.
    """

    def __init__(self, stream: INetStream, window: int = DEFAULT_WINDOW_SIZE) -> None:
        self.peer = stream.muxed_conn.peer_id
        self._stream = stream
        self._muxed = cast(YamuxStream, cast(NetStream, stream).muxed_stream)
        self._window = window
        self._allowed = DEFAULT_WINDOW_SIZE
        self._unread = b""

    async def write(self, tag: str, body: bytes) -> None:
        head = _HEADER.pack(len(tag), len(body)) + tag.encode("ascii")
        room = _WRITE_BYTES - len(head)
        await _send(self._stream.write, head + body[:room])
        for start in range(room, len(body), _WRITE_BYTES):
            await _send(self._stream.write, body[start : start + _WRITE_BYTES])

    async def read(self, limit: int) -> tuple[str, bytes]:
        tag, size = await self.read_head()
        validate_size(size, limit)
        return tag, await self.read_bytes(size)

    async def read_head(self) -> tuple[str, int]:
        """A frame's tag, and the size of the body that follows."""
        tag_size, body_size = _HEADER.unpack(await self.read_bytes(_HEADER.size))
        return (await self.read_bytes(tag_size)).decode("ascii", "replace"), body_size

    async def read_bytes(self, size: int) -> bytes:
        parts = []
        while size:
            arrived = self._unread or await self._receive()
            part, self._unread = arrived[:size], arrived[size:]
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    async def abandon(self) -> None:
        await abandon(self._stream)

    async def _receive(self) -> bytes:
        if self._allowed <= self._window // 2:
            more, self._allowed = self._window - self._allowed, self._window
            self._muxed.recv_window += more
            # A peer that has gone may have left a last frame to read.
            with suppress(BrokenStreamError):
                await _send(self._muxed.send_window_update, more)
        try:
            data = await self._muxed.conn.read_stream(self._muxed.stream_id, self._window)
        except NETWORK_ERRORS:
            raise BrokenStreamError("the connection broke") from None
        self._allowed -= len(data)
        return data


def validate_size(size: int, limit: int) -> None:
    if size > limit:
        raise PeerError(f"a message of {size:,} bytes is over the limit of {limit:,}")


async def _send(write: Callable[[T], Awaitable[None]], what: T) -> None:
    await trio.lowlevel.checkpoint_if_cancelled()
    # Cancelling a write half way breaks the connection's other streams.
    with shielded(_WRITE_SECONDS) as scope:
        try:
            await write(what)
        except NETWORK_ERRORS:
            raise BrokenStreamError("the connection broke") from None
    if scope.cancelled_caught:
        raise BrokenStreamError("the peer stopped reading")
