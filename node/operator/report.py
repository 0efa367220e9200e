"""Reports what a node has done and earned, and what needs its operator's attention."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ledger.books import Books, PaymentKind
from market.protocol.lease import Lease, LeaseState
from node.operator.config import NodeFiles
from node.operator.funds import handles_money, money_troubles
from node.operator.rewards import claim_threshold, rewards_of
from node.runtime.connection import Connection
from node.runtime.standing import Standing, standing_of
from node.system.disk import lack_of_room

_DAY_SECONDS = 86_400


@dataclass(frozen=True)
class WorkDone:
    jobs: int
    tasks: int
    earned: int
    """This is what the contract has paid, for work or as rent."""


@dataclass(frozen=True)
class NodeReport:
    """The report has no figures if the chain cannot be reached."""

    amounts: dict[str, int] = field(default_factory=dict)
    """The amounts are in the token's base units."""
    gas: int | None = None
    last_day: WorkDone | None = None
    total: WorkDone | None = None
    troubles: Sequence[str] = ()
    standing: Standing | None = None
    """Only a verifier has one, and only where the contract holds the committee."""


def make_report(files: NodeFiles, connection: Connection) -> NodeReport:
    """Build the report from the chain and the books. This blocks."""
    config, view, address = files.config, connection.view, connection.key.address
    wallet, stake = files.payout(address), view.stake_of(address)
    # This also brings the books up to date with the chain.
    rewards = rewards_of(connection, wallet)
    amounts = {"claimed": connection.books.claimed(wallet), **rewards._asdict()}
    last_day = total = None
    if config.role == "miner":
        leases = connection.books.leases_of_miner(address)
        last_day, total = _work(connection.books, address, leases)
        if config.claim.auto and handles_money(config, connection.network):
            amounts["claims_at"] = claim_threshold(connection, config.claim)
        amounts["slashed"] = sum(x.bid.bond for x in leases if x.state is LeaseState.SLASHED)
    amounts |= {"stake": stake.free, "bonded": stake.bonded}
    gas = view.chain.gas_balance(address)
    troubles = money_troubles(config, view, address)
    # A node that waits for room cannot write its own status.
    if trouble := lack_of_room(files.data):
        troubles.append(trouble)
    if unread := connection.books.unread_blocks():
        troubles.append(
            f"The totals leave out {unread:,} old blocks. A running node reads those in the "
            "background, faster with an RPC URL that serves wider ranges of logs."
        )
    standing = None
    if config.role == "verifier" and connection.network.has_committee_on_chain:
        standing = standing_of(
            connection, connection.books.reports.last_block() or 0, view.chain.now()
        )
    return NodeReport(amounts, gas, last_day, total, troubles, standing)


def _work(books: Books, miner: str, leases: list[Lease]) -> tuple[WorkDone, WorkDone]:
    archives, since = books.archives(), time.time() - _DAY_SECONDS
    tasks = {
        each.id: archives[each.id].tasks if each.id in archives else books.count_deliveries(each.id)
        for each in leases
    }

    def sum_up(done: list[Lease], earned: int) -> WorkDone:
        return WorkDone(
            jobs=len({lease.bid.job for lease in done}),
            tasks=sum(tasks[lease.id] for lease in done),
            earned=earned,
        )

    def is_recent(lease: Lease) -> bool:
        return archives[lease.id].time > since if lease.id in archives else tasks[lease.id] > 0

    worked = [lease for lease in leases if tasks[lease.id] or lease.sound]
    recent = list(filter(is_recent, worked))
    paid = books.reports.lease_totals({lease.id: lease.bid.job for lease in recent})
    return (
        sum_up(recent, sum(each.of(PaymentKind.PAY) for each in paid.values())),
        sum_up(worked, books.reports.pay_of_miner(miner, len(leases))),
    )
