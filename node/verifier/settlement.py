"""How a committee ends a lease on chain: with a final voucher, or with a slash."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

import trio

from ledger.auditor import Conviction
from market.base.errors import PeerError, TensorbidError
from market.protocol.lease import Delivery, agreeing_finals, common_count
from market.protocol.messages import Verdict, Voucher
from market.protocol.signing import Signed
from market.protocol.wire import (
    ACCUSE,
    EXCHANGE,
    RELEASE,
    Accusation,
    Holdings,
    Introduction,
    Release,
)
from node.net.host import Contact
from node.system.waiting import backing_off
from node.verifier.hearing import hear_caller
from node.verifier.lease import VerifierLeaseDriver

log = logging.getLogger(__name__)

_POLLS_BETWEEN_SUBMITTERS = 5


class Settlement:
    def __init__(self, case: VerifierLeaseDriver) -> None:
        self.final: Signed[Voucher] | None = None
        self._case = case
        self._node = case.node
        self._lease = case.lease
        self._others = case.node.committee(case.lease.terms)
        self._poll = case.node.network.timing.poll
        self._shown: dict[str, Holdings | None] = {}
        """Each member's latest answer. None if it gave none."""
        self._finals: dict[str, Signed[Voucher]] = {}
        self._seconded: set[str] = set()

    @property
    def holdings(self) -> Holdings:
        case = self._case
        return Holdings(
            deliveries=tuple(case.worklog.deliveries),
            passed=case.auditor.passed,
            is_sealed=case.is_sealed,
            final=self.final,
        )

    async def run(self) -> None:
        """Runs until cancelled, which is when the chain shows the lease closed."""
        case = self._case
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._finish)
            await case.signal.until(lambda: case.auditor.conviction)
            nursery.cancel_scope.cancel()
        assert case.auditor.conviction is not None
        await self._slash(case.auditor.conviction)

    async def _finish(self) -> None:
        case = self._case
        await self._wait_for_end()
        is_released = await self._release_miner()
        case.is_sealed = True
        async with trio.open_nursery() as nursery:
            for member in self._others:
                nursery.start_soon(self._keep_exchanging, member)
            await case.signal.until(self._has_heard_enough)
            if not is_released:
                # The miner may be working on with the others, and a final voucher is never void.
                await self._wait_until_quiet(lambda: all(h.is_sealed for h in self._answers()))
            with trio.move_on_after(case.spec.task_seconds):
                await case.signal.until(lambda: not any(map(_is_checking, self._answers())))
            await hear_caller(case)
            while True:
                await self._second_stalled_checks()
                await case.signal.until(lambda: not case.auditor.is_behind)
                await self._sign_final()
                await self._close_if_agreed()
                with trio.move_on_after(self._poll):
                    await case.signal.changed()

    async def _wait_for_end(self) -> None:
        await self._wait_until_quiet(lambda: self._case.is_ending or self._case.auditor.has_failed)

    async def _wait_until_quiet(self, or_until: Callable[[], bool]) -> None:
        case, watch = self._case, self._node.watch
        tasks, since = len(case.worklog), trio.current_time()
        while not or_until() and watch.now() <= self._lease.terms.deadline:
            if len(case.worklog) > tasks:
                tasks, since = len(case.worklog), trio.current_time()
            if trio.current_time() - since > case.spec.quiet_seconds:
                log.info("Lease %.10s has gone quiet.", self._lease.id)
                return
            with trio.move_on_after(4 * self._poll):
                await case.signal.changed()

    async def _release_miner(self) -> bool:
        """Return whether the miner said that it is done, with all its results here.

        It is asked for as long as results keep coming, and while it may hold a voucher that this
        verifier has lost, since a final voucher voids any higher one.
        """
        case = self._case
        while True:
            tasks = len(case.worklog)
            if await self._ask_for_release():
                case.unsure_until = -math.inf
                return True
            if len(case.worklog) == tasks and trio.current_time() > case.unsure_until:
                return False
            await trio.sleep(self._poll)

    async def _ask_for_release(self) -> bool:
        """A task under way gets its full time."""
        case, seconds = self._case, self._case.spec.task_seconds
        with trio.move_on_after(seconds):
            while not case.auditor.has_failed:
                try:
                    if miner := case.bench.miner:
                        request = Release(lease=self._lease.id, tasks=len(case.worklog))
                        await self._node.peers.call(miner, RELEASE, request, seconds)
                        return True
                except PeerError as error:
                    log.debug("The miner of lease %.10s: %s", self._lease.id, error)
                await trio.sleep(2 * self._poll)
        return False

    def _answers(self) -> list[Holdings]:
        return [holdings for holdings in self._shown.values() if holdings is not None]

    def _has_heard_enough(self) -> bool:
        """All were asked, and enough answered to have shown every result that a threshold holds."""
        needed = len(self._lease.terms.committee) - self._lease.terms.threshold
        return len(self._shown) == len(self._others) and len(self._answers()) >= needed

    async def _second_stalled_checks(self) -> None:
        """Replay the task that a member is stuck on or stopped at, once for each member.

        A cheat sees who asks for its state. It must not be able to stall that one member and close
        the lease with the rest.
        """
        for member, holdings in list(self._shown.items()):
            is_short = holdings and holdings.passed < len(holdings.deliveries)
            if holdings and is_short and member not in self._seconded:
                self._seconded.add(member)
                self._case.auditor.insist(holdings.passed)
                self._case.signal.notify()

    async def _keep_exchanging(self, member: Contact) -> None:
        case = self._case
        introduction = Introduction(lease=self._lease.id, posting=case.blobs.posting)
        for pause in backing_off(self._poll):
            try:
                holdings = await self._node.peers.call(member, EXCHANGE, introduction)
                await self._absorb(member, holdings.deliveries)
                if holdings.final is not None:
                    holdings.final.signed_by(member.address, self._node.domain)
                    self._finals[member.address] = holdings.final
                self._shown[member.address] = holdings
            except TensorbidError as error:
                log.debug("Exchange with %s: %s", member.address, error)
                self._shown.setdefault(member.address, None)
            case.signal.notify()
            await trio.sleep(pause)

    async def _absorb(self, member: Contact, theirs: Sequence[Delivery]) -> None:
        case = self._case
        ours = case.worklog.deliveries
        if any(a.result.message != b.result.message for a, b in zip(ours, theirs, strict=False)):
            # The miner signed two histories, and at most one of them can be right.
            await case.judge(member.address, theirs) or await case.judge(self._node.address, ours)
            return
        for delivery in theirs:
            if delivery.number >= len(ours):
                await case.accept(delivery, member)

    async def _sign_final(self) -> None:
        """Again whenever the counts change. Any threshold on one count may close the lease."""
        case, signed = self._case, self.final.message if self.final else None
        # A count from before a member had all the results says nothing about them.
        finals = [final.message for final in self._finals.values()]
        others = [final.earned for final in finals if final.judged == case.worklog.units]
        earned = common_count(case.auditor.earned, others, self._lease.terms)
        if signed is None or (signed.earned, signed.judged) != (earned, case.worklog.units):
            self.final = await case.auditor.final_voucher(earned) or self.final

    async def _close_if_agreed(self) -> None:
        """Only for a fee. Else a stranger could spend the committee's gas on empty leases."""
        if self.final is None or not self.final.message.judged or not self._case.pays_enough:
            return
        finals = {**self._finals, self._node.address: self.final}
        agreed = agreeing_finals(finals, self._lease.terms.threshold)
        if self._node.address in agreed:
            await self._submit(partial(self._node.account.redeem, self._lease, agreed))

    async def _slash(self, conviction: Conviction) -> None:
        bad, miner = conviction.bad, self._lease.bid.miner
        log.warning("Task %d of lease %.10s by %s is false.", bad.number, self._lease.id, miner)
        verdicts = {self._node.address: conviction.verdict}
        async with trio.open_nursery() as nursery:
            for member in self._others:
                nursery.start_soon(self._accuse, member, conviction, verdicts)
            await self._case.signal.until(lambda: len(verdicts) >= self._lease.terms.threshold)
            slash = self._node.account.slash
            await self._submit(partial(slash, self._lease, bad.result, dict(verdicts)))

    async def _accuse(
        self, member: Contact, conviction: Conviction, verdicts: dict[str, Signed[Verdict]]
    ) -> None:
        case, ours = self._case, conviction.verdict.message
        accusation = Accusation(
            lease=self._lease.id, posting=case.blobs.posting, evidence=conviction.evidence
        )
        for pause in backing_off(self._poll):
            try:
                signed = await self._node.peers.call(
                    member, ACCUSE, accusation, case.spec.quiet_seconds
                )
                theirs = signed.signed_by(member.address, self._node.domain)
            except PeerError as error:
                log.debug("Accusation to %s: %s", member.address, error)
                await trio.sleep(pause)
                continue
            if theirs == ours:
                verdicts[member.address] = signed
                case.signal.notify()
            return

    async def _submit(self, transact: Callable[[], object]) -> None:
        """Runs until cancelled. Members take turns, so that only one of them pays the gas."""
        committee = self._lease.terms.committee
        turn = (committee.index(self._node.address) + int(self._lease.id, 16)) % len(committee)
        blocks = 2 * self._node.watch.block_seconds
        await trio.sleep(turn * (_POLLS_BETWEEN_SUBMITTERS * self._poll + blocks))
        for pause in backing_off(self._poll):
            await self._node.settle(self._lease, transact)
            await trio.sleep(pause)


def _is_checking(holdings: Holdings) -> bool:
    return holdings.passed < len(holdings.deliveries) and holdings.final is None
