"""Finds the part of a coordinator's journal that the chain and the committee bear out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from market.base.blobs import digest_of
from market.base.errors import PeerError, TaskError
from market.base.record import Digest
from market.compute.batch.groups import group_task, unpack_outcomes
from market.compute.batch.work import read_work
from market.compute.training.checkpoint import bound_of, pool
from market.compute.training.plan import Training, merge_step
from market.protocol.confirming import next_step
from market.protocol.coordinator_wire import HeldResults
from market.protocol.hand_off import UnconfirmedError, validate_claims, validate_contribution
from market.protocol.lease import Lease
from market.protocol.messages import FRESH_STATE
from market.protocol.task import UPGRADE
from market.protocol.training_rounds import Round
from node.blobs.store import BlobStore
from node.poster.batch.output import answer_in
from node.poster.batch.plan import BatchPlan, Finished
from node.poster.handoff.contents import Line, contributions_in
from node.poster.output.verify import merge_round, round_signers
from node.poster.records.folder import JobFolder
from node.poster.records.sealing import JobHistory
from node.poster.training.output import TrainingHistory
from node.poster.training.run import TrainingPlan

L = TypeVar("L", Round, Finished)


class Checked(NamedTuple):
    lines: Sequence[Line]
    done: int
    """The lines hold this many rounds, or confirm this many inputs."""
    fault: str | None
    """This says what is wrong with the first line that was left out."""
    bounded: int = 0
    """The merges clipped or left out this many updates, which nobody can tell was right."""


@dataclass(frozen=True)
class JournalChecker:
    """This checks the lines of a coordinator's journal. Every method blocks."""

    folder: JobFolder
    leases: Mapping[Digest, Lease]
    """The chain shows these for the job."""
    others: Mapping[Digest, Sequence[HeldResults | None]]
    """For each lease, this has what each verifier but the coordinator holds."""

    def check(self, lines: Sequence[Line]) -> Checked:
        """Return the sound lines, or raise `UnconfirmedError` if too few verifiers answer."""
        record, store = self.folder.record(), BlobStore(self.folder.blobs)
        history = JobHistory(**JobHistory.fields_of(record))
        if not record.rounds:
            return self._check_batch([x for x in lines if isinstance(x, Finished)], history, store)
        first = self.folder.plan(TrainingPlan).prepared.checkpoint
        rounds = tuple(line for line in lines if isinstance(line, Round))
        merging = _Merging(first, rounds, history, store)
        sound, fault = self._sift(enumerate(rounds, start=1), merging.add)
        # The job would otherwise merge every round again.
        store.write(merging.checkpoint)
        return Checked(sound, len(sound), fault, merging.bounded)

    def _check_batch(self, lines: list[Finished], history: JobHistory, store: BlobStore) -> Checked:
        plan = self.folder.plan(BatchPlan)
        work = read_work(history.spec.kind, store.read(history.spec.work))

        def check(line: Finished) -> None:
            if not 0 <= line.group < len(plan.groups):
                raise PeerError("the job has no such group")
            group = plan.groups[line.group]
            for claim in line.claims:
                history.signer_of(claim.contribution.delivery)
                task = claim.contribution.delivery.order.task
                if task != group_task(group.blob, len(group.inputs), task.upcoming):
                    raise PeerError("an output is another input's")
                output = store.read(claim.contribution.output)
                unpack_outcomes(output, work, task.units)
                if claim.answer != answer_in(output, work, task.units):
                    raise PeerError("an answer is not its output's")
            validate_claims(plan.confirm, line.claims, self.leases, self.others, history.domain)

        latest = {line.group: (number, line) for number, line in enumerate(lines, start=1)}
        sound, fault = self._sift(latest.values(), check)
        confirmed = (line for line in sound if next_step(plan.confirm, line.claims) is None)
        return Checked(sound, sum(len(plan.groups[x.group].inputs) for x in confirmed), fault)

    def _sift(
        self, lines: Iterable[tuple[int, L]], check: Callable[[L], None]
    ) -> tuple[list[L], str | None]:
        """Return the lines that pass `check`, and the first fault.

        Training stops at a faulty round, since each builds on those before it. A batch job's lines
        are independent, so only the faulty ones are left out.
        """
        sound, faults, domain = [], [], self.folder.record().network.domain
        for number, line in lines:
            try:
                for each in contributions_in(line):
                    lease = each.delivery.result.message.lease
                    others = self.others.get(lease, ())
                    validate_contribution(each, self.leases.get(lease), others, domain)
                check(line)
                sound.append(line)
            except UnconfirmedError:
                raise
            except (PeerError, TaskError) as error:
                faults.append(f"in line {number} of its journal, {str(error).rstrip('.')}")
                if isinstance(line, Round):
                    break
        return sound, next(iter(faults), None)


class _Merging:
    def __init__(
        self, first: Digest, rounds: tuple[Round, ...], history: JobHistory, store: BlobStore
    ) -> None:
        self.checkpoint = store.read(first)
        self.bounded = 0
        self._history = TrainingHistory(
            **dict(history), first_checkpoint=first, rounds=rounds, files={}, model=""
        )
        self._training = Training.decode(store.read(history.spec.work))
        self._store = store
        self._states = [FRESH_STATE] * self._training.shards
        self._index = 0

    def add(self, merged: Round) -> None:
        training, index, base = self._training, self._index, digest_of(self.checkpoint)
        if index >= len(training.rounds):
            raise PeerError("the job has no such round")
        round_signers(self._history, training, index, base, merged)
        deliveries = [each.delivery for each in merged.contributions]
        for delivery, state in zip(deliveries, self._states, strict=True):
            # A miner would honestly run another program, or carry what another task left.
            if UPGRADE in delivery.order.task.parameters:
                raise PeerError("an update is from another program")
            if delivery.order.assignment.message.state not in (state, FRESH_STATE):
                raise PeerError("an update starts from a state that no earlier round left")
        checkpoint = merge_round(training, index, self.checkpoint, merged, self._store.read)
        if (merged.recipe.base, merged.recipe.target) != (base, digest_of(checkpoint)):
            raise PeerError("merging the updates gives other weights")
        bound = bound_of(training, merged.recipe.step)
        if training.merge.is_pooled and merged.recipe.step.parts[0] not in self._store:
            # Only the coordinator had the mean, and going back to an earlier round needs it.
            units = [delivery.order.task.units for delivery in deliveries]
            step = merge_step(index, [each.output for each in merged.contributions], units, bound)
            self._store.write(pool(training, step, self._store.read))
        self.bounded += len(bound.shards)
        self.checkpoint, self._index = checkpoint, index + 1
        self._states = [delivery.result.message.state for delivery in deliveries]
