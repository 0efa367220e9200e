"""One verifier's judgement of one lease: sample, replay bit for bit, sign vouchers and verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import trio
from eth_account.signers.local import LocalAccount

from ledger.books import Books
from ledger.keys import derive_secret
from market.base.errors import OutOfMemoryError, PeerError, TaskError, WorkerError
from market.base.record import Digest
from market.protocol.arithmetic import INEXACT
from market.protocol.attestation import attestation, is_attestation
from market.protocol.lease import Delivery, Order, Worklog, units_of
from market.protocol.messages import FRESH_STATE, Result, Verdict, Voucher
from market.protocol.sampling import Sampler
from market.protocol.signing import Signed, sign

_MAX_FALSE_ALARMS = 3
"""After these, a job's honest outputs are known to look odd, and the fee cannot pay for more."""


class Replayer(Protocol):
    """Where the auditor computes.

    `PeerError` means that a blob cannot be had right now, and `WorkerError` that the worker failed.
    A miner can cause that too, with an output or a state that is forged for it.
    """

    async def looks_odd(self, delivery: Delivery) -> bool:
        """The cheap screens. Raises `TaskError` if no honest run could have given the output."""

    async def open_state(self, state: Digest) -> None:
        """Get a carried state that the miner committed to."""

    async def replay(self, order: Order, *, afresh: bool = False) -> Result:
        """Run a task whose carried state is at hand. Raises `TaskError` if it cannot be run.

        With `afresh`, it runs in a new process that shares no memory with any earlier replay.
        """

    async def is_near(self, delivery: Delivery, replayed: Result) -> bool:
        """Whether other arithmetic could explain the distance between the two outputs."""


@dataclass(frozen=True)
class Conviction:
    evidence: tuple[Delivery, ...]
    """All of the lease's deliveries. The verdict's counts follow from them, so members agree."""
    bad: Delivery
    """The first of them that is false."""
    verdict: Signed[Verdict]


@dataclass(frozen=True)
class _Fault:
    number: int
    replayed: Result | None
    """None if the task cannot be run at all."""


class Auditor:
    def __init__(self, log: Worklog, key: LocalAccount, books: Books, bench: Replayer) -> None:
        """Carries on from what the books hold. Blocks."""
        self.log = log
        self.voucher = books.vouchers(log.lease.id, final=False).get(key.address)
        self.conviction: Conviction | None = None
        self.replayed = {audit.number for audit in books.audits(log.lease.id)}
        self.passed = 0
        """How many of the lease's first tasks have no check pending or failed."""
        self.stopped = False
        """A task could be neither passed nor convicted, so nothing from it on is paid."""
        self._key = key
        self._books = books
        self._bench = bench
        self._sampler = Sampler(derive_secret(key, "sampling"), log.spec.coverage)
        self._selected: list[bool] = []
        self._insisted: list[int] = []
        self._false_alarms = 0
        self._anchor = 0
        """The task whose starting state this verifier computed itself, most recently."""
        self._lock = trio.Lock()
        self.earned = 0
        while self.passed < len(log) and self.earned < self._vouched:
            self.earned += log.deliveries[self.passed].order.task.units
            self.passed += 1

    @property
    def has_failed(self) -> bool:
        return self.stopped or self.conviction is not None

    @property
    def is_behind(self) -> bool:
        return (self.passed < len(self.log) or bool(self._insisted)) and not self.has_failed

    @property
    def needed_state(self) -> Digest | None:
        """The one carried state worth keeping between checks."""
        return self.log.deliveries[self._anchor - 1].result.message.state if self._anchor else None

    @property
    def _vouched(self) -> int:
        return self.voucher.message.earned if self.voucher else 0

    async def honour(self, voucher: Signed[Voucher]) -> None:
        """Stand by a running voucher that this verifier signed and has since lost."""
        if voucher.message.earned > self._vouched:
            self.voucher = voucher
            await trio.to_thread.run_sync(self._books.store_voucher, self._key.address, voucher)

    async def advance(self) -> None:
        """Judge the tasks that have arrived. After an error, a later call goes on from there."""
        async with self._lock:
            while self.is_behind:
                if self.passed < len(self.log):
                    await self._judge_next()
                    continue
                if self._insisted[0] not in self.replayed:
                    await self._check(self._insisted[0], trusts_state=True)
                del self._insisted[0]

    async def judge(self, evidence: Sequence[Delivery]) -> Conviction | None:
        """Replay a validated chain that the miner signed, whatever it sent this verifier."""
        async with self._lock:
            if self.conviction is not None and self.conviction.evidence == tuple(evidence):
                return self.conviction
            fault = await self._replay(evidence, 0)
            return await self._convict(evidence, fault) if fault else None

    def count_shared(self, evidence: Sequence[Delivery]) -> int:
        """Count the first tasks of a validated chain on which this verifier's log says the same."""
        for ours, theirs in zip(self.log.deliveries, evidence, strict=False):
            if self._restated(ours.result.message, ours.order, theirs) != theirs.result.message:
                return ours.number
        return min(len(self.log), len(evidence))

    async def hear(self, evidence: Sequence[Delivery]) -> None:
        """Replay what the miner signed for its caller, where that is not what it delivered here.

        Evidence that cannot be run is ignored, since the caller chose it.
        """
        async with self._lock:
            first = self.count_shared(evidence)
            if first == len(evidence) or self.conviction is not None:
                return
            if fault := await self._find_fault(evidence, first, trusts_state=True):
                await self._convict(evidence, fault)
            elif first < len(self.log):
                # The caller was told the truth, so this verifier may not have been.
                await self._check(first, trusts_state=True)

    def insist(self, number: int) -> None:
        """Have `advance` replay a task that the sample did not choose."""
        if number < len(self.log):
            self._insisted.append(number)

    def stop(self) -> None:
        """Give up on the checks that are pending. Their tasks go unpaid."""
        self.stopped = True

    async def final_voucher(self, at_most: int | None = None) -> Signed[Voucher] | None:
        """None while a check is pending, and for a cheat. The fee covers unpaid tasks too."""
        async with self._lock:
            if self.is_behind or self.conviction is not None:
                return None
            if self.voucher and self.log.units < self._vouched:
                return await self._vouch(self._vouched, self.voucher.message.judged, final=True)
            earned = self.earned if at_most is None else min(self.earned, at_most)
            return await self._vouch(earned, self.log.units, final=True)

    async def _judge_next(self) -> None:
        delivery = self.log.deliveries[self.passed]
        earned = self.earned + delivery.order.task.units
        if earned > self._vouched:
            is_suspect = await self._is_suspect(delivery)
            if is_suspect or self._selects(delivery.number):
                # A forged state could make an odd output replay true.
                await self._check(delivery.number, trusts_state=not is_suspect)
            if self.has_failed:
                return
            self._false_alarms += is_suspect
        # `honour` may have raised the voucher during the check, or may while this one is stored.
        if earned > self._vouched:
            voucher = await self._vouch(earned, earned, final=False)
            self.voucher = voucher if earned > self._vouched else self.voucher
        self.passed, self.earned = self.passed + 1, earned

    async def _is_suspect(self, delivery: Delivery) -> bool:
        try:
            return await self._bench.looks_odd(delivery) and self._false_alarms < _MAX_FALSE_ALARMS
        except (TaskError, WorkerError):
            return True

    async def _check(self, number: int, *, trusts_state: bool) -> None:
        chain = self.log.deliveries[: number + 1]
        fault = await self._find_fault(chain, number, trusts_state=trusts_state)
        if fault is None:
            self._anchor = len(chain)
        elif fault.replayed is None:
            self._withhold_from(fault.number)
        else:
            await self._convict(self.log.deliveries, fault)

    async def _find_fault(
        self, chain: Sequence[Delivery], number: int, *, trusts_state: bool
    ) -> _Fault | None:
        """Replay the chain from task `number` on. If that differs, return its first bad task."""
        own = self._anchor if self._anchor <= number else 0
        # Failing that, replay from our own last state: a miner that lost power must still be paid,
        # and one that hides must still be caught.
        start = number if trusts_state and await self._opens(chain[number]) else own
        # Look back for the first bad task, trusting no state that the miner has shown. Even our own
        # last one may have grown from a forged one.
        return None if await self._agrees(chain, start, own) else await self._replay(chain, 0)

    async def _agrees(self, chain: Sequence[Delivery], *starts: int) -> bool:
        """From the first of `starts` whose state the worker survives. 0 is left to a look-back."""
        for start in filter(None, starts):
            try:
                return await self._replay(chain, start) is None
            except WorkerError:
                if not _has_state(chain[start]):
                    raise
        return False

    async def _opens(self, delivery: Delivery) -> bool:
        try:
            await self._bench.open_state(delivery.order.assignment.message.state)
        except PeerError:
            return False
        return True

    def _withhold_from(self, number: int) -> None:
        self.stopped = True
        self.passed, self.earned = number, units_of(self.log.deliveries[:number])

    async def _replay(self, chain: Sequence[Delivery], start: int) -> _Fault | None:
        for delivery in chain[start:]:
            replayed = await self._replay_one(delivery)
            if replayed != delivery.result.message:
                return _Fault(delivery.number, replayed)
        return None

    async def _replay_one(self, delivery: Delivery, *, afresh: bool = False) -> Result | None:
        try:
            replayed = await self._bench.replay(delivery.order, afresh=afresh)
        except TaskError:
            return None
        replayed = self._restated(replayed, delivery.order, delivery)
        await trio.to_thread.run_sync(self._books.store_audit, delivery, replayed)
        self.replayed.add(delivery.number)
        return replayed

    def _restated(self, result: Result, order: Order, like: Delivery) -> Result:
        """Return the `result` of `order` as an attestation if `like` is one, to compare the two."""
        domain = self.log.domain
        return attestation(order, result.output, domain) if is_attestation(like, domain) else result

    async def _convict(self, chain: Sequence[Delivery], fault: _Fault) -> Conviction | None:
        """Convict only if a replay in a fresh process, with another heap, gives the same bits.

        Otherwise the job or this machine is at fault, and the miner keeps its bond and its pay.
        """
        replayed = fault.replayed
        if replayed is None or await self._replay_one(chain[fault.number], afresh=True) != replayed:
            return None
        evidence = tuple(chain)
        verdict = Verdict(
            lease=replayed.lease,
            assignment=replayed.assignment,
            output=replayed.output,
            state=replayed.state,
            earned=units_of(evidence[: fault.number]),
            judged=units_of(evidence),
        )
        signed = sign(verdict, self._key, self.log.domain)
        conviction = Conviction(evidence, evidence[fault.number], signed)
        self.conviction = self.conviction or conviction
        return conviction

    def _selects(self, number: int) -> bool:
        for delivery in self.log.deliveries[len(self._selected) : number + 1]:
            self._selected.append(self._sampler.selects(delivery.result.message.assignment))
        return self._selected[number]

    async def _vouch(self, earned: int, judged: int, *, final: bool) -> Signed[Voucher]:
        counts = Voucher(lease=self.log.lease.id, earned=earned, judged=judged, is_final=final)
        voucher = sign(counts, self._key, self.log.domain)
        await trio.to_thread.run_sync(self._books.store_voucher, self._key.address, voucher)
        return voucher


class InexactAuditor(Auditor):
    """Compares by distance and never convicts. With no states of its own, it cannot look back."""

    async def judge(self, evidence: Sequence[Delivery]) -> Conviction | None:
        return None

    async def hear(self, evidence: Sequence[Delivery]) -> None:
        pass

    async def _check(self, number: int, *, trusts_state: bool) -> None:
        if not await self._holds(number):
            self._withhold_from(await self._first_to_fail(number))

    async def _holds(self, number: int) -> bool:
        delivery = self.log.deliveries[number]
        await self._bench.open_state(delivery.order.assignment.message.state)
        replayed = None
        try:
            replayed = await self._replay_one(delivery)
            return replayed is not None and await self._bench.is_near(delivery, replayed)
        except TaskError:
            return False
        except OutOfMemoryError:
            # Unless the worker had read nothing of the miner's.
            if replayed is None and not _has_state(delivery):
                raise
            return False

    async def _first_to_fail(self, failed: int) -> int:
        return failed


class ContainerAuditor(InexactAuditor):
    """Nothing makes a container repeat itself. It carries no state, so this one can look back."""

    async def _first_to_fail(self, failed: int) -> int:
        for number in range(failed):
            if not await self._holds(number):
                return number
        return failed


def _has_state(delivery: Delivery) -> bool:
    return delivery.order.assignment.message.state != FRESH_STATE


def choose_auditor(log: Worklog) -> type[Auditor]:
    """By the job's kind first, so that no bid can put a container's miner at risk."""
    if not log.spec.traits.repeats_itself:
        return ContainerAuditor
    return InexactAuditor if log.lease.bid.arithmetic == INEXACT else Auditor
