"""Every verifier tells a poster which results it holds, so that no coordinator can invent one."""

from itertools import accumulate

from market.base.errors import PeerError
from market.protocol.coordinator_wire import DELIVERIES, RESULTS, HeldResults, LeaseLog
from market.protocol.verifier_lease import validate_caller
from market.protocol.wire import LeaseName
from node.net.host import Contact
from node.runtime.context import NodeContext
from node.system.waiting import blocking


def serve_results(node: NodeContext) -> None:
    def read_log(caller: Contact, name: LeaseName) -> LeaseLog:
        if (lease := node.books.lease(name.lease)) is None:
            raise PeerError("this verifier has not seen the lease")
        validate_caller(caller.address, lease.terms.poster)
        return LeaseLog(deliveries=tuple(node.books.deliveries(lease.id)))

    def read_results(caller: Contact, name: LeaseName) -> HeldResults:
        log = read_log(caller, name).deliveries
        results = {each.result.message.digest(node.domain): each.result.message for each in log}
        units = accumulate(each.order.task.units for each in log)
        audited = {row.assignment for row in node.books.audits(name.lease)}
        return HeldResults(
            units=dict(zip(results, units, strict=True)),
            replayed=frozenset(key for key, each in results.items() if each.assignment in audited),
        )

    node.peers.handle(DELIVERIES, lambda caller, name: blocking(read_log, caller, name))
    node.peers.handle(RESULTS, lambda caller, name: blocking(read_results, caller, name))
