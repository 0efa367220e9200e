"""One lease at a verifier: takes its results and keeps the audit going."""

import logging
import math
from collections.abc import Sequence

import trio

from ledger.auditor import Auditor, Conviction, choose_auditor
from market.base.errors import OutOfMemoryError, PeerError, TaskError, TensorbidError
from market.base.record import Digest
from market.protocol.attestation import validate_evidence
from market.protocol.lease import Delivery, Order, Worklog
from market.protocol.messages import FRESH_STATE, Result, Voucher
from market.protocol.pricing import verifier_fee
from market.protocol.runs import MAX_REJECTIONS
from market.protocol.signing import Signed
from market.protocol.spec import show_memory
from market.protocol.wire import Acknowledgement, Report
from node.net.host import Contact
from node.runtime.context import NodeContext
from node.runtime.job_computer import JobComputer
from node.system.waiting import Signal, backing_off, blocking
from node.verifier.replayer import WorkerReplayer

log = logging.getLogger(__name__)


class VerifierLeaseDriver:
    def __init__(
        self, node: NodeContext, computer: JobComputer, worklog: Worklog, doubt: float
    ) -> None:
        """`doubt` is the first value of `unsure_until`. The call blocks."""
        self.node = node
        self.computer = computer
        self.blobs = blobs = computer.blobs
        self.worklog = worklog
        self.lease = worklog.lease
        self.spec = worklog.spec
        self.bench = WorkerReplayer(node, computer, self.lease, lambda: self.auditor.needed_state)
        self.auditor: Auditor = choose_auditor(worklog)(worklog, node.key, node.books, self.bench)
        has_finished = node.address in node.books.vouchers(self.lease.id, final=True)
        self.is_ending = has_finished
        """The poster or the miner has asked for the lease to end."""
        self.is_sealed = has_finished
        """Only the committee can add results now, since a final voucher would void their pay."""
        self.unsure_until = doubt
        """Until this time on trio's clock, the miner may hold vouchers that the books have lost."""
        self.signal = Signal()
        self._trying = trio.Lock()
        self._tried: dict[Digest, str | None] = {}
        self._accepting = trio.Lock()
        self._judging = trio.Lock()
        self._judged: dict[str, Conviction | None] = {}
        for delivery in worklog.deliveries:
            blobs.remember(delivery.order.task)

    @property
    def report(self) -> Report:
        return Report(
            tasks=len(self.worklog),
            passed=self.auditor.passed,
            audited=len(self.auditor.replayed),
            voucher=self.auditor.voucher,
            traffic=self.blobs.traffic,
        )

    @property
    def pays_enough(self) -> bool:
        terms, network = self.lease.terms, self.node.network
        is_gift = terms.is_free and network.takes_free_jobs
        return is_gift or terms.fee >= verifier_fee(network.going_rate, self.spec)

    @property
    def is_blank(self) -> bool:
        """Whether this verifier knows nothing of what it signed for the lease before it started."""
        return self.unsure_until == math.inf

    async def acknowledge(self, miner: Contact, voucher: Signed[Voucher] | None) -> Acknowledgement:
        await self._admit(miner)
        if voucher is not None:
            counts = voucher.signed_by(self.node.address, self.node.domain)
            if counts.lease != self.lease.id or counts.is_final:
                raise PeerError("the voucher is not a running one for this lease")
            await self.auditor.honour(voucher)
        self.unsure_until = -math.inf
        self.signal.notify()
        probed = None if voucher else await self.bench.probe()
        return Acknowledgement(probed=probed, memory=self.node.workers.memory, report=self.report)

    async def try_task(self, order: Order) -> str | None:
        """Return why a task that its miner refused cannot be run here either, if it cannot.

        Nobody pays for the run, so each lease gets one. A live lease goes on after a bad call, so
        it gets as many as its miner allows, for as long as they are indeed bad.
        """
        assignment = order.assignment.message
        async with self._trying:
            if assignment.task not in self._tried:
                self.worklog.validate_order(order)
                if self.spec.traits.is_live:
                    may_try = len(self._tried) < MAX_REJECTIONS and all(self._tried.values())
                else:
                    may_try = not self._tried and assignment.state == FRESH_STATE
                if not (may_try and self.pays_enough):
                    raise PeerError("a verifier tries one task of a paying lease, from no state")
                self._tried[assignment.task] = None
                await self.bench.open_state(assignment.state)
                try:
                    await self.bench.replay(order)
                except TaskError as error:
                    self._tried[assignment.task] = str(error)[:2000]
        return self._tried[assignment.task]

    async def deliver(self, miner: Contact, delivery: Delivery) -> None:
        await self._admit(miner)
        if delivery.number < len(self.worklog):
            return
        if self.is_sealed or self.auditor.has_failed:
            raise PeerError("the lease takes no more results")
        await self.accept(delivery, miner)

    async def accept(self, delivery: Delivery, source: Contact) -> None:
        """A result counts once its output is here, where the poster can get it."""
        async with self._accepting:
            self.worklog.validate_delivery(delivery)
            # A cheat could name a blob that its audit needs, and drip it. A retry resumes.
            with trio.move_on_after(seconds := self.spec.quiet_seconds // 2) as fetching:
                await self.blobs.fetch(delivery.result.message.output, [source], "updates")
            if fetching.cancelled_caught:
                raise PeerError(f"the output took over {seconds} s to fetch")
            with trio.CancelScope(shield=True):
                await blocking(self.node.books.store_delivery, delivery)
                self.worklog.append(delivery)
            self.blobs.remember(delivery.order.task)
            self.blobs.access.shared.add(delivery.result.message.output)
        self.signal.notify()

    async def collect(self, number: int, *, passed: bool) -> Signed[Result]:
        def is_there() -> bool:
            return number < (self.auditor.passed if passed else len(self.worklog))

        with trio.move_on_after(self.spec.task_seconds):
            await self.signal.until(lambda: is_there() or self.auditor.has_failed)
        if self.auditor.has_failed:
            raise PeerError("the lease has failed its audit")
        if not is_there():
            raise PeerError("the result has not arrived")
        return self.worklog.deliveries[number].result

    async def judge(self, accuser: str, evidence: Sequence[Delivery]) -> Conviction | None:
        """A look-back is dear, so each member of the committee may ask for one."""
        async with self._judging:
            if accuser not in self._judged:
                chain = Worklog(self.lease, self.spec, self.node.domain)
                for delivery in evidence:
                    await trio.lowlevel.checkpoint()
                    validate_evidence(chain, delivery)
                    chain.append(delivery)
                    self.blobs.remember(delivery.order.task)
                self._judged[accuser] = await self.auditor.judge(evidence)
                self.signal.notify()
        return self._judged[accuser]

    def end(self) -> None:
        self.is_ending = True
        self.signal.notify()

    def close(self) -> None:
        self.auditor.stop()
        self.bench.close()
        self.blobs.forget(self.worklog.deliveries)
        self.computer.peer_sizes.forget(self.lease.id)
        self.signal.notify()

    async def audit(self) -> None:
        """Runs until cancelled."""
        while True:
            await self.signal.until(lambda: self.auditor.is_behind)
            await self._advance()
            self.signal.notify()

    async def _advance(self) -> None:
        """Inputs that nobody serves are the miner's loss in the end. Our own faults never are."""
        passed, since = -1, 0.0
        for pause in backing_off(4 * self.node.network.timing.poll):
            try:
                await self.auditor.advance()
                return
            except TensorbidError as error:
                if passed != self.auditor.passed:
                    passed, since = self.auditor.passed, trio.current_time()
                    log.warning("Cannot check lease %.10s yet: %s", self.lease.id, error)
                    if isinstance(error, OutOfMemoryError):
                        log.warning("Raise limits.memory, or its miner will go unpaid.")
                is_overdue = trio.current_time() - since > self.spec.quiet_seconds
                if is_overdue and isinstance(error, PeerError):
                    self.auditor.stop()
                    return
            await trio.sleep(pause)

    async def _admit(self, miner: Contact) -> None:
        if miner.address != self.lease.bid.miner:
            raise PeerError("the lease is another miner's")
        if not self.pays_enough:
            raise PeerError("the job's fee is below the network's")
        if missing := self.spec.lacking(self.node.workers.kinds):
            raise PeerError(f"this verifier does not offer {' or '.join(missing)}")
        if self.spec.replay_memory > self.node.workers.memory:
            needed = show_memory(self.spec.replay_memory)
            raise PeerError(f"its replays need {needed}, which is over this verifier's memory")
        self.node.network.timing.validate_task(self.spec.task_seconds)
        await self.bench.worker()
