"""Gives a private network's log the chain's interfaces, so that callers see no difference.

Pages stand for blocks, and every amount is zero. Whatever else needs web3 raises `NoChainError`.
"""

from collections.abc import Mapping, Sequence
from typing import NoReturn, Protocol, cast

from hexbytes import HexBytes
from web3.types import TxReceipt

from ledger.chain.account import MarketAccount
from ledger.chain.client import BehindError, Block, Chain
from ledger.chain.contracts import Event, MarketView, Stake
from ledger.private import rules
from ledger.private.rules import Call, Page
from market.base.errors import InputError
from market.base.record import Digest
from market.protocol.lease import Lease
from market.protocol.messages import Bid, HandOff, Result, Terms, Verdict, Voucher
from market.protocol.signing import Signed
from market.settings.network import Network

MOST_PAGES = 128
"""One answer holds at most this many pages."""


class NoChainError(InputError):
    def __init__(self) -> None:
        super().__init__("This network has no chain, so it has no tokens, gas, stakes or rewards.")


class Log(Protocol):
    """A log is the log server's own file, or a link to that server. It raises `ChainError`."""

    name: str

    def head(self) -> Page: ...

    def pages(self, first: int, last: int) -> list[Page]: ...

    def is_job_open(self, job: Digest) -> bool | None: ...

    def write(self, caller: str, call: Call) -> Page: ...


class LogChain(Chain):
    def __init__(self, log: Log) -> None:
        self.name = log.name
        self._log = log

    @property
    def web3(self) -> NoReturn:
        raise NoChainError

    @property
    def credits_spent(self) -> int:
        return 0

    def height(self) -> int:
        return self._log.head().number

    def block(self, number: int | None = None) -> Block:
        found = [self._log.head()] if number is None else self._log.pages(number, number)
        if not found:
            raise BehindError(self.name)
        (page,) = found
        return Block(page.number, page.digest, page.parent, page.time, None)

    def gas_price(self) -> int:
        return 0

    def gas_balance(self, address: str) -> int:
        return 0

    def gas_used(self, transaction: str) -> int:
        return 0


class LogView(MarketView):
    def __init__(self, network: Network, log: Log) -> None:
        super().__init__(network, LogChain(log))
        self.log = log

    def validate_deployment(self) -> None:
        self.log.head()

    def balance(self, account: str, block: int | None = None) -> int:
        return 0

    def credit(self, account: str) -> int:
        return 0

    def stake_of(self, miner: str, block: int | None = None) -> Stake:
        return Stake(0, 0)

    def is_job_open(self, job: Digest) -> bool | None:
        return self.log.is_job_open(job)

    def escrow(self, job: Digest) -> int:
        return 0

    def paid_units(self, lease: Digest) -> int:
        return 0

    def claim_window(self) -> int:
        return rules.claim_window(self.network)

    def page(self, blocks: range, *, newest: bool = False) -> tuple[range, list[Event]]:
        some = blocks[-MOST_PAGES:] if newest else blocks[:MOST_PAGES]
        if len(pages := self.log.pages(some[0], some[-1])) < len(some):
            raise BehindError(self.chain.name)
        return some, [event for page in pages for event in _events(page)]

    def page_end(self, first: int, last: int) -> int:
        return min(last, first + MOST_PAGES - 1)

    def events_in(self, block: Block) -> list[Event]:
        return self.events(block.number, block.number)


class LogAccount(MarketAccount):
    def __init__(self, view: LogView, address: str) -> None:
        self.address = address
        self._view = view
        self._log = view.log

    @property
    def _sender(self) -> NoReturn:  # type: ignore[override]
        raise NoChainError

    def open(
        self, terms: Terms, plan: int = 0, hand_off: Signed[HandOff] | None = None
    ) -> list[TxReceipt]:
        if hand_off:
            raise NoChainError
        return [self._write(rules.OpenJob(terms=terms))]

    def hire(self, terms: Terms, bids: Sequence[Signed[Bid]]) -> TxReceipt:
        job = terms.digest(self._view.network.domain)
        return self._write(rules.HireMiners(job=job, bids=tuple(bids)))

    def redeem(self, lease: Lease, vouchers: Mapping[str, Signed[Voucher]]) -> TxReceipt:
        return self._write(rules.FinishLease(lease=lease.id, vouchers=tuple(vouchers.values())))

    def slash(
        self, lease: Lease, result: Signed[Result], verdicts: Mapping[str, Signed[Verdict]]
    ) -> TxReceipt:
        call = rules.SlashLease(lease=lease.id, result=result, verdicts=tuple(verdicts.values()))
        return self._write(call)

    def expire(self, lease: Lease) -> TxReceipt:
        return self._write(rules.ExpireLease(lease=lease.id))

    def close(self, terms: Terms) -> TxReceipt:
        return self._write(rules.CloseJob(job=terms.digest(self._view.network.domain)))

    def flush(self) -> None:
        """Nothing is ever left in flight."""

    def _write(self, call: Call) -> TxReceipt:
        page = self._log.write(self.address, call)
        receipt = {"transactionHash": HexBytes(page.call), "blockNumber": page.number, "gasUsed": 0}
        return cast(TxReceipt, receipt)


def _events(page: Page) -> list[Event]:
    events = []
    for fact in page.facts:
        ids = {"job": fact.job, "lease": fact.lease}
        values = fact.values | {key: bytes.fromhex(id[2:]) for key, id in ids.items() if id}
        events.append(Event(fact.name, values, page.number, page.call, page.time))
    return events
