"""A miner's dealings with one lease's verifiers: results go out, and vouchers come back."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import trio

from market.base.errors import PeerError
from market.protocol.arithmetic import INEXACT
from market.protocol.lease import Worklog, units_of
from market.protocol.messages import Voucher
from market.protocol.signing import Signed
from market.protocol.spec import Posting
from market.protocol.wire import ACKNOWLEDGE, DELIVER, Greeting, Probed, Report
from node.net.host import Contact
from node.net.peers import RefusedError
from node.runtime.context import NodeContext
from node.system.waiting import Signal, backing_off, blocking

log = logging.getLogger(__name__)

_MAX_UNVOUCHED_TASKS = 16
_LAG = 64
"""States are kept for a member that is at most this many deliveries behind."""
_OTHER_BITS = "a verifier computes other bits than this node"


@dataclass
class Member:
    """What a miner knows of one verifier."""

    contact: Contact
    voucher: Signed[Voucher] | None = None
    """The highest running voucher that it has signed."""
    report: Report | None = None
    """Its latest report, which is None until it has taken the lease on."""
    memory: int = 0
    """The bytes that it gives a replay."""
    is_in_doubt: bool = True
    """Whether it must be greeted before the next delivery, since it may have lost its books."""
    objection: str | None = None
    """Why it will not take the lease on."""
    failure: str | None = None
    """Why the last request to it failed."""

    @property
    def vouched(self) -> int:
        return self.voucher.message.earned if self.voucher else 0

    def holds(self, tasks: int) -> bool:
        return self.report is not None and self.report.tasks >= tasks


class Committee:
    def __init__(
        self,
        node: NodeContext,
        posting: Posting,
        worklog: Worklog,
        signal: Signal,
        prune: Callable[[int], None],
    ) -> None:
        """`prune` is told how many of the first tasks' states no verifier will ask for again."""
        self.members = {each.address: Member(each) for each in node.committee(worklog.lease.terms)}
        self.probed: Probed | None = None
        """What the probe gave on this machine."""
        self._node = node
        self._posting = posting
        self._worklog = worklog
        self._lease = worklog.lease
        self._threshold = worklog.lease.terms.threshold
        self._signal = signal
        self._prune = prune

    @property
    def is_vouching(self) -> bool:
        """Whether signed vouchers are near enough that little is lost if no more of them come."""
        worklog = self._worklog
        wanted = worklog.units - units_of(worklog.deliveries[-_MAX_UNVOUCHED_TASKS:])
        backers = sum(each.holds(0) and each.vouched >= wanted for each in self.members.values())
        return backers >= self._threshold

    @property
    def is_unwilling(self) -> bool:
        """Whether too few members are left who could take the lease on."""
        return sum(not each.objection for each in self.members.values()) < self._threshold

    @property
    def has_other_bits(self) -> bool:
        return any(each.objection == _OTHER_BITS for each in self.members.values())

    @property
    def replay_memory(self) -> int:
        """The most bytes that a threshold of the members gives a replay."""
        memories = sorted((each.memory for each in self.members.values()), reverse=True)
        return memories[self._threshold - 1]

    @property
    def trouble(self) -> str:
        """Why the committee is not level with the log, for a person."""
        reasons = (each.objection or each.failure for each in self.members.values())
        return next(filter(None, reasons), "the committee does not answer")

    def holds(self, tasks: int) -> bool:
        """Return whether a threshold has taken the lease on and holds `tasks` results."""
        return sum(each.holds(tasks) for each in self.members.values()) >= self._threshold

    async def run(self) -> None:
        """Keep every member level with the log until cancelled."""
        stored = await blocking(self._node.books.vouchers, self._lease.id, final=False)
        async with trio.open_nursery() as nursery:
            for address, member in self.members.items():
                member.voucher = stored.get(address)
                nursery.start_soon(self._keep_level, member)

    async def bring_level(self, verifier: str, tasks: int) -> None:
        """Wait until a member that says it holds `tasks` results has them all."""
        member = self.members[verifier]
        if member.report and tasks < member.report.tasks:
            member.report, member.is_in_doubt = Report(tasks=tasks), True
            self._signal.notify()
        await self._signal.until(lambda: tasks >= (n := len(self._worklog)) or member.holds(n))

    async def _keep_level(self, member: Member) -> None:
        while member.objection is None:
            try:
                if member.is_in_doubt:
                    await self._greet(member)
                else:
                    await self._deliver_next(member)
                member.failure = None
            except PeerError as error:
                log.debug("Verifier %s: %s", member.contact.address, error)
                member.failure, member.is_in_doubt = str(error), True
                await trio.sleep(2 * self._node.network.timing.poll)
            self._signal.notify()

    async def _greet(self, member: Member) -> None:
        """Show a member the job and its own last voucher, and learn which results it holds."""
        greeting = Greeting(lease=self._lease.id, posting=self._posting, voucher=member.voucher)
        # A member may refuse only because this node cannot serve the probe's inputs yet.
        has_probed = self.probed is not None
        try:
            answer = await self._node.peers.call(
                member.contact, ACKNOWLEDGE, greeting, self._worklog.spec.quiet_seconds
            )
        except RefusedError as error:
            # Results that are already signed must be delivered, whatever it takes.
            if self._worklog or member.report or not has_probed:
                raise
            member.objection = f"a verifier refuses the lease: {error}"
            return
        await self._signal.until(lambda: self.probed or self._worklog)
        is_exact = self._lease.bid.arithmetic != INEXACT
        if is_exact and not self._worklog and answer.probed != self.probed:
            member.objection = _OTHER_BITS
            return
        member.memory, member.is_in_doubt = answer.memory, False
        await self._take_report(member, answer.report, 0)

    async def _deliver_next(self, member: Member) -> None:
        """Deliver the member's next result, and keep greeting it until there is one.

        It may owe a voucher. Or it may have lost its books, and must learn that before it closes
        the lease.
        """
        seconds = self._worklog.spec.task_seconds
        for pause in backing_off(self._node.network.timing.poll):
            with trio.move_on_after(min(pause, seconds)):
                await self._signal.until(lambda: not member.holds(len(self._worklog)))
                break
            await self._greet(member)
            if member.objection:
                return
        if member.report and not member.is_in_doubt:
            delivery = self._worklog.deliveries[member.report.tasks]
            report = await self._node.peers.call(member.contact, DELIVER, delivery, seconds)
            await self._take_report(member, report, delivery.number + 1)

    async def _take_report(self, member: Member, report: Report, least: int) -> None:
        if report.tasks < least:
            raise PeerError("its count of tasks is wrong")
        member.report = report
        self._signal.notify()
        if report.voucher is not None and report.voucher.message.earned > member.vouched:
            await self._keep_voucher(member, report.voucher)
        tasks = len(self._worklog)
        reports = (each.report for each in self.members.values())
        current = [each.passed for each in reports if each and each.tasks + _LAG >= tasks]
        self._prune(min(report.passed, tasks, *current) - 1)

    async def _keep_voucher(self, member: Member, signed: Signed[Voucher]) -> None:
        """Only a voucher that the contract would pay counts."""
        voucher = signed.signed_by(member.contact.address, self._node.domain)
        is_sane = voucher.earned <= voucher.judged <= self._lease.bid.units
        if voucher.lease == self._lease.id and is_sane and not voucher.is_final:
            await blocking(self._node.books.store_voucher, member.contact.address, signed)
            member.voucher = signed
            self._signal.notify()
