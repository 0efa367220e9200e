"""Signs EIP-712 typed data. A message's fields are its type, and a domain binds it to one market.

Every live call is signed and checked, and eth-account takes 3 ms over that. The tests compare
these digests and signatures with its own, and with the contract's.
"""

from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Generic, Self, TypeVar

from coincurve import PrivateKey, PublicKey
from pydantic import AfterValidator, Field, StringConstraints
from pydantic.alias_generators import to_camel
from sha3 import keccak_256

from market.base.errors import PeerError
from market.base.record import Digest, Record

if TYPE_CHECKING:
    from eth_account.signers.local import LocalAccount

MARKET_VERSION = 2
CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
_CASE_BIT_IF_HIGH = bytes.maketrans(b"0123456789abcdef", bytes(8) + b"\x20" * 8)
_REMEMBERED = 256
"""A node meets the same few addresses all the time, and each message several times in a row."""


@dataclass(frozen=True)
class Solidity:
    """This marks a field with its Solidity type."""

    name: str


@lru_cache(maxsize=_REMEMBERED)
def _checksummed(address: str) -> str:
    """Apply EIP-55. eth-utils takes ten times as long, which would be most of an auction's work."""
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
    version: int = field(default=MARKET_VERSION, compare=False, repr=False)
    """The version of the market's rules. The address fixes it, so it is not signed."""

    @property
    def has_proofs(self) -> bool:
        """Whether results carry witnesses, and verifiers prove their replays."""
        return self.version > 1


class Message(Record):
    def digest(self, domain: Domain) -> Digest:
        return "0x" + _typed(self, domain).hex()

    def signed_values(self) -> dict[str, Any]:
        """Return the fields that the digest covers, with their values."""
        return {name: getattr(self, name) for name in _types(type(self))}

    def to_struct(self) -> dict[str, Any]:
        """Return the message as Solidity spells it."""
        return {to_camel(name): value for name, value in self.model_dump(mode="json").items()}

    @classmethod
    def from_struct(cls, struct: dict[str, Any]) -> Self:
        values = {name: struct[to_camel(name)] for name in cls.model_fields}
        return cls.model_validate(
            {k: "0x" + v.hex() if isinstance(v, bytes) else v for k, v in values.items()}
        )


class _EIP712Domain(Message):
    name: Annotated[str, Solidity("string")] = "Tensorbid"
    version: Annotated[str, Solidity("string")] = "1"
    chain_id: Annotated[int, Solidity("uint256")]
    verifying_contract: Address


@lru_cache(maxsize=_REMEMBERED)
def _typed(message: Message, domain: Domain) -> bytes:
    return _keccak(b"\x19\x01" + _separator(domain) + _hash_struct(message))


@lru_cache(maxsize=_REMEMBERED)
def _separator(domain: Domain) -> bytes:
    return _hash_struct(_EIP712Domain(chain_id=domain.chain_id, verifying_contract=domain.market))


def _hash_struct(message: Message) -> bytes:
    values, types = message.signed_values(), _types(type(message))
    words = (_word(types[name], value) for name, value in values.items())
    return _keccak(_type_hash(type(message), tuple(values)) + b"".join(words))


@cache
def _types(kind: type[Message]) -> dict[str, str]:
    """Return each field's Solidity type. No message holds another."""
    return {
        name: mark.name
        for name, info in kind.model_fields.items()
        for mark in info.metadata
        if isinstance(mark, Solidity)
    }


@cache
def _type_hash(kind: type[Message], names: tuple[str, ...]) -> bytes:
    members = ",".join(f"{_types(kind)[name]} {to_camel(name)}" for name in names)
    return _keccak(f"{kind.__name__.lstrip('_')}({members})".encode())


def _word(kind: str, value: Any) -> bytes:
    if kind.endswith("[]"):
        return _keccak(b"".join(_word(kind[:-2], each) for each in value))
    if kind == "string":
        return _keccak(value.encode())
    return (int(value, 16) if kind in ("address", "bytes32") else int(value)).to_bytes(32)


def _keccak(data: bytes) -> bytes:
    return bytes(keccak_256(data).digest())


M = TypeVar("M", bound=Message)


class Signed(Record, Generic[M]):
    message: M
    signature: Signature

    def signer(self, domain: Domain) -> str:
        """Return who signed. This accepts exactly the signatures that the contract accepts."""
        return _recover(self.message.digest(domain), self.signature)

    def is_from(self, address: str, domain: Domain) -> bool:
        try:
            return self.signer(domain) == address
        except PeerError:
            return False

    def signed_by(self, address: str, domain: Domain) -> M:
        if self.signer(domain) != address:
            raise PeerError(f"the {type(self.message).__name__} is not signed by {address}")
        return self.message


@lru_cache(maxsize=_REMEMBERED)
def _recover(digest: Digest, signature: str) -> str:
    raw = bytes.fromhex(signature[2:])
    v, r, s = raw[64] - 27, int.from_bytes(raw[:32]), int.from_bytes(raw[32:64])
    if v not in (0, 1) or not 0 < r < CURVE_ORDER or not 0 < s <= CURVE_ORDER // 2:
        raise PeerError("the signature is not in canonical form")
    try:
        signed = bytes.fromhex(digest[2:])
        key = PublicKey.from_signature_and_message(raw[:64] + bytes([v]), signed, hasher=None)
    except ValueError:
        raise PeerError("the signature is invalid") from None
    return _checksummed("0x" + _keccak(key.format(compressed=False)[1:])[-20:].hex())


@lru_cache(maxsize=4)
def _signer(key: "LocalAccount") -> PrivateKey:
    return PrivateKey(bytes(key.key))


def sign(message: M, key: "LocalAccount", domain: Domain) -> Signed[M]:
    raw = _signer(key).sign_recoverable(_typed(message, domain), hasher=None)
    signature = f"0x{raw[:64].hex()}{raw[64] + 27:02x}"
    wrapper: type[Signed[M]] = Signed[type(message)]  # type: ignore[assignment, misc]
    return wrapper(message=message, signature=signature)
