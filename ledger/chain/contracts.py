"""Reads the token and the market contract, using the protocol's own types."""

import math
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from eth_abi.exceptions import DecodingError
from eth_typing import HexStr
from eth_utils.abi import event_abi_to_log_topic
from web3.contract import Contract
from web3.contract.contract import ContractEvent
from web3.types import FilterParams, LogReceipt, TxReceipt

from ledger.chain.client import Block, Chain, ChainError, RejectedError, RevertedError, SlowError
from ledger.chain.paging import PageSize
from market.base.record import Digest
from market.protocol.lease import LeaseState
from market.protocol.messages import Bid, Committee, HandOff, Terms
from market.settings.network import Network

ENDINGS = (LeaseState.FINISHED, LeaseState.SLASHED, LeaseState.EXPIRED)
"""These are in the order of the contract's `Ending`."""
_IS_OPEN = (None, True, False)
"""This says, for each value of the contract's `Status`, whether the thing is open."""


@dataclass(frozen=True)
class Stake:
    free: int
    bonded: int


@dataclass(frozen=True)
class JobOnChain:
    is_open: bool | None
    """This is None if the job was never opened."""
    escrow: int
    """This is the part of the job's money that no lease has reserved."""


@dataclass(frozen=True)
class Event:
    name: str
    values: dict[str, Any]
    block: int
    transaction: str
    time: int | None = None
    """This is the block's time in Unix seconds. Older endpoints leave it out of their logs."""

    @property
    def job(self) -> Digest:
        """This is the id of the event's job, or empty if it names none."""
        return "0x" + self.values["job"].hex() if "job" in self.values else ""

    @property
    def lease(self) -> Digest:
        """This is the id of the event's lease, or empty if it names none."""
        return "0x" + self.values["lease"].hex() if "lease" in self.values else ""


class MarketView:
    """Reads one network's contracts, in the latest block unless a method is given another."""

    def __init__(self, network: Network, chain: Chain | None = None) -> None:
        self.network = network
        self.chain = chain or Chain(network.rpc_url)
        self.newest_epoch = 0
        """The committee had been changed this often by the newest event that this view has read."""
        self._page_size = PageSize()

    @cached_property
    def market(self) -> Contract:
        return self.chain.contract("Market", self.network.market)

    @cached_property
    def token(self) -> Contract:
        return self.chain.contract("RewardToken", str(self.network.token))

    @cached_property
    def _events(self) -> dict[bytes, ContractEvent]:
        return {event_abi_to_log_topic(event.abi): event for event in self.market.all_events()}

    def validate_deployment(self) -> None:
        found = self.chain.chain_id()
        if found != self.network.chain_id:
            raise ChainError(
                f"{self.chain.name} serves chain {found}, but network.toml is for chain "
                f"{self.network.chain_id}. Correct the RPC URL."
            )
        deployed = self.chain.has_code(self.network.market)
        if not deployed and (height := self.chain.height()) < self.network.first_block:
            raise ChainError(
                f"{self.chain.name} is at block {height:,}, and so has no market yet. If it is "
                "still syncing, wait or use another RPC URL. If its chain was reset, get the "
                "network's current network.toml."
            )
        if not deployed or self._read(self.market, "TOKEN") != self.network.token:
            raise ChainError(
                f"{self.chain.name} has no market for this token at {self.network.market}. "
                "Get the network's current network.toml."
            )
        if self._version_and_fee() != (self.network.version, self.network.closing_cost):
            raise ChainError(
                f"The market at {self.network.market} has another version or closing_fee than "
                "network.toml says. Get the network's current network.toml."
            )

    def _version_and_fee(self) -> tuple[int, int]:
        try:
            return self._read(self.market, "VERSION"), self._read(self.market, "CLOSING_FEE")
        except RevertedError:
            return 1, 0

    def committee(self, block: int | None = None) -> Committee:
        """Return the verifiers of the jobs that open now."""
        epoch, members, threshold = self.seats(block)
        peers = tuple(self.peer_of(member, block) for member in members)
        return Committee(epoch=epoch, members=members, threshold=threshold, peers=peers)

    def seats(self, block: int | None = None) -> tuple[int, tuple[str, ...], int]:
        """Return the committee's epoch, members and threshold, in one request."""
        epoch, members, threshold = self._read(self.market, "committee", block=block)
        return epoch, tuple(members), threshold

    def peer_of(self, verifier: str, block: int | None = None) -> str:
        """Return where a present or former verifier is, or "" for any other address."""
        return str(self._read(self.market, "peerOf", verifier, block=block))

    def stake_owner(self, miner: str) -> str:
        is_own = self.network.has_first_contract
        return miner if is_own else str(self._read(self.market, "ownerOf", miner))

    def hand_off(self, job: Digest) -> HandOff | None:
        """Return who pays for a job and who runs it, if it was handed off."""
        sponsor, coordinator, fee = self._read(self.market, "handOffs", job)
        found = HandOff(job=job, sponsor=sponsor, coordinator=coordinator, fee=fee)
        return found if int(sponsor, 16) else None

    def is_coordinated(self, job: Digest) -> bool:
        return bool(self._read(self.market, "isCoordinated", job))

    def unusable_advance(self, job: Digest, overhead: int) -> int:
        """Return the part of a job's escrow that a new lease may not reserve.

        `overhead` is the most that the lease may cost in rent and closing fee. Unless the job's
        spare budget exceeds that, the lease cannot use what cheats' bonds advanced to the job.
        """
        if self.network.has_first_contract or not self.network.has_chain:
            return 0
        _, spare, idle = self._read(self.market, "plans", job)
        return 0 if spare > overhead else int(idle)

    def balance(self, account: str, block: int | None = None) -> int:
        return int(self._read(self.token, "balanceOf", account, block=block))

    def allowance(self, account: str) -> int:
        return int(self._read(self.token, "allowance", account, self.network.market))

    def credit(self, account: str) -> int:
        return int(self._read(self.market, "credits", account))

    def stake_of(self, miner: str, block: int | None = None) -> Stake:
        return Stake(*self._read(self.market, "stakes", miner, block=block))

    def job_state(self, job: Digest, block: int | None = None) -> JobOnChain:
        status, escrow = self._read(self.market, "jobs", job, block=block)
        return JobOnChain(_IS_OPEN[status], escrow)

    def is_job_open(self, job: Digest) -> bool | None:
        """Return whether the latest block has the job open, or None if it was never opened."""
        return self.job_state(job).is_open

    def escrow(self, job: Digest) -> int:
        return self.job_state(job).escrow

    def lease_state(self, lease: Digest, block: int | None = None) -> tuple[int, ...]:
        """Return a lease's status, the units that have been redeemed, and its reserve."""
        return tuple(self._read(self.market, "leases", lease, block=block))

    def is_lease_open(self, lease: Digest, block: int | None = None) -> bool | None:
        """Return whether the lease is open, or None if it was never opened."""
        return _IS_OPEN[self.lease_state(lease, block)[0]]

    def paid_units(self, lease: Digest) -> int:
        return self.lease_state(lease)[1]

    def claim_window(self) -> int:
        return int(self._read(self.market, "CLAIM_WINDOW"))

    def events(self, first: int, last: int) -> list[Event]:
        """Return the events of these blocks, in as many requests as the endpoint needs."""
        events: list[Event] = []
        while first <= last:
            blocks, found = self.page(range(first, last + 1))
            events += found
            first = blocks.stop
        return events

    def page(self, blocks: range, *, newest: bool = False) -> tuple[range, list[Event]]:
        """Read as many of the oldest or newest of `blocks` as one answer holds."""
        size = copy(self._page_size)
        while True:
            some = blocks[-size.blocks :] if newest else blocks[: size.blocks]
            try:
                events = self._logs({"fromBlock": some[0], "toBlock": some[-1]})
            except SlowError:
                self._page_size.note_refusal(len(some))
                raise
            except RejectedError:
                # Endpoints cap the range or the size of an answer, each in its own words. If even
                # one block is refused, the cause was another, and nothing is learnt about the size.
                if len(some) == 1:
                    raise
                size.note_refusal(len(some))
            else:
                size.note_answer(len(some))
                self._page_size = size
                return some, events

    def page_end(self, first: int, last: int) -> int:
        """Return the last block, up to `last`, that one request from `first` is likely to reach."""
        return min(last, first + self._page_size.blocks - 1)

    def pages_in(self, blocks: int) -> int:
        """Return how many requests the logs of so many blocks are likely to take."""
        return math.ceil(blocks / self._page_size.likely)

    def arguments_of(self, transaction: str) -> tuple[Terms | None, Bid | None]:
        """Return the terms and the bid that a call to the market carried, for checking by id."""
        found = self.chain.ask("eth_getTransactionByHash", transaction)
        try:
            _, arguments = self.market.decode_function_input(found["input"] if found else "0x")
            terms, bid = arguments.get("terms"), arguments.get("bid")
            return terms and Terms.from_struct(terms), bid and Bid.from_struct(bid)
        # The transaction may have called another contract, with any bytes at all.
        except (ValueError, OverflowError, DecodingError):
            return None, None

    def events_in(self, block: Block) -> list[Event]:
        """Ask by hash, since a server that lacks the block may answer a range with nothing."""
        return self._logs({"blockHash": HexStr(block.hash)})  # type: ignore[typeddict-item]

    def events_of(self, receipt: TxReceipt) -> list[Event]:
        return self._decode(log for log in receipt["logs"] if log["address"] == self.market.address)

    def _logs(self, blocks: FilterParams) -> list[Event]:
        with self.chain.explained():
            logs = self.chain.web3.eth.get_logs({**blocks, "address": self.market.address})
            return self._decode(logs)

    def _decode(self, logs: Iterable[LogReceipt]) -> list[Event]:
        events = []
        for log in logs:
            if (kind := self._events.get(bytes(log["topics"][0]))) is not None:
                values = dict(kind.process_log(log)["args"])
                block, transaction = log["blockNumber"], log["transactionHash"].to_0x_hex()
                events.append(Event(kind.name, values, block, transaction, _time_of(log)))
                if kind.name == "CommitteeChanged":
                    self.newest_epoch = max(self.newest_epoch, values["epoch"])
        return events

    def _read(
        self, contract: Contract, function: str, *arguments: object, block: int | None = None
    ) -> Any:
        with self.chain.explained():
            call = contract.functions[function](*arguments)
            return call.call(block_identifier="latest" if block is None else block)


def _time_of(log: Mapping[str, Any]) -> int | None:
    stamp = log.get("blockTimestamp")
    return (int(stamp, 16) if isinstance(stamp, str) else stamp) or None
