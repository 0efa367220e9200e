"""EIP-712 typed data. A message's fields are its type, and a domain binds it to one market.

eth-account takes half a second to load. Workers import these types and never sign, so it is
imported where it is used.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Generic, Self, TypeVar

from eth_keys.constants import SECPK1_N
from eth_keys.datatypes import Signature as Recoverable
from eth_keys.exceptions import BadSignature
from pydantic import AfterValidator, Field, StringConstraints
from pydantic.alias_generators import to_camel
from sha3 import keccak_256

from market.errors import PeerError
from market.record import Digest, Record

if TYPE_CHECKING:
    from eth_account.messages import SignableMessage
    from eth_account.signers.local import LocalAccount

_CASE_BIT_IF_HIGH = bytes.maketrans(b"0123456789abcdef", bytes(8) + b"\x20" * 8)
_REMEMBERED = 256
"""A node meets the same few addresses all the time, and each message several times in a row."""


@dataclass(frozen=True)
class Solidity:
    """Marks a field with its Solidity type."""

    name: str


@lru_cache(maxsize=_REMEMBERED)
def _checksummed(address: str) -> str:
    """EIP-55. eth-utils takes ten times as long, which would be most of an auction's work."""
    digits = address[2:].lower().encode()
    marks = keccak_256(digits).hexdigest()[:40].encode().translate(_CASE_BIT_IF_HIGH)
    # Only a letter has the bit above the case bit.
    text = int.from_bytes(digits)
    return "0x" + (text ^ (text >> 1 & int.from_bytes(marks))).to_bytes(40).decode()


Address = Annotated[
    str,
    StringConstraints(pattern=r"^0x[0-9a-fA-F]{40}$"),
    AfterValidator(_checksummed),
    Solidity("address"),
]
Bytes32 = Annotated[Digest, Solidity("bytes32")]
Bool = Annotated[bool, Solidity("bool")]
Uint8 = Annotated[int, Field(ge=0, lt=2**8), Solidity("uint8")]
Uint16 = Annotated[int, Field(ge=0, lt=2**16), Solidity("uint16")]
Uint64 = Annotated[int, Field(ge=0, lt=2**64), Solidity("uint64")]
Uint128 = Annotated[int, Field(ge=0, lt=2**128), Solidity("uint128")]
Signature = Annotated[str, StringConstraints(pattern=r"^0x[0-9a-f]{130}$")]


@dataclass(frozen=True)
class Domain:
    chain_id: int
    market: str


class Message(Record):
    def digest(self, domain: Domain) -> Digest:
        typed = _typed(self, domain)
        parts = (b"\x19", typed.version, typed.header, typed.body)
        return f"0x{keccak_256(b''.join(parts)).hexdigest()}"

    def to_struct(self) -> dict[str, Any]:
        """The message as Solidity spells it."""
        return {to_camel(name): value for name, value in self.model_dump(mode="json").items()}

    @classmethod
    def from_struct(cls, struct: dict[str, Any]) -> Self:
        values = {name: struct[to_camel(name)] for name in cls.model_fields}
        return cls.model_validate(
            {k: "0x" + v.hex() if isinstance(v, bytes) else v for k, v in values.items()}
        )


@lru_cache(maxsize=_REMEMBERED)
def _typed(message: Message, domain: Domain) -> "SignableMessage":
    from eth_account.messages import encode_typed_data

    return encode_typed_data(
        {
            "name": "Tensorbid",
            "version": "1",
            "chainId": domain.chain_id,
            "verifyingContract": domain.market,
        },
        {type(message).__name__: _fields(type(message))},
        message.to_struct(),
    )


@cache
def _fields(kind: type[Message]) -> list[dict[str, str]]:
    return [
        {"name": to_camel(name), "type": mark.name}
        for name, field in kind.model_fields.items()
        for mark in field.metadata
        if isinstance(mark, Solidity)
    ]


M = TypeVar("M", bound=Message)


class Signed(Record, Generic[M]):
    message: M
    signature: Signature

    def signer(self, domain: Domain) -> str:
        """Who signed. Accepts exactly the signatures that the contract accepts."""
        return _recover(self.message.digest(domain), self.signature)

    def signed_by(self, address: str, domain: Domain) -> M:
        if self.signer(domain) != address:
            raise PeerError(f"the {type(self.message).__name__} is not signed by {address}")
        return self.message


@lru_cache(maxsize=_REMEMBERED)
def _recover(digest: Digest, signature: str) -> str:
    raw = bytes.fromhex(signature[2:])
    v, r, s = raw[64] - 27, int.from_bytes(raw[:32]), int.from_bytes(raw[32:64])
    if v not in (0, 1) or not 0 < r < SECPK1_N or not 0 < s <= SECPK1_N // 2:
        raise PeerError("the signature is not in canonical form")
    try:
        key = Recoverable(vrs=(v, r, s)).recover_public_key_from_msg_hash(bytes.fromhex(digest[2:]))
    except BadSignature:
        raise PeerError("the signature is invalid") from None
    return _checksummed(key.to_address())


def sign(message: M, key: "LocalAccount", domain: Domain) -> Signed[M]:
    signature = "0x" + bytes(key.sign_message(_typed(message, domain)).signature).hex()
    wrapper: type[Signed[M]] = Signed[type(message)]  # type: ignore[assignment, misc]
    return wrapper(message=message, signature=signature)
