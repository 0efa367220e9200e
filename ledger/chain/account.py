"""Calls the token and the market contract with one key, using the protocol's own types."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from eth_account.signers.local import LocalAccount
from web3.contract import Contract
from web3.types import TxParams, TxReceipt

from ledger.chain.client import Chain, RevertedError, artifact
from ledger.chain.contracts import MarketView
from ledger.chain.gas import Ceiling
from ledger.chain.sender import Sender
from market.base.errors import InputError
from market.protocol.lease import Lease
from market.protocol.messages import Bid, Committee, HandOff, Result, Terms, Verdict, Voucher
from market.protocol.signing import Signed

_TRIES_BEFORE_EXPIRY = 4

Once = AbstractContextManager[TxReceipt | None]
"""This guards a command's call, and yields the receipt of a stopped run. See `Sender.once`."""


class MarketAccount:
    """Acts on the contracts with one key. A method returns once its transactions are confirmed."""

    def __init__(self, view: MarketView, sender: Sender) -> None:
        self.address: str = sender.address
        self._view = view
        self._sender = sender

    @classmethod
    def of(
        cls,
        view: MarketView,
        key: LocalAccount,
        locks: Path,
        sleep: Callable[[float], None] = time.sleep,
    ) -> Self:
        """Return an account with the network's patience, confirmations and ceiling on gas."""
        patience, confirmations = view.network.timing.chain, view.network.confirmations
        ceiling = Ceiling(view.network.gas_ceiling, sleep=sleep)
        return cls(view, Sender(view.chain, key, locks, patience, confirmations, ceiling))

    def transferring(self, recipient: str, amount: int) -> Once:
        return self._sender.once(_encode(self._view.token, "transfer", recipient, amount))

    def staking(self, amount: int, miner: str | None = None) -> Once:
        return self._sender.once(_encode(self._view.market, *self._on("stake", miner, amount)))

    def unstaking(self, amount: int, miner: str | None = None) -> Once:
        return self._sender.once(_encode(self._view.market, *self._on("unstake", miner, amount)))

    def transfer(self, recipient: str, amount: int) -> TxReceipt:
        return self._sender.send(_encode(self._view.token, "transfer", recipient, amount))

    def stake(self, amount: int, miner: str | None = None) -> list[TxReceipt]:
        """Add to this key's own stake, or to that of a `miner` whose stake it owns."""
        return self._deposit(amount, *self._on("stake", miner, amount))

    def unstake(self, amount: int, miner: str | None = None) -> TxReceipt:
        return self._call(*self._on("unstake", miner, amount))

    def change_owner(self, miner: str, owner: str) -> TxReceipt:
        return self._call("changeOwner", miner, owner)

    def change_committee(self, change: Committee, signatures: Sequence[str]) -> TxReceipt:
        """`signatures` has one for each present member, which is "0x" if that has not signed."""
        seats = change.members, change.threshold, change.peers
        return self._call("changeCommittee", *seats, signatures)

    def open(
        self, terms: Terms, plan: int = 0, hand_off: Signed[HandOff] | None = None
    ) -> list[TxReceipt]:
        """Escrow a job. `plan` has its units if nothing is redone, or 0 if those are not known."""
        self._view.network.validate_current()
        # The contract would refuse only after the approval had cost gas.
        if self._view.seats()[1:] != (terms.committee, terms.threshold):
            raise RevertedError("NotTheCommittee", {})
        if hand_off is None:
            return self._deposit(terms.budget, "open", terms.to_struct(), plan)
        parties = hand_off.message.sponsor, hand_off.message.coordinator, hand_off.message.fee
        arguments = terms.to_struct(), plan, parties, hand_off.signature
        return self._deposit(terms.budget, "openHandedOff", *arguments)

    def dismiss(self, terms: Terms) -> TxReceipt:
        return self._call("dismiss", terms.to_struct())

    def hire(self, terms: Terms, bids: Sequence[Signed[Bid]]) -> TxReceipt:
        structs, signatures = [bid.message.to_struct() for bid in bids], [b.signature for b in bids]
        gas = self._until_deadline(terms)
        return self._call("hire", terms.to_struct(), structs, signatures, gas=gas)

    def redeem(self, lease: Lease, vouchers: Mapping[str, Signed[Voucher]]) -> TxReceipt:
        """Redeem vouchers, given by their verifier's address. Either all are final or none is."""
        is_final = all(voucher.message.is_final for voucher in vouchers.values())
        tallies, gas = _tallies(lease, vouchers), self._before_expiry(lease)
        if proved := max((voucher.message.proved for voucher in vouchers.values()), default=0):
            return self._call("finish", *_structs(lease), tallies, proved, gas=gas)
        return self._call("redeem", *_structs(lease), tallies, is_final, gas=gas)

    def slash(
        self, lease: Lease, result: Signed[Result], verdicts: Mapping[str, Signed[Verdict]]
    ) -> TxReceipt:
        replayed = next(iter(verdicts.values())).message
        fraud = {
            "assignment": result.message.assignment,
            "output": result.message.output,
            "state": result.message.signed_state,
            "signature": result.signature,
            "replayedOutput": replayed.output,
            "replayedState": replayed.signed_state,
        }
        tallies, gas = _tallies(lease, verdicts), self._before_expiry(lease)
        return self._call("slash", *_structs(lease), tallies, fraud, gas=gas)

    def expire(self, lease: Lease) -> TxReceipt:
        return self._call("expire", *_structs(lease))

    def close(self, terms: Terms) -> TxReceipt:
        return self._call("close", terms.to_struct(), gas=self._until_deadline(terms))

    def claim(self, account: str, seconds: float = 0) -> TxReceipt:
        """Pay out a credit. Wait up to `seconds` for cheaper gas, which may hold up the key."""
        return self._call("claim", account, gas=replace(self._sender.ceiling, seconds=seconds))

    def flush(self) -> None:
        """Finish any transaction that an earlier run left in flight."""
        with self._sender.turn():
            pass

    def validate_balance(self, amount: int) -> None:
        held, show = self._view.balance(self.address), self._view.network.show
        if held < amount:
            raise InputError(
                f"{self.address} holds {show(held)}, and this needs {show(amount)}. Ask for less "
                f"or send it tokens; on a testnet, run `tensorbid testnet faucet {self.address}`."
            )

    def _on(self, function: str, miner: str | None, amount: int) -> tuple[Any, ...]:
        """Return the function and arguments that change a stake.

        The key's own stake takes the plain function, which the first contract also has.
        """
        is_own = miner in (None, self.address)
        return (function, amount) if is_own else (f"{function}For", miner, amount)

    def _deposit(self, amount: int, function: str, *arguments: object) -> list[TxReceipt]:
        """Approve exactly `amount` and call. The lock keeps other approvals from replacing it."""
        token, market = self._view.token, self._view.network.market
        self._sender.wait_for_price()
        with self._sender.turn():
            self.validate_balance(amount)
            allowed = self._view.allowance(self.address)
            # Some tokens refuse to change an allowance, such as one left by a deposit that failed.
            approvals = [] if allowed == amount else [0, amount] if allowed else [amount]
            receipts = [self._sender.send(_encode(token, "approve", market, n)) for n in approvals]
            return [*receipts, self._call(function, *arguments)]

    def _until_deadline(self, terms: Terms) -> Ceiling:
        """Return a ceiling that waits for cheaper gas for as long as the job may run."""
        return replace(self._sender.ceiling, seconds=terms.deadline - time.time())

    def _before_expiry(self, lease: Lease) -> Ceiling:
        """Return a ceiling that is lifted shortly before the lease's claim window ends.

        After that, anyone can expire the lease and so void its vouchers. The poster loses no pay
        by this, and keeps waiting.
        """
        if self.address == lease.terms.poster or lease.terms.is_free:
            return self._sender.ceiling
        window, timing = self._view.claim_window(), self._view.network.timing
        margin = min(window, math.ceil(_TRIES_BEFORE_EXPIRY * timing.chain))
        return replace(self._sender.ceiling, lifted_at=lease.terms.deadline + window - margin)

    def _call(self, function: str, *arguments: object, gas: Ceiling | None = None) -> TxReceipt:
        return self._sender.send(_encode(self._view.market, function, *arguments), gas)


def creation(chain: Chain, name: str, *arguments: object) -> TxParams:
    """Return the call that deploys one of the contracts."""
    compiled = artifact(name)
    factory = chain.web3.eth.contract(abi=compiled["abi"], bytecode=compiled["bytecode"])
    return {"data": factory.constructor(*arguments).data_in_transaction}


def _encode(contract: Contract, function: str, *arguments: object) -> TxParams:
    return {"to": contract.address, "data": contract.encode_abi(function, args=arguments)}


def _structs(lease: Lease) -> tuple[dict[str, Any], dict[str, Any]]:
    return lease.terms.to_struct(), lease.bid.to_struct()


def _tallies(
    lease: Lease, counts: Mapping[str, Signed[Voucher]] | Mapping[str, Signed[Verdict]]
) -> list[dict[str, Any]]:
    return [
        {
            "member": position,
            "earned": counts[member].message.earned,
            "judged": counts[member].message.judged,
            "signature": counts[member].signature,
        }
        for position, member in enumerate(lease.terms.committee)
        if member in counts
    ]
