"""Drives a verifier's state machine for one lease, with its auditor, blobs and books."""

from typing import Any

import trio

from ledger.auditor import Auditor, choose_auditor
from market.base.errors import PeerError, TaskError
from market.base.record import Digest
from market.protocol import settlement, verifier_lease, wire
from market.protocol.attestation import count_shared, validate_chain
from market.protocol.closing import Redeem, Slash
from market.protocol.delivering import StoreVoucher
from market.protocol.lease import Chain, Order
from market.protocol.miner_lease import Probe
from market.protocol.proofs import make_proof
from market.protocol.settlement import VERIFIER_LEASE, Settlement
from market.protocol.spec import show_memory
from node.net.host import Contact
from node.runtime.context import NodeContext
from node.runtime.driver import MachineDriver
from node.runtime.job_computer import JobComputer
from node.system.waiting import blocking
from node.verifier.replayer import WorkerReplayer


class VerifierLeaseDriver(MachineDriver[Settlement]):
    def __init__(
        self,
        node: NodeContext,
        computer: JobComputer,
        state: Settlement,
        secrets: dict[Digest, Digest],
    ) -> None:
        super().__init__(node, VERIFIER_LEASE, state)
        self.computer, self.blobs, self.lease = computer, computer.blobs, state.log.lease
        poster = Contact.from_card(state.posting.card, node.domain)
        self.contacts[self.lease.terms.poster] = poster
        self.replayer = WorkerReplayer(
            node, computer, self.lease, self.contacts, lambda: self.auditor.needed_state
        )
        self.auditor: Auditor = choose_auditor(state.log)(
            state.log, node.key, self.replayer, secrets
        )
        for delivery in state.log.deliveries:
            self.blobs.remember(delivery.order.task)

    async def run(self) -> None:
        """Work until the lease is closed."""
        try:
            async with self.running():
                await self.follow(self.lease)
        finally:
            self.replayer.close()
            self.blobs.forget(self.state.log.deliveries)
            self.computer.peer_sizes.forget(self.lease.id)

    def meet(self, caller: Contact) -> None:
        """Note where the miner or the poster is. A miner may have shown an old poster's card."""
        if caller.address in (self.lease.bid.miner, self.lease.terms.poster):
            self.contacts[caller.address] = caller

    async def answer(self, caller: Contact, method: wire.Method[Any, Any], request: object) -> Any:
        is_paying_miner = caller.address == self.lease.bid.miner and self.state.pays_enough
        if is_paying_miner and method in (wire.ACKNOWLEDGE, wire.DELIVER):
            await self._validate_capacity()
        answer = await self.ask(request, caller.address, method)
        if isinstance(answer, wire.Acknowledgement | wire.Collected):
            return answer.model_copy(update={"report": self.report()})
        return self.report() if isinstance(answer, wire.Report) else answer

    def report(self) -> wire.Report:
        counts = {"audited": len(self.auditor.replayed), "traffic": self.blobs.traffic}
        return self.state.report.model_copy(update=counts)

    async def carry_out(self, work: object) -> object:
        node, lease = self.node, self.lease
        match work:
            case verifier_lease.KeepResult():
                await self._keep(work)
            case verifier_lease.Check():
                return await self.auditor.check(work)
            case StoreVoucher(signer, voucher):
                await blocking(node.books.store_voucher, signer, voucher)
            case Probe():
                return await self.replayer.probe()
            case verifier_lease.TryTask(order):
                return await self._try(order)
            case verifier_lease.Judge(evidence=evidence):
                await blocking(validate_chain, self.state.log, (), evidence)
                for delivery in evidence:
                    self.blobs.remember(delivery.order.task)
                return await self.auditor.judge(evidence)
            case settlement.FetchEvidence():
                return await self._fetch_evidence(work)
            case settlement.Hear(log, evidence):
                return await self.auditor.hear(log, evidence)
            case settlement.Prove():
                secrets = dict(self.auditor.secrets)
                return await blocking(make_proof, self.state.party, self.state.log, secrets)
            case Redeem(finals):
                await node.settle(lease, node.account.redeem, finals)
            case Slash(result, verdicts):
                await node.settle(lease, node.account.slash, result, verdicts)
        return None

    async def _validate_capacity(self) -> None:
        spec, workers = self.state.log.spec, self.node.workers
        if missing := spec.lacking(workers.kinds):
            raise PeerError(f"this verifier does not offer {' or '.join(missing)}")
        if spec.replay_memory > workers.memory:
            needed = show_memory(spec.replay_memory)
            raise PeerError(f"its replays need {needed}, which is over this verifier's memory")
        self.node.network.timing.validate_task(spec.task_seconds)
        await self.replayer.worker()

    async def _keep(self, work: verifier_lease.KeepResult) -> None:
        output = work.delivery.result.message.output
        known = self.contacts if work.source == self.lease.bid.miner else self.node.peers.verifiers
        with trio.move_on_after(work.seconds) as fetching:
            await self.blobs.fetch(output, [known[work.source]], "updates")
        if fetching.cancelled_caught:
            raise PeerError(f"the output took over {work.seconds} s to fetch")
        await blocking(self.node.books.store_delivery, work.delivery)
        self.blobs.remember(work.delivery.order.task)
        # A miner that could read a batch job's outputs could confirm one without computing it.
        if not self.blobs.spec.traits.is_batch:
            self.blobs.access.shared.add(output)

    async def _try(self, order: Order) -> str | None:
        await self.replayer.open_state(order.assignment.message.state)
        try:
            await self.replayer.replay(order)
        except TaskError as error:
            return str(error)[:2000]
        return None

    async def _fetch_evidence(self, work: settlement.FetchEvidence) -> Chain:
        with trio.move_on_after(work.seconds):
            earlier = work.log.deliveries[: work.shown[0].number]
            chain = await blocking(validate_chain, work.log, earlier, work.shown)
            for delivery in chain[count_shared(work.log, chain) :]:
                await self.replayer.fetch_task(delivery.order.task)
            return chain
        return ()
