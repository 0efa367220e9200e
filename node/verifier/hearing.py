"""Asks a live lease's caller what the miner signed for it, before the lease is closed.

Replies go straight to the caller, so only the caller can show that they differ from what the
committee was given. The verifier asks, and does not wait to be told: otherwise a cheat could have
its lease closed before the caller had noticed.
"""

import logging
from collections.abc import Sequence

import trio

from market.base.errors import TensorbidError
from market.protocol.attestation import validate_evidence
from market.protocol.lease import Delivery, Worklog
from market.protocol.wire import EVIDENCE, LeaseName
from node.verifier.lease import VerifierLeaseDriver

log = logging.getLogger(__name__)


async def hear_caller(case: VerifierLeaseDriver) -> None:
    """Judge the caller's evidence. One that is silent or lies only delays the lease's closing."""
    if not case.spec.traits.is_live:
        return
    try:
        chain: Sequence[Delivery] = ()
        with trio.move_on_after(case.spec.quiet_seconds):
            chain = await _gather_evidence(case)
        await case.auditor.hear(chain)
    except TensorbidError as error:
        log.info("Lease %.10s closes without its caller's evidence: %s", case.lease.id, error)
    case.signal.notify()


async def _gather_evidence(case: VerifierLeaseDriver) -> Sequence[Delivery]:
    """Return the lease's log as the caller has it, once all that its replay reads is here."""
    name, poster = LeaseName(lease=case.lease.id), case.bench.poster
    shown = await case.node.peers.call(poster, EVIDENCE, name, case.spec.quiet_seconds)
    if not shown.deliveries:
        return ()
    earlier = case.worklog.deliveries[: shown.deliveries[0].number]
    chain = Worklog(case.lease, case.spec, case.node.domain, earlier)
    for delivery in shown.deliveries:
        await trio.lowlevel.checkpoint()
        validate_evidence(chain, delivery)
        chain.append(delivery)
    for delivery in chain.deliveries[case.auditor.count_shared(chain.deliveries) :]:
        await case.bench.fetch_task(delivery.order.task)
    return chain.deliveries
