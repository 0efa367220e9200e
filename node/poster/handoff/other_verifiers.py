"""Asks a job's other verifiers what they hold, to check a coordinator or to do without it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

import trio

from market.base.errors import PeerError, TaskError
from market.base.record import Digest
from market.compute.batch.work import read_work
from market.protocol import coordinator_wire as wire
from market.protocol.hand_off import UnconfirmedError
from market.protocol.lease import Lease
from market.protocol.training_rounds import Round
from market.protocol.wire import BlobName, LeaseName, Method, R, RefusedError
from node.blobs.transfer import fetch_blob
from node.net.host import Contact
from node.poster.batch.output import answer_in
from node.poster.batch.plan import BatchPlan, Finished
from node.poster.handoff.checking import Checked, JournalChecker
from node.poster.handoff.contents import Line
from node.poster.handoff.link import Link
from node.poster.handoff.salvage import Found, later_groups, later_rounds, sound_results
from node.poster.training.run import TrainingPlan
from node.system.waiting import blocking, every

_ANSWER_SECONDS = 60
_PARALLEL_FETCHES = 8


class OtherVerifiers:
    def __init__(self, link: Link, leases: Sequence[Lease]) -> None:
        self._link = link
        self._leases = leases
        committee = link.record.terms.committee
        self._members = [link.peers.verifiers[each] for each in committee if each != link.address]
        self._silent: set[Contact] = set()

    async def check(self, lines: Sequence[Line]) -> Checked:
        """Return the lines that are borne out. Raise `UnconfirmedError` if too few can tell."""
        held = {x.id: await self._ask_all(wire.RESULTS, x) for x in self._leases if lines}
        checker = JournalChecker(self._link.folder, {x.id: x for x in self._leases}, held)
        return await blocking(checker.check, lines)

    async def extend(self, checked: Checked) -> Checked:
        """Add what the verifiers hold beyond the checked lines, as far as that is sound too."""
        logs = {}
        for lease in self._leases:
            answers = filter(None, await self._ask_all(wire.DELIVERIES, lease))
            logs[lease.id] = max((answer.deliveries for answer in answers), key=len, default=())
        results = sound_results(self._leases, logs)
        find = self._find_rounds if self._link.record.rounds else self._find_groups
        with suppress(UnconfirmedError):
            if more := await find(results, checked.lines):
                longer = await self.check([*checked.lines, *more])
                return (
                    longer._replace(fault=checked.fault) if longer.done >= checked.done else checked
                )
        return checked

    async def _find_rounds(self, results: list[Found], lines: Sequence[Line]) -> list[Line]:
        link, found = self._link, list[Line]()
        first = link.folder.plan(TrainingPlan).prepared.checkpoint
        rounds = [line for line in lines if isinstance(line, Round)]
        for merged in later_rounds(results, rounds, first, link.record.terms.shards):
            outputs = {each.output for each in merged.contributions}
            await self._fetch(outputs)
            if not all(output in link.store for output in outputs):
                break
            found.append(merged)
        return found

    async def _find_groups(self, results: list[Found], lines: Sequence[Line]) -> list[Line]:
        link, spec = self._link, self._link.record.spec
        sizes = {each.output: each.delivery.order.task.units for _, each in results}
        await self._fetch(sizes)

        def find() -> list[Line]:
            work, answers = read_work(spec.kind, link.store.read(spec.work)), {}
            for output in (output for output in sizes if output in link.store):
                with suppress(TaskError):
                    answers[output] = answer_in(link.store.read(output), work, sizes[output])
            finished = [line for line in lines if isinstance(line, Finished)]
            return list(later_groups(results, finished, link.folder.plan(BatchPlan), answers))

        return await blocking(find)

    async def _fetch(self, blobs: Iterable[Digest]) -> None:
        """Fetch those of the blobs that some verifier still has."""
        link, limiter = self._link, trio.Semaphore(_PARALLEL_FETCHES)
        sources = [member for member in self._members if member not in self._silent]

        async def fetch(blob: Digest) -> None:
            name, limit = BlobName(job=link.record.id, blob=blob), link.record.spec.max_blob_bytes
            async with limiter:
                with suppress(PeerError):
                    await fetch_blob(link.peers, link.store, name, sources, limit)

        await every(partial(fetch, blob) for blob in blobs if blob not in link.store)

    async def _ask_all(self, method: Method[LeaseName, R], lease: Lease) -> list[R | None]:
        """Return each verifier's answer, or None. One that was silent is not waited for again."""

        async def ask(member: Contact) -> R | None:
            if member in self._silent:
                return None
            try:
                name = LeaseName(lease=lease.id)
                return await self._link.peers.call(member, method, name, _ANSWER_SECONDS)
            except PeerError as error:
                if not isinstance(error, RefusedError):
                    self._silent.add(member)
                return None

        return await every(partial(ask, member) for member in self._members)
