"""Ranks authenticate each other, since torch's store and gloo admit anyone who connects.

The ranks share a key. What they leave in the store is encrypted with it, so a stranger can neither
read nor plant an address. Each new connection must then carry a proof of the key before it is used.
"""

import io
import secrets
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from market.base.errors import TensorbidError

TAG_BYTES = 32
_NONCE_BYTES = 12


class StrangerError(TensorbidError, RuntimeError):
    """Something that claimed to be a rank could not prove it."""


class Key:
    def __init__(self, material: bytes) -> None:
        def derive(purpose: str) -> bytes:
            return blake3(material, derive_key_context=f"tensorbid rig 1 {purpose}").digest()

        self._signing = derive("signing")
        self._cipher = ChaCha20Poly1305(derive("encryption"))

    @classmethod
    def agree(cls, secret: bytes, store: dist.Store, rank: int, ranks: int) -> "Key":
        """Mix in a random number from each rank, so that nothing from another run fits this one."""
        store.set(f"nonce {rank}", own := secrets.token_bytes(TAG_BYTES))
        nonces = [own if other == rank else store.get(f"nonce {other}") for other in range(ranks)]
        return cls(b"".join(blake3(part).digest() for part in (secret, *nonces)))

    def tag(self, purpose: str, data: bytes | memoryview = b"") -> bytes:
        hasher = blake3(blake3(purpose.encode()).digest(), key=self._signing)
        hasher.update(data)
        return hasher.digest(TAG_BYTES)

    def sign(self, file: io.BytesIO) -> torch.Tensor:
        """Return a pickle's bytes and their tag. Loading one runs code, so each is signed."""
        file.write(self.tag("object", file.getvalue()))
        return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)

    def verify(self, signed: torch.Tensor) -> io.BytesIO:
        """Return the pickle that `sign` was given, or raise `StrangerError`."""
        data = signed.numpy().data
        body, tag = data[:-TAG_BYTES], bytes(data[-TAG_BYTES:])
        if not secrets.compare_digest(self.tag("object", body), tag):
            raise StrangerError("An object arrived that no rank had signed.")
        return io.BytesIO(body)

    def encrypt(self, name: str, data: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, name.encode())

    def decrypt(self, name: str, data: bytes) -> bytes:
        try:
            return self._cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], name.encode())
        except (InvalidTag, ValueError):
            raise StrangerError("A stranger has written to the ranks' rendezvous store.") from None


class EncryptedStore(dist.Store):  # type: ignore[misc]
    """This encrypts a store that anyone can reach, except the counters that torch waits on."""

    def __init__(self, store: dist.Store, key: Key) -> None:
        super().__init__()
        self._store, self._key = store, key

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        self._store.set(key, self._key.encrypt(key, data))

    def get(self, key: str) -> bytes:
        return self._key.decrypt(key, self._store.get(key))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._store.wait(keys, timeout or self._store.timeout)

    def check(self, keys: list[str]) -> bool:
        return bool(self._store.check(keys))

    def add(self, key: str, value: int) -> int:
        return int(self._store.add(key, value))

    def delete_key(self, key: str) -> bool:
        return bool(self._store.delete_key(key))


def check_connections(
    group: Any, key: Key, name: str, timeout: timedelta, interfaces: int = 1
) -> None:
    """Have every rank of a gloo `group` prove the key to every other, on their own connection.

    A proof names its group, both ranks and the interface, so it is of no use anywhere else.
    """
    own = group.rank()
    links = [(other, n) for other in range(group.size()) if other != own for n in range(interfaces)]

    def proof(sender: int, receiver: int, interface: int) -> bytes:
        return key.tag(f"connection {name} {sender} {receiver} {interface}")

    works: list[Any] = []
    heard = {link: torch.zeros(TAG_BYTES, dtype=torch.uint8, device="cpu") for link in links}
    # Gloo picks the interface by a message's tag.
    for other, interface in links:
        said = torch.tensor(list(proof(own, other, interface)), dtype=torch.uint8, device="cpu")
        works.append(group.recv([heard[other, interface]], other, interface))
        works.append(group.send([said], other, interface))
    for work in works:
        work.wait(timeout)
    for (other, interface), tensor in heard.items():
        if not secrets.compare_digest(bytes(tensor.tolist()), proof(other, own, interface)):
            raise StrangerError(f"A stranger has connected in the place of rank {other}.")
