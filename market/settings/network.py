"""The format of `network.toml`, which describes one network. A testnet differs only in numbers."""

import math
import re
from typing import Annotated, ClassVar, Self

from eth_utils.address import is_checksum_address, to_checksum_address
from pydantic import AfterValidator, Field, model_validator

from market.base.amounts import format_amount, parse_amount
from market.base.errors import InputError, PeerError
from market.protocol.messages import MAX_COMMITTEE, Offer, Terms
from market.protocol.signing import MARKET_VERSION, Domain
from market.protocol.spec import MAX_TASK_SECONDS, Posting
from market.protocol.terms import validate_committee, validate_offer
from market.settings.reading import AmountText, Section, SettingsFile

MAX_BOOTSTRAP_PEERS = 8
MAX_MEMBERS = 4096
CLOSING_FEE = "0.001"
GWEI = 10**9
MAX_GAS_PRICE = 500
"""This is the default ceiling, in gwei."""
TCP_PLACE = r"/(ip4|ip6|dns4|dns6)/([^/\s]{1,128})/tcp/([0-9]{1,5})"
PEER_ID = r"[1-9A-HJ-NP-Za-km-z]{32,64}"


def check_address(text: str) -> str:
    """Check a typed address strictly, since tokens that are sent to a mistyped one are lost."""
    text = text.strip()
    if not re.fullmatch(r"0[xX][0-9a-fA-F]{40}", text):
        raise ValueError(f"{text!r:.60} is not an address, which is 0x and 40 hex digits")
    digits = text[2:]
    if digits not in (digits.lower(), digits.upper()) and not is_checksum_address("0x" + digits):
        raise ValueError(f"{text} fails its checksum, so it is mistyped. Copy it again")
    if int(digits, 16) == 0:
        raise ValueError("nobody owns the zero address. Give one of your own")
    return to_checksum_address("0x" + digits)


def _check_peer(text: str) -> str:
    if not re.fullmatch(f"({TCP_PLACE}/p2p/)?{PEER_ID}", text.strip()):
        raise ValueError(
            f"{text!r:.120} is not a peer id or a multiaddr that ends in one. Copy the peer "
            "that `tensorbid node init` prints"
        )
    return text.strip()


def _check_dialable(peer: str) -> str:
    if not peer.startswith("/"):
        raise ValueError(f"{peer} has no address. Write it like /ip4/HOST/tcp/PORT/p2p/{peer}")
    return peer


Peer = Annotated[str, AfterValidator(_check_peer)]
DialablePeer = Annotated[Peer, AfterValidator(_check_dialable)]
TypedAddress = Annotated[str, AfterValidator(check_address)]
Seconds = Annotated[float, Field(gt=0, le=30 * 86_400)]


class Verifier(Section):
    address: TypedAddress
    peer: Peer
    """This is its multiaddr, or its peer id alone, which the DHT then finds."""


class PreviousMarket(Section):
    market: TypedAddress
    first_block: Annotated[int, Field(ge=0)] = 0


class Timing(Section):
    poll: Seconds = 2
    """A node waits this long between two polls of the chain."""
    chain: Seconds = 600
    """A transaction gets this long to be mined and confirmed."""
    auction: Seconds = 5
    """An auction stays open this long after its first bid."""
    bids: Seconds = 120
    """A job waits this long for its first bid."""
    task: Seconds = 120
    """A miner gets at least this long for one task."""
    longest_task: Seconds = 2 * 3600
    """No task gets longer. A poster that assigns nothing locks a bond for four task times."""
    job: Seconds = 6 * 3600
    """A job's deadline is at least this long after its opening."""
    longest_job: Seconds = 14 * 86_400
    """No job lasts longer. If a committee vanishes, bonds stay locked until the deadline."""

    def task_seconds(self, wanted: float) -> int:
        """Return the allowed task time that is nearest to `wanted`."""
        return min(MAX_TASK_SECONDS, math.ceil(max(self.task, min(wanted, self.longest_task))))

    def validate_task(self, seconds: int) -> None:
        if seconds > (most := self.task_seconds(seconds)):
            raise PeerError(f"its tasks may take {seconds:,} s, and the network allows {most:,}")


class Tariff(SettingsFile):
    """The settings that a quote needs. The defaults serve where there is no network yet."""

    symbol: Annotated[str, Field(pattern=r"^[\w.$-]{1,16}$")] = "TBID"
    decimals: Annotated[int, Field(ge=0, le=18)] = 18
    rate: AmountText = "1"
    """This is the going price of 10^12 operations, in tokens."""
    closing_fee: AmountText = CLOSING_FEE
    """The contract pays this many tokens to whoever closes a lease."""
    free_jobs: bool = False
    """If true, the verifiers audit jobs that pay nobody. At a rate of zero they always do."""
    timing: Timing = Timing()

    @property
    def takes_free_jobs(self) -> bool:
        return self.free_jobs or not self.going_rate

    @property
    def committee_size(self) -> int:
        return 1

    @property
    def going_rate(self) -> int:
        return self.parse(self.rate)

    @property
    def closing_cost(self) -> int:
        return self.parse(self.closing_fee)

    def parse(self, tokens: str) -> int:
        return parse_amount(tokens, self.decimals)

    def show(self, amount: int) -> str:
        return f"{format_amount(amount, self.decimals)} {self.symbol}"


class Network(Tariff):
    """The file's `version` is also that of the market's contract and rules."""

    latest_version: ClassVar[int] = MARKET_VERSION
    rpc_url: Annotated[str, Field(pattern=r"^(https?://\S+)?$")] = ""
    chain_id: Annotated[int, Field(ge=0)] = 0
    token: TypedAddress | None = None
    market: TypedAddress
    """This is the contract's address or, with no chain, a random one that signatures bind to."""
    first_block: Annotated[int, Field(ge=0)] = 0
    confirmations: Annotated[int, Field(ge=0)] = 0
    """An event counts once this many later blocks exist."""
    max_gas_price: Annotated[float, Field(gt=0, le=10**12)] = MAX_GAS_PRICE
    """Transactions wait while a unit of gas costs more than this many gwei."""
    threshold: Annotated[int, Field(ge=1)]
    verifiers: Annotated[list[Verifier], Field(min_length=1, max_length=MAX_COMMITTEE)]
    """Where the contract holds the verifiers, the file has those that the network began with."""
    bootstrap: Annotated[list[DialablePeer], Field(max_length=MAX_BOOTSTRAP_PEERS)] = []
    """Nodes join through these relays, and through any verifier that has an address."""
    mdns: bool = False
    members: Annotated[list[TypedAddress], Field(max_length=MAX_MEMBERS)] = []
    """If there are any, only they and the verifiers take part."""
    previous: PreviousMarket | None = None
    """This is the first contract, which the network has left. Money can still be taken out."""

    @model_validator(mode="after")
    def _is_workable(self) -> Self:
        size = len(set(self.committee))
        if size != len(self.verifiers):
            raise ValueError("a verifier is listed twice. Remove one")
        if not size < 2 * self.threshold <= 2 * size:
            raise ValueError(f"threshold must be a strict majority of the {size} verifiers")
        if any((self.rpc_url, self.chain_id, self.token, self.first_block, self.confirmations)):
            for key in ("rpc_url", "chain_id", "token"):
                if not getattr(self, key):
                    raise ValueError(f"{key!r} is missing, and a chain needs it. Add it")
        elif not self.members:
            raise ValueError("a network with no chain needs members. Add them, or its rpc_url")
        if not (self.bootstrap or self.mdns or any("/" in each.peer for each in self.verifiers)):
            raise ValueError(
                "no peer has an address, so no node could join. Add bootstrap peers, a "
                "verifier's multiaddr, or mdns = true"
            )
        return self

    def validate_offer(self, offer: Offer, posting: Posting) -> None:
        """Raise `PeerError` unless a miner on this network would accept the job's terms."""
        self.timing.validate_task(posting.spec.task_seconds)
        self.validate_committee(posting.terms)
        validate_offer(offer, posting, self.going_rate)

    def validate_committee(self, terms: Terms) -> None:
        """Raise `PeerError` unless a miner on this network would accept the job's verifiers."""
        is_on_chain = self.has_committee_on_chain
        validate_committee(terms, self.committee, self.threshold, is_on_chain=is_on_chain)

    def validate_current(self) -> None:
        """Raise `InputError` unless the network takes new jobs."""
        if self.has_first_contract:
            raise InputError(
                "This network runs the first market contract, which takes no new jobs. Its "
                "operator must run `tensorbid network upgrade` and share the new network.toml, "
                "which replaces yours. On a testnet, run `tensorbid testnet up`."
            )

    @property
    def previous_network(self) -> Self:
        """Return the network as it was on its previous market, or raise `InputError`."""
        if self.previous is None:
            raise InputError("network.toml names no previous market. Leave out --previous.")
        return self.model_copy(update={"version": 1, "previous": None, **dict(self.previous)})

    @property
    def has_first_contract(self) -> bool:
        return self.has_chain and self.version == 1

    @property
    def has_committee_on_chain(self) -> bool:
        return self.has_chain and not self.has_first_contract

    @property
    def closing_cost(self) -> int:
        return 0 if self.has_first_contract else super().closing_cost

    def admits(self, address: str) -> bool:
        return not self.members or address in self.members or address in self.committee

    @property
    def has_chain(self) -> bool:
        """With no chain there is no money, and the first verifier keeps the market's log."""
        return bool(self.rpc_url)

    def parse(self, tokens: str) -> int:
        """With no chain, every rate, price and budget comes to nothing."""
        return super().parse(tokens) if self.has_chain else 0

    @property
    def gas_ceiling(self) -> int:
        """Return the most wei that a unit of gas may cost."""
        return round(self.max_gas_price * GWEI)

    @property
    def domain(self) -> Domain:
        return Domain(self.chain_id, self.market, self.version)

    @property
    def committee(self) -> tuple[str, ...]:
        return tuple(sorted((verifier.address for verifier in self.verifiers), key=str.lower))

    @property
    def committee_size(self) -> int:
        return len(self.verifiers)
