"""Learns which results have passed, in a job whose verifiers replay every task."""

from collections import defaultdict

import trio

from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol.lease import Contribution
from market.protocol.poster_lease import GRACE_SECONDS
from market.protocol.spec import Posting
from market.protocol.wire import COLLECT, ResultName
from node.net.host import Contact
from node.runtime.context import NodeContext


class ReplayWatcher:
    """This asks the verifiers about one task of a lease at a time, as each call holds a stream."""

    def __init__(self, node: NodeContext, posting: Posting) -> None:
        self._node = node
        self._posting = posting
        self._turns: defaultdict[Digest, trio.StrictFIFOLock] = defaultdict(trio.StrictFIFOLock)

    async def has_passed(self, contribution: Contribution) -> bool:
        """Return whether a threshold says so in time. If not, the lease's closing will tell."""
        node, terms, result = self._node, self._posting.terms, contribution.delivery.result
        lease, passed = result.message.lease, set[str]()
        name = ResultName(lease=lease, number=contribution.delivery.number, passed=True)
        seconds = self._posting.spec.task_seconds + GRACE_SECONDS

        async def ask(member: Contact, scope: trio.CancelScope) -> None:
            try:
                answer = await node.peers.call(member, COLLECT, name, seconds)
            except PeerError:
                return
            if answer.result == result:
                passed.add(member.address)
            if len(passed) >= terms.threshold:
                scope.cancel()

        async with self._turns[lease], trio.open_nursery() as nursery:
            for member in node.committee(terms) if lease in node.watch.open_leases else ():
                nursery.start_soon(ask, member, nursery.cancel_scope)
        return len(passed) >= terms.threshold
