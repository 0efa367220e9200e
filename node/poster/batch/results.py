"""Keeps a batch job's claims in its journal, and the confirmed ones in its output folder."""

import logging
from collections.abc import Mapping
from itertools import chain, islice
from pathlib import Path

from market.base.record import Digest
from market.compute.batch.work import Work
from market.protocol.confirming import AwaitReplay, Claims, Dispute, Run, after_closings, next_step
from market.protocol.lease import Lease
from node.poster.batch.output import OutputFolder
from node.poster.batch.plan import BatchPlan, Finished
from node.poster.records.folder import Failure
from node.poster.scheduler import JobContext
from node.system.waiting import blocking

log = logging.getLogger(__name__)

_FAILURES_IN_A_SUMMARY = 20


class Results:
    """Only one of its coroutines may run at a time, and none may be cancelled."""

    def __init__(self, context: JobContext, plan: BatchPlan, work: Work) -> None:
        self._context = context
        self._plan = plan
        out = Path(context.tracker.record.out)
        self._output = OutputFolder(out, plan, work, context.blobs.store)
        self._claims = {line.group: line.claims for line in context.folder.journal(Finished)}
        self._written: set[int] = set()
        self._failures: dict[int, list[Failure]] = {}
        self._inputs_done = self._inputs_failed = 0
        self._is_restored = False
        context.folder.write_journal(self._lines())

    @property
    def is_complete(self) -> bool:
        return all(self.needs(group) is None for group in range(len(self._plan.groups)))

    def claims(self, group: int) -> Claims:
        return self._claims.get(group, ())

    def needs(self, group: int) -> Run | AwaitReplay | Dispute | None:
        return next_step(self._plan.confirm, self.claims(group))

    async def update(self, changes: Mapping[int, Claims]) -> None:
        """Store groups' claims. A crash leaves no file that the journal does not confirm."""
        folder = self._context.folder
        for group in self._written & changes.keys():
            await self._remove(group)
        self._claims |= changes
        if len(changes) == 1 and all(changes.values()):
            await blocking(folder.append_to_journal, Finished.of(*next(iter(changes.items()))))
        else:
            await blocking(folder.write_journal, self._lines())
        for group in changes:
            await self._write_if_confirmed(group)

    async def follow(self, closed: Mapping[Digest, Lease]) -> list[int]:
        """Apply what closed leases say of the claims, and return the groups that lost one."""
        if not self._is_restored:
            # A crash can leave the journal ahead of the files.
            self._is_restored = True
            self._count(0, 0)
            for group in self._claims:
                await self._write_if_confirmed(group)
        changes = {
            group: left
            for group, claims in self._claims.items()
            if (left := after_closings(self._plan.confirm, claims, closed)) != claims
        }
        lost = [group for group, left in changes.items() if len(left) < len(self._claims[group])]
        if inputs := sum(map(self._size, lost)):
            log.warning("Discarding %d outputs that the verifiers did not stand behind.", inputs)
        if changes:
            await self.update(changes)
        return lost

    async def finish(self) -> Path | None:
        """Seal the confirmed results, and forget the others, which no later run can confirm."""
        self._claims = {g: claims for g, claims in self._claims.items() if self.needs(g) is None}
        lines, context = self._lines(), self._context
        if not lines:
            return None
        await blocking(context.folder.write_journal, lines)
        failures = list(chain.from_iterable(self._failures.values()))
        record, key = context.tracker.record, context.node.key
        return await blocking(self._output.finish, record, lines, failures, key)

    def _lines(self) -> list[Finished]:
        return [Finished.of(*each) for each in sorted(self._claims.items()) if each[1]]

    async def _write_if_confirmed(self, group: int) -> None:
        if self.needs(group) is None:
            output = self._claims[group][0].contribution.output
            if failures := await blocking(self._output.write, group, output):
                self._failures[group] = failures
            self._written.add(group)
            self._count(self._size(group), len(failures))

    async def _remove(self, group: int) -> None:
        await blocking(self._output.remove, group)
        self._written.remove(group)
        self._count(-self._size(group), -len(self._failures.pop(group, ())))

    def _size(self, group: int) -> int:
        return len(self._plan.groups[group].inputs)

    def _count(self, done: int, failed: int) -> None:
        self._inputs_done += done
        self._inputs_failed += failed
        first = islice(chain.from_iterable(self._failures.values()), _FAILURES_IN_A_SUMMARY)
        self._context.tracker.update(
            inputs_done=self._inputs_done, inputs_failed=self._inputs_failed, failures=tuple(first)
        )
