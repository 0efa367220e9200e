"""Sends every transaction, and so is the only code that chooses a key's nonces."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from eth_account.signers.local import LocalAccount
from filelock import FileLock
from web3.types import TxParams, TxReceipt

from ledger.chain.client import Chain, ChainError
from ledger.chain.gas import Ceiling
from ledger.chain.journals import (
    Journal,
    Journals,
    call_name,
    holding,
    read_journal,
    rebuild_journal,
    set_journal_aside,
)
from ledger.chain.transaction import PendingTransaction
from market.base.errors import InputError
from market.base.files import write_file, writing

log = logging.getLogger(__name__)

_GAS_MARGIN = 100_000
"""This is added to an estimate, since a slot that is emptied meanwhile costs more to write."""
_REPEAT_SECONDS = 86_400
"""After this long, a user who repeats a command may mean it as a second payment."""
_RUN_AGAIN = "Nothing was sent now. To do it a second time, run the command again."


@dataclass(eq=False)
class Sender:
    """Sends for one key, also across processes that share `folder`.

    One transaction is mined at a time, and several may await their confirmations. Each has a
    journal, which stays locked for as long as some process is waiting for its outcome.
    """

    chain: Chain
    key: LocalAccount
    folder: Path
    patience: float
    confirmations: int = 0
    ceiling: Ceiling = field(default_factory=Ceiling)
    """This ceiling applies to a call that names none of its own."""

    def __post_init__(self) -> None:
        self.address = self.key.address
        self._lock = FileLock(self.folder / f"{self.address}.lock", timeout=4 * self.patience)
        self._awaited: set[str] = set()
        """This holds the names of the calls whose `once` block is running."""

    @contextmanager
    def turn(self, ceiling: Ceiling | None = None) -> Iterator[None]:
        """Keep other senders out, and first finish any transaction that was left in flight."""
        with ExitStack() as stack:
            with self._locking():
                stack.enter_context(self._lock)
            for nonce in self._journals.nonces():
                self._adopt(nonce, ceiling or self.ceiling)
            yield

    @contextmanager
    def once(self, call: TxParams) -> Iterator[TxReceipt | None]:
        """Make a command that sends `call` safe to run again after it was stopped.

        Yield the receipt of an earlier run that never reached the end of this block. If there is
        none, the block sends `call`. Either way it should tell the user before it ends.
        """
        name = call_name(call)
        with ExitStack() as stack:
            with self._locking():
                path = stack.enter_context(holding(self._journals.done(call), 4 * self.patience))
            self._awaited.add(name)
            stack.callback(self._awaited.discard, name)
            yield self._find_earlier(path)
            path.unlink(missing_ok=True)

    def wait_for_price(self, ceiling: Ceiling | None = None) -> None:
        """Wait for cheap gas. Do so before `turn`, so that no urgent transaction is kept out."""
        (ceiling or self.ceiling).wait(self.chain, self.patience)

    def send(self, call: TxParams, ceiling: Ceiling | None = None) -> TxReceipt:
        """Have `call` confirmed exactly once. Raise `RevertedError` if a contract refuses it."""
        call, ceiling = {**call, "from": self.address}, ceiling or self.ceiling
        self.wait_for_price(ceiling)
        deadline = time.monotonic() + self.patience
        while (receipt := self._attempt(call, ceiling)) is None:
            if time.monotonic() > deadline:
                raise ChainError(
                    f"Another program keeps taking {self.address}'s nonces. Stop it and retry."
                )
        if receipt["status"] != 1:
            # Another transaction came first. Estimating again raises the contract's reason.
            self._estimate(call)
            raise ChainError(
                f"Transaction {receipt['transactionHash'].to_0x_hex()} failed on chain, and moved "
                "no tokens. Try again."
            )
        return receipt

    def _attempt(self, call: TxParams, ceiling: Ceiling) -> TxReceipt | None:
        """Send `call`. Return None if another transaction took the nonce, which voids ours."""
        with ExitStack() as stack:
            with self.turn(ceiling):
                journal = self._draft(call)
                path = self._journals.in_flight(journal.nonce)
                with self._locking():
                    stack.enter_context(holding(path, self.patience))
                pending = PendingTransaction(
                    self.chain, self.key, path, journal, self.patience, ceiling
                )
                receipt = pending.reach(0)
            if self.confirmations:
                receipt = pending.reach(self.confirmations)
            self._retire_journal(path, journal, receipt)
            return receipt

    def _draft(self, call: TxParams) -> Journal:
        since = max(0, self.chain.height() - self.confirmations)
        fields = {
            **{name: str(value) for name, value in call.items()},
            "gas": self._estimate(call) + _GAS_MARGIN,
            "nonce": self._next_nonce(self._journals.nonces()),
            "chainId": self._chain_id,
        }
        is_awaited = call_name(call) in self._awaited
        return Journal.model_validate({"fields": fields, "since": since, "is_awaited": is_awaited})

    def _adopt(self, nonce: int, ceiling: Ceiling) -> None:
        """Finish a transaction in flight, unless the process that sent it is still doing so."""
        with suppress(TimeoutError), holding(self._journals.in_flight(nonce), seconds=0) as path:
            if not path.exists():
                return
            if (journal := read_journal(path)) is None:
                self._rebuild(nonce)
                set_journal_aside(path)
            else:
                self._retire_journal(path, journal, self._finish(path, journal, ceiling))

    def _finish(self, path: Path, journal: Journal, ceiling: Ceiling) -> TxReceipt | None:
        earlier = [other for other in self._journals.nonces() if other < journal.nonce]
        # A nonce after a gap can never be mined. It was for a test chain that has been reset.
        is_after_gap = journal.nonce > self._next_nonce(earlier)
        if is_after_gap and not any(map(self.chain.receipt, journal.hashes)):
            return None
        pending = PendingTransaction(self.chain, self.key, path, journal, self.patience, ceiling)
        return pending.reach(self.confirmations)

    def _retire_journal(self, path: Path, journal: Journal, receipt: TxReceipt | None) -> None:
        """Delete an ended transaction's journal, or keep it in `done/` if a command awaits it."""
        with writing(path):
            if journal.is_awaited and receipt is not None and receipt["status"] == 1:
                done = self._journals.done(journal.fields)
                done.parent.mkdir(exist_ok=True)
                path.replace(done)
            else:
                path.unlink()

    def _rebuild(self, nonce: int, only: Path | None = None) -> None:
        """Store what the chain shows of a transaction whose journal is lost, for `once` to find."""
        if journal := rebuild_journal(self.chain, self.address, nonce, self.patience):
            path = self._journals.done(journal.fields)
            if only in (None, path):
                write_file(path, journal.encode())

    def _find_earlier(self, path: Path) -> TxReceipt | None:
        with self.turn():
            mined = self.chain.nonce(self.address, self.chain.height())
            for nonce in range(mined, self.chain.nonce(self.address)):
                if nonce not in self._journals.nonces():
                    self._rebuild(nonce, only=path)
            if not path.exists():
                return None
            if (journal := read_journal(path)) is None:
                set_journal_aside(path)
                raise InputError(f"An earlier run of this command went through. {_RUN_AGAIN}")
            receipt = self._finish(path, journal, self.ceiling)
        if receipt is None or receipt["status"] != 1:
            path.unlink()
            return None
        mined_at = self.chain.block(receipt["blockNumber"]).time
        name, when = receipt["transactionHash"].to_0x_hex(), datetime.fromtimestamp(mined_at, UTC)
        said = (
            f"An earlier run was stopped, but its transaction {name} went through at "
            f"{when:%Y-%m-%d %H:%M} UTC. {_RUN_AGAIN}"
        )
        if self.chain.now() > mined_at + _REPEAT_SECONDS:
            path.unlink()
            raise InputError(said)
        log.warning("%s", said)
        return receipt

    @contextmanager
    def _locking(self) -> Iterator[None]:
        """Explain a failure to take one of the key's locks."""
        with writing(self.folder):
            try:
                yield
            except TimeoutError:
                raise ChainError(
                    f"Another program is sending from {self.address}. Try again when it is done."
                ) from None

    def _next_nonce(self, in_flight: list[int]) -> int:
        """Return the next free nonce. After a reorg or with lag, the chain's count is too low."""
        return max([self.chain.nonce(self.address), *(nonce + 1 for nonce in in_flight)])

    def _estimate(self, call: TxParams) -> int:
        with self.chain.explained():
            return self.chain.web3.eth.estimate_gas(call)

    @cached_property
    def _journals(self) -> Journals:
        return Journals(self.folder, self.address, self._chain_id)

    @cached_property
    def _chain_id(self) -> int:
        return self.chain.chain_id()
