"""Blobs and their chunks travel compressed."""

from contextlib import suppress

import zstandard

from market.base.errors import PeerError


def compressed(data: bytes) -> bytes:
    """Digests are of the plain bytes, so nothing depends on how this library packs them."""
    return zstandard.compress(data, level=1)


def expanded(reply: bytes, most: int) -> bytes:
    """Decompress a stranger's reply. It states its size, which is checked before any is made."""
    with suppress(zstandard.ZstdError):
        if 0 <= zstandard.frame_content_size(reply) <= most:
            return zstandard.decompress(reply)
    raise PeerError("the reply is not compressed as it should be, or is too large")
