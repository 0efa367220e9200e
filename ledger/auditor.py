"""One verifier's replays of one lease: which tasks it samples, and whether they are true.

It decides nothing about money, and waits only for its `Replayer`. The verifier's state machine
gives it one thing to do at a time, and turns what it finds into vouchers and verdicts.
"""

from typing import Protocol

from eth_account.signers.local import LocalAccount

from ledger.keys import derive_secret
from market.base.errors import OutOfMemoryError, PeerError, TaskError, WorkerError
from market.base.record import Digest
from market.protocol.arithmetic import INEXACT
from market.protocol.attestation import count_shared, restated
from market.protocol.lease import Chain, Delivery, Order, Worklog
from market.protocol.messages import FRESH_STATE, Result
from market.protocol.proofs import is_owed, make_result
from market.protocol.sampling import Sampler
from market.protocol.task import Computed
from market.protocol.verifier_lease import Check, Fault

_MAX_FALSE_ALARMS = 3
"""After these, a job's honest outputs are known to look odd, and the fee cannot pay for more."""


class Replayer(Protocol):
    """Where the auditor computes.

    `PeerError` means that a blob cannot be had right now, and `WorkerError` that the worker failed.
    A miner can cause that too, with an output or a state that is forged for it.
    """

    async def looks_odd(self, delivery: Delivery) -> bool:
        """Run the cheap screens. Raise `TaskError` if no honest run could have given the output."""

    async def open_state(self, state: Digest) -> None:
        """Get a carried state that the miner committed to."""

    async def replay(self, order: Order, *, afresh: bool = False) -> Computed:
        """Run a task whose carried state is at hand. Raise `TaskError` if it cannot be run.

        With `afresh`, it runs in a new process that shares no memory with any earlier replay.
        """

    async def is_near(self, delivery: Delivery, replayed: Result) -> bool:
        """Return whether other arithmetic could explain the distance between the two outputs."""

    async def record(self, delivery: Delivery, replayed: Result, secret: Digest) -> None:
        """Put a replay in the books."""


class Auditor:
    def __init__(
        self, log: Worklog, key: LocalAccount, replayer: Replayer, secrets: dict[Digest, Digest]
    ) -> None:
        """`secrets` has what each replay in the books yielded, by its assignment."""
        self.secrets = secrets
        self.replayed = {d.number for d in log.deliveries if d.result.message.assignment in secrets}
        self._coverage = log.spec.coverage
        self.needed_state: Digest | None = None
        """The one carried state that is worth keeping between checks."""
        self._replayer = replayer
        self._domain = log.domain
        self._sampler = Sampler(derive_secret(key, "sampling"), log.spec.coverage)
        self._selected: list[bool] = []
        self._false_alarms = 0
        self._anchor = 0
        """The task whose starting state this verifier computed itself, most recently."""

    async def check(self, work: Check) -> Fault | None:
        """Screen a task, and replay it if it is odd or sampled. After an error, ask again."""
        chain = work.log.deliveries[: work.number + 1]
        if work.is_insisted:
            trusts_state = not (work.is_suspect and _has_state(chain[-1]))
            is_done = work.number in self.replayed and trusts_state
            return None if is_done else await self._check_last(chain, trusts_state=trusts_state)
        is_suspect, fault = await self._is_suspect(chain[-1]), None
        if is_suspect or self._selects(chain):
            # A forged state could make an odd output replay true.
            fault = await self._check_last(chain, trusts_state=not is_suspect)
        self._false_alarms += is_suspect
        return fault

    async def judge(self, evidence: Chain) -> Fault | None:
        """Replay a validated chain that the miner signed, whatever it sent this verifier."""
        fault = await self._confirm(evidence, await self._replay(evidence, 0))
        return fault and fault._replace(evidence=evidence)

    async def hear(self, log: Worklog, evidence: Chain) -> Fault | None:
        """Replay what the miner signed for its caller, where that is not what it delivered here.

        Evidence that cannot be run is ignored, since the caller chose it.
        """
        first = count_shared(log, evidence)
        if first == len(evidence):
            return None
        if fault := await self._find_fault(evidence, first, trusts_state=True):
            fault = await self._confirm(evidence, fault)
            return fault and fault._replace(evidence=evidence)
        if first == len(log):
            return None
        # The caller was told the truth, so this verifier may not have been.
        return await self._check_last(log.deliveries[: first + 1], trusts_state=True)

    async def _is_suspect(self, delivery: Delivery) -> bool:
        try:
            is_odd = await self._replayer.looks_odd(delivery)
        except (TaskError, WorkerError):
            return True
        return is_odd and self._false_alarms < _MAX_FALSE_ALARMS

    def _selects(self, chain: Chain) -> bool:
        for delivery in chain[len(self._selected) :]:
            self._selected.append(self._sampler.selects(delivery.result.message.assignment))
        number = len(chain) - 1
        return self._selected[number] or is_owed(self.replayed, number, self._coverage)

    async def _check_last(self, chain: Chain, *, trusts_state: bool) -> Fault | None:
        fault = await self._find_fault(chain, len(chain) - 1, trusts_state=trusts_state)
        if fault is None:
            self._anchor, self.needed_state = len(chain), chain[-1].result.message.state
        return await self._confirm(chain, fault) if fault and fault.replayed else fault

    async def _find_fault(self, chain: Chain, number: int, *, trusts_state: bool) -> Fault | None:
        """Replay the chain from task `number` on. If that differs, return its first bad task."""
        own = self._anchor if self._anchor <= number else 0
        # Failing that, replay from our own last state: a miner that lost power must still be paid,
        # and one that hides must still be caught.
        start = number if trusts_state and await self._opens(chain[number]) else own
        # Look back for the first bad task, trusting no state that the miner has shown. Even our own
        # last one may have grown from a forged one.
        return None if await self._agrees(chain, start, own) else await self._replay(chain, 0)

    async def _agrees(self, chain: Chain, *starts: int) -> bool:
        """Replay from the first start whose state the worker survives. 0 is left to a look-back."""
        for start in filter(None, starts):
            try:
                return await self._replay(chain, start) is None
            except WorkerError:
                if not _has_state(chain[start]):
                    raise
        return False

    async def _opens(self, delivery: Delivery) -> bool:
        try:
            await self._replayer.open_state(delivery.order.assignment.message.state)
        except PeerError:
            return False
        return True

    async def _replay(self, chain: Chain, start: int) -> Fault | None:
        for delivery in chain[start:]:
            replayed = await self._replay_one(delivery)
            if replayed != delivery.result.message:
                return Fault(delivery.number, replayed)
        return None

    async def _replay_one(self, delivery: Delivery, *, afresh: bool = False) -> Result | None:
        try:
            computed = await self._replayer.replay(delivery.order, afresh=afresh)
        except TaskError:
            return None
        result = make_result(delivery.order, computed, self._domain)
        replayed = restated(result, delivery.order, delivery, self._domain)
        await self._replayer.record(delivery, replayed, computed.secret)
        self.replayed.add(delivery.number)
        self.secrets[result.assignment] = computed.secret
        return replayed

    async def _confirm(self, chain: Chain, fault: Fault | None) -> Fault | None:
        """Keep a fault only if a replay in a fresh process, with another heap, gives the same bits.

        Otherwise the job or this machine is at fault, and the miner keeps its bond and its pay.
        """
        if fault is None or fault.replayed is None:
            return None
        again = await self._replay_one(chain[fault.number], afresh=True)
        return fault if again == fault.replayed else None


class InexactAuditor(Auditor):
    """This one compares by distance and never convicts. With no states, it cannot look back."""

    async def judge(self, evidence: Chain) -> Fault | None:
        return None

    async def hear(self, log: Worklog, evidence: Chain) -> Fault | None:
        return None

    async def _check_last(self, chain: Chain, *, trusts_state: bool) -> Fault | None:
        is_true = await self._holds(chain[-1])
        return None if is_true else Fault(await self._first_to_fail(chain), None)

    async def _holds(self, delivery: Delivery) -> bool:
        await self._replayer.open_state(delivery.order.assignment.message.state)
        replayed = None
        try:
            replayed = await self._replay_one(delivery)
            return replayed is not None and await self._replayer.is_near(delivery, replayed)
        except TaskError:
            return False
        except OutOfMemoryError:
            # The miner is at fault, unless the worker had read nothing of the miner's.
            if replayed is None and not _has_state(delivery):
                raise
            return False

    async def _first_to_fail(self, chain: Chain) -> int:
        return chain[-1].number


class ContainerAuditor(InexactAuditor):
    """Nothing makes a container repeat itself. It carries no state, so this one can look back."""

    async def _first_to_fail(self, chain: Chain) -> int:
        for delivery in chain[:-1]:
            if not await self._holds(delivery):
                return delivery.number
        return chain[-1].number


def _has_state(delivery: Delivery) -> bool:
    return delivery.order.assignment.message.state != FRESH_STATE


def choose_auditor(log: Worklog) -> type[Auditor]:
    """Choose by the job's kind first, so that no bid can put a container's miner at risk."""
    if not log.spec.traits.repeats_itself:
        return ContainerAuditor
    return InexactAuditor if log.lease.bid.arithmetic == INEXACT else Auditor
