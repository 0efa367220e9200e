"""Messages travel on a libp2p stream as length-prefixed frames: a short tag, then a body."""

import struct

from market.base.errors import PeerError
from node.net.pipe import WRITE_BYTES, Pipe

_HEADER = struct.Struct(">BI")


class Frames(Pipe):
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


def validate_size(size: int, limit: int) -> None:
    if size > limit:
        raise PeerError(f"a message of {size:,} bytes is over the limit of {limit:,}")
