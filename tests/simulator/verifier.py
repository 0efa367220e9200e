"""A verifier: the real machine and the real auditor, a stand-in for its worker, and its lies."""

from ledger.auditor import choose_auditor
from market.base.errors import PeerError, TaskError, TensorbidError, WorkerError
from market.protocol import settlement, verifier_lease, wire
from market.protocol.attestation import count_shared, validate_chain
from market.protocol.closing import Redeem, Slash
from market.protocol.delivering import StoreVoucher
from market.protocol.messages import FRESH_STATE, Voucher
from market.protocol.miner_lease import Probe
from market.protocol.pricing import verifier_fee
from market.protocol.proofs import make_proof
from market.protocol.settlement import VERIFIER_LEASE, Settlement
from market.protocol.verifier_lease import Recollection, validate_caller
from tests.simulator.host import TICK, Process
from tests.simulator.work import PROBED, blob


class Verifier(Process):
    def __init__(self, host):
        super().__init__(host)
        self._recollection = Recollection(self.world.chain.height)
        self._open, self._held, self._met = {}, {}, set()

    def take_up(self, lease):
        self._open[lease.id] = lease
        if (posting := self.disk.posting) is None:
            return
        log, records, world = self.worklog(lease), self.disk.records, self.world
        state = Settlement(
            party=self.party(),
            posting=posting,
            log=log,
            pays_enough=lease.terms.fee >= verifier_fee(world.rate, posting.spec),
            memory=1 << 30,
            voucher=records.get(("vouchers", lease.id), {}).get(self.address),
            takes_results=("finals", lease.id) not in records,
            unsure_until=self._recollection.take_up(lease, posting, self.clock.now),
            since=self.clock.now,
        )
        audit = _Audit(self, log)
        self._held[lease.id] = self.drive(lease, VERIFIER_LEASE, state, audit.carry_out, audit.show)
        self._held[lease.id].tell(TICK)

    def serve(self, caller, method, body, answer):
        if self.lie == "is_mute":
            return
        lease = self.open_lease(body.result.message.lease if method is wire.DELIVER else body.lease)
        validate_caller(caller, lease.terms.poster, lease.bid.miner, *lease.terms.committee)
        if self.disk.posting is None and isinstance(body, wire.Introduction):
            open_leases = [each for each in self._open.values() if self.leases[each.id].is_open]
            self._recollection.note_unknown_job(lease.bid.job, open_leases)
            self.disk.posting = body.posting
            for each in open_leases:
                self.take_up(each)
        if lease.id not in self._held:
            raise PeerError("this verifier has not been shown the job")
        self._met.add((lease.id, caller))
        if self.lie:
            self._held[lease.id].request(
                body, lambda result: answer(self._lie_about(lease, result)), caller, method
            )
        else:
            self._held[lease.id].request(body, answer, caller, method)

    def send(self, send, finish):
        """A verifier knows where a miner is only once that has called."""
        if send.method is wire.RELEASE and not self.has_met(send.request.lease, send.to):
            self.later(0, finish, PeerError("the miner has not said where it is"))
        else:
            super().send(send, finish)

    def has_met(self, lease, miner):
        return (lease, miner) in self._met

    def _lie_about(self, lease, answer):
        if isinstance(answer, TensorbidError):
            return answer
        changes = {}
        if isinstance(answer, wire.Report):
            changes["voucher"] = self._false_voucher(lease, answer.voucher, is_final=False)
            if self.lie == "inflates_its_counts":
                changes |= {"tasks": answer.tasks + 3, "passed": answer.tasks + 3}
        if isinstance(answer, wire.Acknowledgement | wire.Collected):
            changes["report"] = self._lie_about(lease, answer.report)
        if isinstance(answer, wire.Collected) and self.lie == "gives_other_results":
            other = answer.result.message.model_copy(update={"output": blob("other")})
            changes["result"] = self.party().sign(other)
        if isinstance(answer, wire.Finishing):
            changes["final"] = self._false_voucher(lease, answer.final, is_final=True)
        if isinstance(answer, wire.Holdings) and self.lie == "shows_an_empty_log":
            changes |= {"deliveries": (), "passed": 0, "takes_results": False}
        if isinstance(answer, wire.Holdings) and self.lie == "claims_all_the_fees":
            own = (each for each in answer.proofs if each.audit.message.member == self.address)
            changes["proofs"] = tuple(own)
        if isinstance(answer, wire.Holdings) and self.lie == "copies_a_proof":
            changes["proofs"] = tuple(map(self._claim, answer.proofs))
        if isinstance(answer, wire.Trial) and self.lie == "accuses_everyone":
            changes["reason"] = "the loss diverged"
        return answer.model_copy(update=changes)

    def _claim(self, proof):
        audit = proof.audit.message.model_copy(update={"member": self.address})
        return proof.model_copy(update={"audit": self.party().sign(audit)})

    def _false_voucher(self, lease, true, *, is_final):
        def signed(earned, judged):
            counts = Voucher(lease=lease.id, earned=earned, judged=judged, is_final=is_final)
            return self.party().sign(counts)

        if self.lie == "hides_its_vouchers":
            return None
        if self.lie == "inflates_its_counts":
            return signed(lease.bid.units, lease.bid.units)
        if self.lie == "signs_for_nothing" and is_final:
            return signed(0, true.message.judged if true else 0)
        if self.lie in ("claims_all_the_fees", "copies_a_proof") and true and is_final:
            proved = 1 << lease.terms.committee.index(self.address)
            return self.party().sign(true.message.model_copy(update={"proved": proved}))
        if self.lie == "forges_signatures" and true:
            return true.model_copy(update={"signature": "0x" + "11" * 65})
        return true


class _Audit:
    """One lease's work at a verifier, and the replayer of its auditor."""

    def __init__(self, process, log):
        self._process, self._world, self._disk = process, process.world, process.disk
        self._lease, self._spec = log.lease, log.spec
        secrets = dict(self._disk.records.get(("audits", log.lease.id), ()))
        self._auditor = choose_auditor(log)(log, process.host.key, self, secrets)

    def show(self, driver, _transition=None):
        if not self._process.lie:
            self._world.promises.note_audit(driver.state)

    def carry_out(self, driver, work):
        kind, process = type(work), self._process
        self.show(driver)
        if kind is StoreVoucher:
            if work.voucher.message.is_final:
                self._world.promises.note_final(process.address, self._lease)
            return self._disk.store_voucher(*work)
        if kind is verifier_lease.KeepResult:
            return self._keep(work)
        if kind is Probe:
            return self._probe()
        if kind is Redeem and process.lie == "hides_its_vouchers":
            return None
        if kind is Redeem:
            return process.transact("redeem", self._lease, work.finals)
        if kind is Slash:
            return process.transact("slash", self._lease, *work)
        if kind is verifier_lease.TryTask:
            return self._try(work.order)
        if kind is settlement.FetchEvidence:
            return self._fetch_evidence(work)
        if kind is settlement.Prove:
            return make_proof(driver.state.party, driver.state.log, self._auditor.secrets)
        if process.lie in ("passes_everything", "copies_a_proof"):
            return None
        if process.lie == "replays_only_the_first" and kind is verifier_lease.Check and work.number:
            return None
        if kind is verifier_lease.Check:
            return self._auditor.check(work)
        if kind is settlement.Hear:
            return self._auditor.hear(*work)
        return self._judge(driver.state.log, work.evidence)

    async def looks_odd(self, delivery):
        await self._process.fetch(self._spec.work, self._sources)
        if delivery.result.message.output in self._world.work.garbage:
            raise TaskError("the update is not finite")
        return self._world.is_unlucky()

    async def open_state(self, state):
        if state != FRESH_STATE:
            await self._process.fetch(state, self._miner)

    async def replay(self, order, *, afresh=False):
        process, world, state = self._process, self._world, order.assignment.message.state
        await process.fetch(order.task.inputs[0], self._sources)
        await process.sleep(world.random.uniform(0.1, 0.4) * order.task.units)
        if world.is_unlucky() or (state != FRESH_STATE and state not in self._disk.blobs):
            raise WorkerError("the worker died")
        heap = world.random.random() if afresh else process.heap
        computed = world.work.run(order, heap)
        self._disk.blobs.add(computed.state)
        world.promises.note_replay(process.address, order)
        is_accusing = process.lie == "accuses_everyone"
        return computed._replace(output=blob("accused")) if is_accusing else computed

    async def is_near(self, delivery, replayed):
        output = delivery.result.message.output
        return self._world.work.near.get(output, output) == replayed.output

    async def record(self, delivery, _replayed, secret):
        assignment = delivery.order.assignment.message.digest(self._world.domain)
        self._disk.append(("audits", self._lease.id), (assignment, secret))

    @property
    def _miner(self):
        miner = self._lease.bid.miner
        return [miner] if self._process.has_met(self._lease.id, miner) else []

    @property
    def _sources(self):
        return [self._lease.terms.poster, *self._miner, *self._process.party().verifiers]

    async def _keep(self, work):
        await self._process.fetch(work.delivery.result.message.output, [work.source])
        self._disk.append(("deliveries", self._lease.id), work.delivery)
        if work.source == self._lease.bid.miner:
            self._world.promises.note_taken(self._process.host, self._lease, work.delivery.number)

    async def _probe(self):
        await self._process.fetch(self._spec.work, self._sources)
        return PROBED

    async def _try(self, order):
        await self.open_state(order.assignment.message.state)
        try:
            await self.replay(order)
        except TaskError as error:
            return str(error)
        return None

    async def _judge(self, log, evidence):
        return await self._auditor.judge(validate_chain(log, (), evidence))

    async def _fetch_evidence(self, work):
        chain = validate_chain(work.log, work.log.deliveries[: work.shown[0].number], work.shown)
        for delivery in chain[count_shared(work.log, chain) :]:
            await self._process.fetch(delivery.order.task.inputs[0], self._sources)
        return chain
