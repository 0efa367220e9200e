"""Defines every signed message. Those that the contract reads mirror its `Messages.sol`."""

import secrets
from typing import Annotated, Any

from pydantic import Field
from sha3 import keccak_256

from market.base.record import Digest
from market.protocol.rigs import MAX_RANKS
from market.protocol.signing import (
    Address,
    Bool,
    Bytes32,
    Message,
    Solidity,
    Uint8,
    Uint16,
    Uint64,
    Uint128,
)

MAX_COMMITTEE = 9
MAX_LEASE_TASKS = 4096
FRESH_STATE = "0x" + "00" * 32
"""An assignment names this when there is no carried state."""
DEVICE_NAME = r"^[a-z]{1,16}(:[0-9]{1,3})?$"

Device = Annotated[str, Field(pattern=DEVICE_NAME)]
Kind = Annotated[str, Field(pattern=r"^[a-z][a-z0-9]{0,31}$")]
Kinds = Annotated[tuple[Kind, ...], Field(max_length=16)]
ClassNames = Annotated[tuple[Annotated[str, Field(max_length=200)], ...], Field(max_length=8)]


def new_salt() -> Digest:
    return "0x" + secrets.token_hex(32)


class Card(Message):
    """An address vouches for a libp2p peer, and says where it can be dialled."""

    peer: Annotated[str, Field(max_length=128), Solidity("string")]
    addresses: Annotated[
        tuple[Annotated[str, Field(max_length=256)], ...], Field(max_length=8), Solidity("string[]")
    ]


class Listing(Message):
    """A miner says what it has, and what it asks for 10^12 operations. Only a bid binds it."""

    miner: Address
    device: Annotated[Device, Solidity("string")]
    """`memory` and `speed` describe this device."""
    other_devices: Annotated[tuple[Device, ...], Field(max_length=64), Solidity("string[]")] = ()
    memory: Uint64
    speed: Uint64
    ranks: Annotated[Uint8, Field(ge=1, le=MAX_RANKS)] = 1
    """A rig's `speed` is that of all its ranks together."""
    rate: Uint128
    kinds: Annotated[Kinds, Solidity("string[]")]
    classes: Annotated[ClassNames, Solidity("string[]")]
    expiry: Uint64

    @property
    def devices(self) -> tuple[str, ...]:
        return (self.device, *self.other_devices)


class Terms(Message):
    """A poster escrows a budget. The digest is the job's id."""

    poster: Address
    spec: Bytes32
    committee: Annotated[
        tuple[Address, ...], Field(max_length=MAX_COMMITTEE), Solidity("address[]")
    ]
    threshold: Uint8
    shards: Uint16
    budget: Uint128
    max_price: Uint128
    fee: Uint128
    deadline: Uint64
    salt: Bytes32

    @property
    def is_free(self) -> bool:
        return not self.max_price and not self.fee


class HandOff(Message):
    """A key that was made for one job says who pays for the job, and who runs it."""

    job: Bytes32
    sponsor: Address
    coordinator: Address
    fee: Uint128
    """The coordinator earns this for each unit that its miners earn."""


class Committee(Message):
    """A verifier agrees to these verifiers for the jobs that open once a threshold has."""

    epoch: Uint64
    """How often the committee will then have been changed."""
    members: Annotated[tuple[Address, ...], Field(max_length=MAX_COMMITTEE), Solidity("address[]")]
    threshold: Uint8
    peers: Annotated[
        tuple[Annotated[str, Field(max_length=256)], ...],
        Field(max_length=MAX_COMMITTEE),
        Solidity("string[]"),
    ]


class Offer(Message):
    """A poster asks for bids. A job holds a new auction whenever a shard lacks a lease."""

    job: Bytes32
    auction: Uint64
    units: Uint64
    bond: Uint128
    expiry: Uint64


class Bid(Message):
    """A miner answers an offer. The digest is the lease's id."""

    job: Bytes32
    miner: Address
    wallet: Address
    price: Uint128
    units: Uint64
    bond: Uint128
    speed: Uint64
    arithmetic: Bytes32
    expiry: Uint64
    salt: Bytes32


class Assignment(Message):
    """A poster orders a lease's next task, to be run from the carried `state`.

    `previous` is the digest of the last result, or the lease's id at first. A verdict on one
    assignment thus covers exactly the earlier results that the poster merged.
    """

    lease: Bytes32
    number: Uint64
    previous: Bytes32
    task: Bytes32
    state: Bytes32


class _TaskOutcome(Message):
    lease: Bytes32
    assignment: Bytes32
    output: Bytes32
    state: Bytes32
    witness: Digest | None = Field(default=None, exclude_if=lambda witness: witness is None)
    """The public key of the task's secret. `proofs.py` says what it is for."""

    @property
    def signed_state(self) -> Digest:
        """The state and the witness as one word, which is all that the contract needs."""
        if self.witness is None:
            return self.state
        return f"0x{keccak_256(bytes.fromhex(self.state[2:] + self.witness[2:])).hexdigest()}"

    def signed_values(self) -> dict[str, Any]:
        return super().signed_values() | {"state": self.signed_state}


class Result(_TaskOutcome):
    """A miner stakes its bond on what an assignment gives."""


class Voucher(Message):
    """A verifier counts a lease's units so far: the miner's, and those it is owed a fee for."""

    lease: Bytes32
    earned: Uint64
    judged: Uint64
    is_final: Bool
    proved: Uint16 = Field(default=0, exclude_if=lambda members: not members)
    """Bit i says that the committee's member i has proved its replays, and so earns the fee."""

    def signed_values(self) -> dict[str, Any]:
        return {k: v for k, v in super().signed_values().items() if k != "proved" or v}


class Audit(Message):
    """A verifier names the tasks of a lease that it has replayed."""

    lease: Bytes32
    member: Address
    tasks: Annotated[tuple[Uint64, ...], Field(max_length=MAX_LEASE_TASKS), Solidity("uint64[]")]


class Seal(Message):
    """A poster signs the record of how its model came about."""

    job: Bytes32
    record: Bytes32


class Verdict(_TaskOutcome):
    """A verifier states what its replays of an assignment gave, and counts as in a voucher."""

    earned: Uint64
    judged: Uint64
