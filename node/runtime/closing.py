"""How a poster or a miner gets a lease closed."""

from functools import partial

import trio

from market.base.errors import PeerError
from market.protocol.lease import Lease, agreeing_finals
from market.protocol.messages import Voucher
from market.protocol.signing import Signed
from market.protocol.spec import Posting
from market.protocol.wire import FINISH, Introduction
from node.net.host import Contact
from node.runtime.context import NodeContext
from node.runtime.vouchers import secure_lease
from node.system.waiting import each

_POLLS_BETWEEN_ASKS = 5
_ASKS_BEFORE_SUBMITTING = 12
"""Long enough for every member of a committee to have had its turn."""


async def keep_finishing(node: NodeContext, lease: Lease, posting: Posting) -> None:
    """Ask the committee to end the lease, and submit its final vouchers if no member does.

    None does where its fee would be nothing, or where it has run out of gas.
    """
    finals: dict[str, Signed[Voucher]] = {}
    introduction = Introduction(lease=lease.id, posting=posting)

    async def ask(verifier: Contact) -> None:
        final = (await node.peers.call(verifier, FINISH, introduction)).final
        if final is not None:
            if final.signed_by(verifier.address, node.domain).lease != lease.id:
                raise PeerError("the voucher is for another lease")
            finals[verifier.address] = final

    asks = 0
    while lease.id in node.watch.open_leases:
        await each(partial(ask, verifier) for verifier in node.committee(lease.terms))
        if agreed := agreeing_finals(finals, lease.terms.threshold):
            asks += 1
            is_empty = not any(final.message.judged for final in agreed.values())
            if asks % _ASKS_BEFORE_SUBMITTING == (1 if is_empty else 0):
                await node.settle(lease, partial(node.account.redeem, lease, agreed))
            # A member's turn lasts until its transaction can have been mined.
            await trio.sleep(2 * node.watch.block_seconds)
        await trio.sleep(_POLLS_BETWEEN_ASKS * node.network.timing.poll)


async def outlast(node: NodeContext, lease: Lease) -> None:
    """Wait until the lease is closed, and secure its pay if the committee cannot be counted on."""
    watch = node.watch
    await watch.signal.until(lambda: lease.id not in watch.open_leases or _is_due(node, lease))
    while lease.id in watch.open_leases:
        await secure_if_due(node, lease)
        with trio.move_on_after(_POLLS_BETWEEN_ASKS * node.network.timing.poll):
            await watch.closing(lease.id)


async def secure_if_due(node: NodeContext, lease: Lease) -> None:
    """Redeem this node's vouchers if the deadline has passed or the committee is out of reach."""
    if _is_due(node, lease):
        await node.settle(lease, partial(secure_lease, node.connection, lease))


def _is_due(node: NodeContext, lease: Lease) -> bool:
    return node.watch.now() > lease.terms.deadline or not node.can_close(lease)
