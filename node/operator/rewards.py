"""Works out what a node has earned, and claims it for its wallet. Every call blocks."""

import logging
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple, Self

from ledger.books import Books, PaymentKind
from ledger.chain.contracts import Event
from market.base.record import Digest
from market.protocol.lease import Lease
from market.protocol.pricing import worth_claiming
from market.settings.network import Network
from node.operator.config import Claiming
from node.runtime.connection import Connection
from node.runtime.vouchers import secure_lease, unredeemed_pay, vouched_units

log = logging.getLogger(__name__)

CLAIM_GAS = 60_000
"""A claim uses about this much gas to pay a wallet its first tokens, and less afterwards."""


class Rewards(NamedTuple):
    claimable: int
    pending: int
    """This much is vouched for on open leases, and is paid when they close."""

    @classmethod
    def of(cls, network: Network, credit: int, vouchered: int) -> Self:
        """Only the first contract pays for a voucher while its lease is open."""
        return cls(credit + vouchered, 0) if network.has_first_contract else cls(credit, vouchered)


def rewards_of(connection: Connection, wallet: str) -> Rewards:
    """Return the rewards in the wallet's credit and in this node's vouchers on open leases."""
    owed = sum(_uncredited_pay(connection, lease) for lease in _open_leases(connection))
    return Rewards.of(connection.network, connection.view.credit(wallet), owed)


def _uncredited_pay(connection: Connection, lease: Lease) -> int:
    unredeemed, _ = unredeemed_pay(connection, lease)
    if connection.network.has_first_contract or not lease.bid.price:
        return unredeemed
    return unredeemed + connection.view.paid_units(lease.id) * lease.bid.price


def vouchered_pay(books: Books, wallet: str, others: Iterable[Books] = ()) -> int:
    """Return what open leases' vouchers will add to a wallet's credit, as far as `books` know.

    The vouchers are those in `books` and in `others`.
    """
    leases: dict[Digest, Lease] = {}
    owed: dict[Digest, int] = {}
    for holder in (books, *others):
        for lease in (each for each in holder.vouched_leases() if each.bid.wallet == wallet):
            if (known := books.lease(lease.id)) and known.is_open:
                leases[lease.id] = lease
                pay = vouched_units(lease, holder.vouchers(lease.id, final=False)) * lease.bid.price
                owed[lease.id] = max(pay, owed.get(lease.id, 0))
    paid = books.reports.lease_totals({lease.id: lease.bid.job for lease in leases.values()})
    return sum(max(0, pay - paid[lease].of(PaymentKind.PAY)) for lease, pay in owed.items())


def wallet_holdings(connection: Connection, wallet: str) -> tuple[int, int]:
    """Return a wallet's confirmed balance, and the claimed tokens that a reorg could still undo."""
    view = connection.view
    balance, head = view.balance(wallet), view.chain.height()
    recent = view.events(max(0, head - view.network.confirmations + 1), head)
    confirming = _claimed(recent, wallet)
    return max(0, balance - confirming), confirming


def claim_rewards(connection: Connection, wallet: str) -> int:
    """Redeem the vouchers that need it, and claim. Return the amount paid, once confirmed."""
    connection.account.flush()
    network, own = connection.network, connection.key.address
    for lease in _open_leases(connection):
        # Redeeming pays nothing yet. It only keeps the pay if the lease comes to expire.
        if network.has_first_contract or connection.view.chain.now() > lease.terms.deadline:
            secure_lease(connection, lease)
    if own != wallet and (fees := _claim_credit(connection, own, least=1)):
        log.info("The node's own key got %s in fees.", network.show(fees))
    return _claim_credit(connection, wallet, least=1)


def claim_if_worthwhile(connection: Connection, wallet: str, claiming: Claiming) -> int:
    """Claim the wallet's credit if it is worth the gas, and return the amount paid.

    Open leases are left alone, since the committee pays the gas that credits them when they close.
    """
    if not claiming.auto or not (credit := connection.view.credit(wallet)):
        return 0
    if credit < (least := claim_threshold(connection, claiming)):
        return 0
    connection.account.flush()
    return _claim_credit(connection, wallet, least)


def claim_threshold(connection: Connection, claiming: Claiming) -> int:
    """Return the least credit that is worth claiming at the present price of gas."""
    coin_price = connection.network.parse(claiming.coin_price)
    cost = CLAIM_GAS * connection.view.chain.gas_price()
    return worth_claiming(cost, coin_price, Fraction(str(claiming.gas_share)))


def _claim_credit(connection: Connection, wallet: str, least: int) -> int:
    if connection.view.credit(wallet) < least:
        return 0
    # Another node with the same wallet may add to the credit, or claim it, in the meantime.
    return _claimed(connection.view.events_of(connection.account.claim(wallet)), wallet)


def _claimed(events: list[Event], wallet: str) -> int:
    claims = (event.values for event in events if event.name == "Claimed")
    return sum(claim["amount"] for claim in claims if claim["account"] == wallet)


def _open_leases(connection: Connection) -> list[Lease]:
    connection.books.follow(connection.view)
    leases = connection.books.open_leases()
    return [lease for lease in leases if lease.bid.miner == connection.key.address]
