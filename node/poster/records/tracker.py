"""Collect a running job's progress, store it and show it."""

from collections.abc import Callable

import trio
from web3.types import TxReceipt

from ledger.chain.client import ChainError
from market.base.record import Digest
from market.protocol.wire import Report, Traffic
from node.poster.records.folder import JobFolder, LeaseCounts, Progress
from node.poster.records.summary import Summary, summarise
from node.runtime.connection import Connection
from node.runtime.watch import ChainWatch
from node.system.waiting import blocking


class Tracker:
    def __init__(
        self, folder: JobFolder, connection: Connection, show: Callable[[Summary], None]
    ) -> None:
        self.record = folder.record()
        self.progress = folder.progress()
        self.period = 0.5
        """At least this many seconds pass between two reads of the books."""
        self._folder = folder
        self._connection = connection
        self._show = show
        self._stored: Progress | None = None
        self._publishing = trio.Lock()

    def update(self, **changes: object) -> None:
        self.progress = self.progress.model_copy(update=changes)

    def note_traffic(self, address: str, traffic: Traffic) -> None:
        """Keep the highest count, since a node counts from zero again when it restarts."""
        known = self.progress.traffic.get(address, Traffic())
        highest = Traffic(**{kind: max(size, getattr(known, kind)) for kind, size in traffic})
        self.update(traffic={**self.progress.traffic, address: highest})

    def note_report(self, verifier: str, lease: Digest, report: Report, units: int = 0) -> None:
        known = self.progress.leases.get(lease, LeaseCounts())
        counts = LeaseCounts(
            tasks=max(known.tasks, report.tasks),
            audited=max(known.audited, report.audited),
            units=max(known.units, units),
            proved=known.proved,
        )
        self.update(leases={**self.progress.leases, lease: counts})
        self.note_traffic(verifier, report.traffic)

    def note_proved(self, lease: Digest, replays: int) -> None:
        known = self.progress.leases.get(lease, LeaseCounts())
        counts = known.model_copy(update={"proved": max(known.proved or 0, replays)})
        self.update(leases={**self.progress.leases, lease: counts})

    def note_gas(self, *receipts: TxReceipt) -> None:
        used = {receipt["transactionHash"].to_0x_hex(): receipt["gasUsed"] for receipt in receipts}
        self.update(gas={**self.progress.gas, **used})

    async def count_others_gas(self) -> None:
        """Add the gas of the transactions in which verifiers and miners settled the leases."""
        payments = await blocking(self._connection.books.payments, self.record.id)
        for transaction in {p.transaction for p in payments} - self.progress.gas.keys():
            try:
                used = await blocking(self._connection.view.chain.gas_used, transaction)
            except ChainError:
                continue
            self.update(gas={**self.progress.gas, transaction: used})

    async def publish(self) -> Summary:
        async with self._publishing:
            progress = self.progress
            if progress != self._stored:
                await blocking(self._folder.write_progress, progress)
                self._stored = progress
            summary = await blocking(summarise, self.record, progress, self._connection.books)
        self._show(summary)
        return summary

    async def keep_publishing(self, watch: ChainWatch) -> None:
        published = None
        while True:
            if (current := (self.progress, watch.revision)) != published:
                published = current
                await self.publish()
            await trio.sleep(self.period)
