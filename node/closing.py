"""How a poster or a miner gets a lease closed."""

from functools import partial

import trio

from market.errors import PeerError
from market.lease import Lease, agreeing_finals
from market.messages import Voucher
from market.signing import Signed
from market.spec import Posting
from node.net.host import Contact
from node.net.wire import FINISH, Introduction
from node.party import Party
from node.rewards import secure_lease
from node.waiting import each

_POLLS_BETWEEN_ASKS = 5
_ASKS_BEFORE_SUBMITTING = 12
"""Long enough for every member of a committee to have had its turn."""


async def keep_finishing(party: Party, lease: Lease, posting: Posting) -> None:
    """Ask the committee to end the lease, and submit its final vouchers if no member does.

    None does where its fee would be nothing, or where it has run out of gas.
    """
    finals: dict[str, Signed[Voucher]] = {}
    introduction = Introduction(lease=lease.id, posting=posting)

    async def ask(verifier: Contact) -> None:
        final = (await party.peers.call(verifier, FINISH, introduction)).final
        if final is not None:
            if final.signed_by(verifier.address, party.domain).lease != lease.id:
                raise PeerError("the voucher is for another lease")
            finals[verifier.address] = final

    asks = 0
    while lease.id in party.watch.open_leases:
        await each(partial(ask, verifier) for verifier in party.committee(lease.terms))
        if agreed := agreeing_finals(finals, lease.terms.threshold):
            asks += 1
            is_empty = not any(final.message.judged for final in agreed.values())
            if asks % _ASKS_BEFORE_SUBMITTING == (1 if is_empty else 0):
                await party.settle(lease, partial(party.account.redeem, lease, agreed))
            # A member's turn lasts until its transaction can have been mined.
            await trio.sleep(2 * party.watch.block_seconds)
        await trio.sleep(_POLLS_BETWEEN_ASKS * party.network.timing.poll)


async def outlast(party: Party, lease: Lease) -> None:
    """Wait until the lease is closed, and secure its pay if the committee cannot be counted on."""
    watch = party.watch
    await watch.signal.until(lambda: lease.id not in watch.open_leases or _is_due(party, lease))
    while lease.id in watch.open_leases:
        await secure_if_due(party, lease)
        with trio.move_on_after(_POLLS_BETWEEN_ASKS * party.network.timing.poll):
            await watch.closing(lease.id)


async def secure_if_due(party: Party, lease: Lease) -> None:
    """Redeem this node's vouchers if the deadline has passed or the committee is out of reach."""
    if _is_due(party, lease):
        await party.settle(lease, partial(secure_lease, party.connection, lease))


def _is_due(party: Party, lease: Lease) -> bool:
    return party.watch.now() > lease.terms.deadline or not party.can_close(lease)
