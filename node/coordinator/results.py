"""Every verifier tells a poster which results it holds, so that no coordinator can invent one."""

from itertools import accumulate

from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol.coordinator_wire import RESULTS, HeldResults
from market.protocol.verifier_lease import validate_caller
from market.protocol.wire import LeaseName
from node.net.host import Contact
from node.runtime.context import NodeContext
from node.system.waiting import blocking


def serve_results(node: NodeContext) -> None:
    def read(caller: str, name: Digest) -> HeldResults:
        if (lease := node.books.lease(name)) is None:
            raise PeerError("this verifier has not seen the lease")
        validate_caller(caller, lease.terms.poster)
        deliveries = node.books.deliveries(name)
        results = {each.result.message.digest(node.domain): each for each in deliveries}
        units = accumulate(each.order.task.units for each in deliveries)
        audited = {row.assignment for row in node.books.audits(name)}
        replayed = frozenset(
            r for r, d in results.items() if d.result.message.assignment in audited
        )
        return HeldResults(units=dict(zip(results, units, strict=True)), replayed=replayed)

    async def answer(caller: Contact, name: LeaseName) -> HeldResults:
        return await blocking(read, caller.address, name.lease)

    node.peers.handle(RESULTS, answer)
