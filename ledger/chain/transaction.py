"""Follows one transaction from its first broadcast until it is confirmed or can never be."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eth_account.signers.local import LocalAccount
from web3.types import TxReceipt

from ledger.chain.client import Block, Chain, ChainError, RejectedError
from ledger.chain.gas import Ceiling
from ledger.chain.journals import Journal
from market.base.files import WriteError, write_file

log = logging.getLogger(__name__)

_POLL_SECONDS = (0.02, 1.0)
_PRICED_OUT_POLL_SECONDS = 15
_REPLACE_AFTER = 1 / 8
"""After this share of the sender's patience, a transaction offers a quarter more for gas."""
_MAX_CAP_FACTOR = 4
"""A cap this many times the current one is not raised, since the fee is then not what is wrong."""
_INDEX_LAG_BLOCKS = 128
"""An endpoint is taken to serve the receipts of blocks older than this."""
_WORTH_WAITING = ("nonce", "underpriced", "already known", "already imported", "base fee")
_NO_GAS = "insufficient funds"
_REFUSALS = (
    _NO_GAS,
    "intrinsic gas too",
    "exceeds block gas limit",
    "exceeds the configured cap",
    "invalid sender",
    "invalid chain id",
    "transaction type not supported",
    "oversized data",
    "max initcode size exceeded",
)
"""Only these say that a transaction was not taken. After any other answer it may yet be mined."""


class NoGasError(ChainError):
    """The key cannot pay for the transaction, which was not sent."""


@dataclass(eq=False)
class PendingTransaction:
    chain: Chain
    key: LocalAccount
    path: Path
    journal: Journal
    patience: float
    ceiling: Ceiling

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + self.patience
        self._ceiling_deadline = time.monotonic() + self.ceiling.seconds
        self._is_priced_out = False
        self._offer_at = 0.0
        self._taken_at: int | None = None
        """At this height the nonce was first seen used, with no receipt for our transaction."""
        self._receipt: TxReceipt | None = None
        self._trouble = "Check that the chain is making blocks before you try again."

    def reach(self, depth: int) -> TxReceipt | None:
        """Wait until `depth` blocks follow the one that used the nonce.

        Return our transaction's receipt, or None if another transaction used the nonce.
        """
        if not self.journal.hashes:
            self._offer()
        pause = _POLL_SECONDS[0]
        while True:
            try:
                if self._has_reached(depth):
                    return self._receipt
            except (ChainError, WriteError) as error:
                # The transaction may have been broadcast, so no failure ends the wait for it.
                self._trouble = str(error)
            if time.monotonic() > self._deadline:
                raise self._unconfirmed()
            if self._is_priced_out:
                self.ceiling.sleep(min(_PRICED_OUT_POLL_SECONDS, self.patience * _REPLACE_AFTER))
            else:
                time.sleep(pause)
                pause = min(1.5 * pause, _POLL_SECONDS[1])

    def _unconfirmed(self) -> ChainError:
        again = " The same command will finish it, and not pay twice." * self.journal.is_awaited
        return ChainError(
            f"A transaction from {self.key.address} was not confirmed in {self.patience:g} s and "
            f"may still be. {self._trouble.rstrip('.')}.{again}"
        )

    def _has_reached(self, depth: int) -> bool:
        head = self.chain.block()
        if self.chain.nonce(self.key.address, head.number) <= self.journal.nonce:
            if self._receipt is not None:
                log.warning("A transaction has left the chain. Sending it again.")
                self._offer_at = 0
            self._receipt = self._taken_at = None
            if time.monotonic() >= self._offer_at:
                self._offer()
            return False
        if self._is_priced_out:
            self._is_priced_out, self._deadline = False, time.monotonic() + self.patience
        self._receipt = self._find_receipt(head)
        if self._receipt is not None:
            self._taken_at = None
            return head.number >= self._receipt["blockNumber"] + depth
        if self._taken_at is None:
            self._taken_at = head.number
        return head.number >= self._taken_at + depth and self._was_displaced(head, self._taken_at)

    def _find_receipt(self, head: Block) -> TxReceipt | None:
        """Return our receipt, unless the endpoint serves it from a block that a reorg removed."""
        for receipt in filter(None, map(self.chain.receipt, reversed(self.journal.hashes))):
            number = receipt["blockNumber"]
            block = head if number == head.number else self.chain.block(number)
            if block.hash == receipt["blockHash"].to_0x_hex():
                return receipt
        return None

    def _was_displaced(self, head: Block, taken_at: int) -> bool:
        """Return whether the blocks show that another transaction used the nonce.

        A missing receipt proves nothing, and sending again because of it could pay twice. Nor does
        the count of nonces at the head, which can run ahead while the next block is made.
        """
        first = max(self.journal.since, head.number - _INDEX_LAG_BLOCKS)
        address, nonce = self.key.address, self.journal.nonce
        for number in range(head.number, first - 1, -1):
            if found := self.chain.find_transaction(number, address, nonce):
                return found["hash"] not in self.journal.hashes
        return head.number > taken_at or self.chain.nonce(address, max(first - 1, 0)) > nonce

    def _offer(self) -> None:
        earlier = self.journal
        base, suggested_tip = self.chain.fees()
        tip, cap = self._choose_fees(base or 0, suggested_tip)
        self._offer_at = time.monotonic() + self.patience * _REPLACE_AFTER
        try:
            self._broadcast(tip, cap, is_legacy=base is None)
        except RejectedError as error:
            reason = str(error).lower()
            if any(trouble in reason for trouble in _WORTH_WAITING):
                return
            if not any(refusal in reason for refusal in _REFUSALS):
                self._note_doubt(error)
                return
            refusal = self._no_gas(cap) if _NO_GAS in reason else error
            if not earlier.hashes:
                self.path.unlink(missing_ok=True)
                raise refusal from None
            # The last offer may have been dropped, and may be all that the key can afford.
            self._trouble = str(refusal)
            with suppress(RejectedError):
                self._broadcast(earlier.tip, earlier.cap, is_legacy=base is None)
        except ChainError as error:
            self._note_doubt(error)

    def _note_doubt(self, error: ChainError) -> None:
        if self._trouble != str(error):
            log.warning("%s. It may have taken the transaction even so.", str(error).rstrip("."))
        self._trouble = str(error)

    def _choose_fees(self, base: int, tip: int) -> tuple[int, int]:
        """Return the tip and the cap of the next offer."""
        earlier, current, cap = self.journal, base + tip, 2 * base + tip
        if earlier.cap >= _MAX_CAP_FACTOR * cap and earlier.tip >= tip:
            tip, cap = earlier.tip, earlier.cap
        elif earlier.hashes:
            tip, cap = max(tip, earlier.tip * 5 // 4 + 1), max(cap, earlier.cap * 5 // 4 + 1)
        most = self.ceiling.price
        if cap <= most or self.ceiling.is_lifted(self.chain):
            self._is_priced_out = False
            return tip, cap
        self._note_price(current)
        # Raising an offer that cannot be mined would leave no room to replace it later.
        if self._is_priced_out and 0 < earlier.cap <= most:
            return earlier.tip, earlier.cap
        return min(tip, most), most

    def _note_price(self, current: int) -> None:
        was_priced_out, self._is_priced_out = self._is_priced_out, current > self.ceiling.price
        if self._is_priced_out:
            self._trouble = self.ceiling.explain(current)
            if not was_priced_out:
                log.warning("%s Waiting for it to fall.", self._trouble)
            if time.monotonic() < self._ceiling_deadline:
                self._deadline = time.monotonic() + self.patience

    def _broadcast(self, tip: int, cap: int, *, is_legacy: bool) -> None:
        fees = {"maxFeePerGas": cap, "maxPriorityFeePerGas": tip}
        whole: dict[str, Any] = self.journal.fields | ({"gasPrice": cap} if is_legacy else fees)
        signed = self.key.sign_transaction(whole)
        hashes = tuple(dict.fromkeys((*self.journal.hashes, signed.hash.to_0x_hex())))
        changes = {"version": 2, "tip": tip, "cap": cap, "hashes": hashes}
        journal = self.journal.model_copy(update=changes)
        write_file(self.path, journal.encode())
        self.journal = journal
        with self.chain.explained():
            self.chain.web3.eth.send_raw_transaction(signed.raw_transaction)

    def _no_gas(self, cap: int) -> NoGasError:
        address, needed = self.key.address, int(self.journal.fields["gas"]) * cap
        return NoGasError(
            f"{address} needs {needed / 1e18:.2g} of the chain's coin for gas. Send it some; on a "
            f"testnet, run `tensorbid testnet faucet {address}`."
        )
