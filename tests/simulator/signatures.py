"""Signatures that cost no elliptic curve. Nobody here signs with another's key."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from unittest.mock import patch

from market.protocol import proofs, signing


@dataclass(frozen=True)
class Key:
    address: str

    @property
    def key(self):
        return bytes.fromhex(self.address[2:]) + bytes(12)

    def sign_recoverable(self, digest, hasher):
        return digest + self.key + b"\0"


def _recover(digest, signature):
    return "0x" + signature[66:106] if signature.startswith(digest) else "nobody"


@contextmanager
def cheap_signatures():
    """The proofs of replays stay real, and only remember their keys."""
    with (
        patch.multiple(signing, _signer=lambda key: key, _recover=_recover),
        patch.object(proofs, "_key", lru_cache(256)(proofs._key)),
    ):
        yield
