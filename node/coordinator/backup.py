"""Every verifier keeps a handed-off job's blobs, in case its coordinator vanishes."""

from contextlib import suppress
from pathlib import Path

import trio

from ledger.books import BooksError
from market.base.files import WriteError
from market.base.record import Digest
from market.protocol.spec import Posting
from node.runtime.context import NodeContext
from node.system.disk import lack_of_room
from node.system.waiting import blocking

_SPARE_BYTES = 1 << 30
"""Paid work comes first, so a verifier with less free disk than this keeps nothing more."""
_POLLS_BETWEEN_LOOKS = 5
_FAILURES = (BooksError, WriteError)


class Backup:
    """This keeps the blobs that the verifier got for a job's leases, and fetches no others."""

    def __init__(self, node: NodeContext, blobs: Path) -> None:
        self.kept: set[Digest] = set()
        self._node = node
        self._blobs = blobs

    async def start(self) -> None:
        """Keep the jobs of an earlier run again, before their blobs are deleted as leftovers."""
        for folder in await blocking(list, self._blobs.glob("0x*")):
            await self._consider(folder.name)
        self._node.nursery.start_soon(self._follow_leases)

    async def _follow_leases(self) -> None:
        node, judged = self._node, set[Digest]()
        while True:
            leases = node.watch.open_leases.values()
            jobs = {lease.bid.job for lease in leases if node.address in lease.terms.committee}
            judged &= jobs
            judged |= {job for job in jobs - judged if await self._consider(job)}
            await node.watch.signal.changed()

    async def _consider(self, job: Digest) -> bool:
        """Keep a job if it was handed off. Return False if the books cannot tell yet."""
        books = self._node.books
        try:
            posting = await blocking(books.posting, job)
            rows = await blocking(books.reports.jobs, [job])
        except _FAILURES:
            return False
        if posting is None or job not in rows:
            return False
        row, _ = rows[job]
        if row.is_open and row.poster != posting.terms.poster and job not in self.kept:
            self.kept.add(job)
            self._node.nursery.start_soon(self._keep, job, posting)
        return True

    async def _keep(self, job: Digest, posting: Posting) -> None:
        node, timing = self._node, self._node.network.timing
        with node.join_job(posting, self._blobs / job), trio.CancelScope() as keeping:
            while not lack_of_room(self._blobs, _SPARE_BYTES):
                with suppress(*_FAILURES):
                    is_open = await blocking(node.books.is_job_open, job)
                    if not is_open or node.watch.now() > posting.terms.deadline:
                        # A poster that cancels closes the job first, and then collects its work.
                        keeping.deadline = min(keeping.deadline, trio.current_time() + timing.chain)
                await trio.sleep(_POLLS_BETWEEN_LOOKS * timing.poll)
        self.kept.remove(job)
