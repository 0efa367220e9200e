"""These functions count and redeem the running vouchers that a node holds. Every call blocks."""

from ledger.chain.client import RevertedError
from market.protocol.lease import Lease, reached_by
from market.protocol.messages import Voucher
from market.protocol.signing import Signed
from node.runtime.connection import Connection


def secure_lease(connection: Connection, lease: Lease) -> None:
    """Redeem the vouchers that this node holds, and free the lease if its claim window is over."""
    view = connection.view
    amount, vouchers = unredeemed_pay(connection, lease)
    try:
        if amount:
            connection.account.redeem(lease, vouchers)
        if view.chain.now() > lease.terms.deadline + view.claim_window():
            connection.account.expire(lease)
    except RevertedError as error:
        if error.name not in ("LeaseNotOpen", "ClaimWindowOpen"):
            raise


def unredeemed_pay(connection: Connection, lease: Lease) -> tuple[int, dict[str, Signed[Voucher]]]:
    vouchers = connection.books.vouchers(lease.id, final=False)
    if not (vouched := vouched_units(lease, vouchers)):
        return 0, {}
    return max(vouched - connection.view.paid_units(lease.id), 0) * lease.bid.price, vouchers


def vouched_units(lease: Lease, vouchers: dict[str, Signed[Voucher]]) -> int:
    """Return the highest count that a threshold of the committee signed. The contract pays it."""
    return reached_by(lease.terms.threshold, (each.message.earned for each in vouchers.values()))
