"""These routes describe the network, its miners and any account. Their docstrings go in OpenAPI."""

import time
from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Query

from ledger.books import Books, PaymentKind
from market.protocol.auction import Reputation
from market.protocol.messages import Listing
from node.operator.rewards import Rewards, vouchered_pay
from node.web.dashboard import answers
from node.web.dashboard.paging import Paged
from node.web.dashboard.poller import NetworkPoller
from node.web.dashboard.short_ids import AddressStart, find_account
from node.web.dashboard.sources import Read

MAX_PERIODS = 400
SUMMED_LEASES = 5000
"""The books keep running totals for wallets, so a miner's own pay is added up on request."""
_DAY = 86_400

router = APIRouter()


@router.get("/network")
def get_network(sources: Read) -> answers.Network:
    """Return the deployment, its totals, and whether the chain and the verifiers answer."""
    network, poller, reports = sources.network, sources.poller, sources.books.reports
    totals = reports.totals()
    return answers.Network(
        chain_id=network.chain_id,
        market=network.market,
        token=answers.Token(
            address=network.token, symbol=network.symbol, decimals=network.decimals
        ),
        committee=list(network.committee),
        threshold=network.threshold,
        confirmations=network.confirmations,
        node=sources.node,
        chain=poller.chain,
        verifiers=poller.verifiers,
        block=reports.last_block(),
        head=poller.head,
        unread_blocks=sources.books.unread_blocks(),
        miners_online=len(poller.online) if poller.verifiers.state == "up" else None,
        **reports.counts()._asdict(),
        paid=totals.of(PaymentKind.PAY),
        fees=totals.of(PaymentKind.FEE),
        in_escrow=totals.in_escrow,
        staked=totals.stake + totals.bonded,
        slashed=totals.slashed,
        earning_since=_earning_since(sources.books, None),
    )


@router.get("/miners")
def list_miners(sources: Read, paging: Paged) -> answers.Page[answers.Miner]:
    """List the miners online, cheapest first, and then those with a record or a stake."""
    books, online = sources.books, sources.poller.online

    def take(start: int, stop: int) -> list[str]:
        listed = list(online)[start:stop]
        skip, wanted = max(0, start - len(online)), stop - start - len(listed)
        return listed + books.reports.miners(online.keys(), skip, wanted)

    miners, cursor = paging.of_list(take)
    records, stakes = books.reputations(miners), books.stakes()
    items = [_miner(sources.poller, m, stakes.get(m, 0), records.get(m)) for m in miners]
    return answers.Page[answers.Miner](items=items, next=cursor)


@router.get("/accounts/{address}")
def get_account(sources: Read, address: AddressStart) -> answers.Account:
    """Return what an address can claim, has earned and has staked."""
    books, poller, address = sources.books, sources.poller, find_account(sources, address)
    totals, record = books.reports.totals(address), books.reputations([address]).get(address)
    (credit, stake), pay = poller.balances(address), _miner_pay(books, address)
    staked = stake.free + stake.bonded
    is_miner = record or staked > 0 or pay or address in poller.online
    miners = sources.miners.books_for(address)
    rewards = Rewards.of(sources.network, credit, vouchered_pay(books, address, miners))
    has_vouchers = bool(miners) or (sources.node is not None and sources.node.wallet == address)
    unseen = [] if has_vouchers else books.open_leases()
    return answers.Account(
        address=address,
        claimable=rewards.claimable,
        credited=credit,
        vouchered=rewards.claimable - credit,
        pending=rewards.pending,
        unseen_leases=sum(each.bid.wallet == address for each in unseen),
        earned=totals.earned,
        refunded=totals.of(PaymentKind.REFUND),
        claimed=totals.of(PaymentKind.CLAIM),
        escrowed=totals.of(PaymentKind.ESCROW),
        stake=stake.free,
        bonded=stake.bonded,
        slashed=totals.slashed,
        earning_since=_earning_since(books, address),
        miner=_miner(poller, address, staked, record) if is_miner else None,
        miner_pay=pay,
        is_verifier=address in sources.network.committee,
    )


@router.get("/earnings")
def list_earnings(
    sources: Read,
    account: AddressStart | None = None,
    step: Annotated[int, Query(ge=1, le=366 * _DAY, description="In seconds.")] = _DAY,
    periods: Annotated[int, Query(ge=1, le=MAX_PERIODS)] = 30,
    until: Annotated[int | None, Query(ge=0, lt=2**40, description="In Unix seconds.")] = None,
) -> answers.Earnings:
    """List what one account, or all, was credited in each period, by default up to the present."""
    account = account and find_account(sources, account)
    end = (int(time.time()) // step + 1) * step if until is None else until
    edges = range(end - periods * step, end + 1, step)
    pay = sources.books.reports.series(PaymentKind.PAY, account, edges)
    fees = sources.books.reports.series(PaymentKind.FEE, account, edges)
    items = [
        answers.Period(start=start, pay=paid, fees=fee)
        for start, paid, fee in zip(edges[:-1], pay, fees, strict=True)
    ]
    return answers.Earnings(step=step, periods=items)


def _miner(
    poller: NetworkPoller, address: str, stake: int, record: Reputation | None
) -> answers.Miner:
    resource, counts = poller.online.get(address), asdict(record or Reputation())
    listing = None if resource is None else _listing(poller, resource.listing.message)
    return answers.Miner(address=address, stake=stake, listing=listing, **counts)


def _listing(poller: NetworkPoller, stated: Listing) -> answers.Listing:
    return answers.Listing(
        device=stated.device,
        devices=list(stated.devices),
        ranks=stated.ranks,
        kinds=list(stated.kinds),
        classes=[
            answers.ArithmeticClass(name=name, is_replayable=poller.is_replayable(name))
            for name in stated.classes
        ],
        memory=stated.memory,
        speed=stated.speed,
        price=stated.rate,
    )


def _miner_pay(books: Books, miner: str) -> answers.MinerPay | None:
    bonds = books.reports.page([PaymentKind.BOND], 1, account=miner)
    if not bonds or (newest := books.lease(str(bonds[0].lease))) is None:
        return None
    leases = books.reports.count_leases(miner)
    return answers.MinerPay(
        earned=books.reports.pay_of_miner(miner, SUMMED_LEASES),
        leases=min(leases, SUMMED_LEASES),
        is_partial=leases > SUMMED_LEASES,
        wallet=newest.bid.wallet,
    )


def _earning_since(books: Books, account: str | None) -> int | None:
    times = (books.reports.first_time(kind, account) for kind in (PaymentKind.PAY, PaymentKind.FEE))
    return min(filter(None, times), default=None)
