"""Answers about the network, its miners and any account."""

from dataclasses import asdict

from ledger.books import Books, PaymentKind
from market.protocol.auction import Reputation
from market.protocol.listings import Resource
from node.operator.rewards import vouchered_pay
from node.web.dashboard import answers
from node.web.dashboard.paging import Paging
from node.web.dashboard.sources import Sources


def describe_network(sources: Sources) -> answers.Network:
    network, lookout, reports = sources.network, sources.lookout, sources.books.reports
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
        chain=lookout.chain,
        verifiers=lookout.verifiers,
        block=reports.last_block(),
        head=lookout.head,
        unread_blocks=sources.books.unread_blocks(),
        miners_online=len(lookout.online) if lookout.verifiers.state == "up" else None,
        **reports.counts()._asdict(),
        paid=totals.of(PaymentKind.PAY),
        fees=totals.of(PaymentKind.FEE),
        in_escrow=totals.in_escrow,
        staked=totals.stake + totals.bonded,
        slashed=totals.slashed,
        earning_since=_earning_since(sources.books, None),
    )


def list_miners(sources: Sources, paging: Paging) -> answers.Page[answers.Miner]:
    books, online = sources.books, sources.lookout.online

    def take(start: int, stop: int) -> list[str]:
        listed = list(online)[start:stop]
        skip, wanted = max(0, start - len(online)), stop - start - len(listed)
        return listed + books.reports.miners(online.keys(), skip, wanted)

    miners, cursor = paging.of_list(take)
    records, stakes = books.reputations(miners), books.stakes()
    items = [_miner(m, stakes.get(m, 0), records.get(m), online.get(m)) for m in miners]
    return answers.Page[answers.Miner](items=items, next=cursor)


def describe_account(sources: Sources, address: str) -> answers.Account:
    books, resource = sources.books, sources.lookout.online.get(address)
    totals, record = books.reports.totals(address), books.reputations([address]).get(address)
    is_miner = record or resource or books.reports.first_time(PaymentKind.BOND, address)
    credit, stake = sources.lookout.balances(address)
    miners = sources.miners.books_for(address)
    vouchered = vouchered_pay(books, address, miners)
    is_at_hand = bool(miners) or (sources.node is not None and sources.node.wallet == address)
    return answers.Account(
        address=address,
        claimable=credit + vouchered,
        credited=credit,
        vouchered=vouchered,
        unseen_leases=0
        if is_at_hand
        else sum(each.bid.wallet == address for each in books.open_leases()),
        earned=totals.earned,
        refunded=totals.of(PaymentKind.REFUND),
        claimed=totals.of(PaymentKind.CLAIM),
        escrowed=totals.of(PaymentKind.ESCROW),
        stake=stake.free,
        bonded=stake.bonded,
        slashed=totals.slashed,
        earning_since=_earning_since(books, address),
        miner=_miner(address, stake.free + stake.bonded, record, resource) if is_miner else None,
        is_verifier=address in sources.network.committee,
    )


def list_earnings(sources: Sources, account: str | None, edges: range) -> answers.Earnings:
    pay = sources.books.reports.series(PaymentKind.PAY, account, edges)
    fees = sources.books.reports.series(PaymentKind.FEE, account, edges)
    periods = [
        answers.Period(start=start, pay=paid, fees=fee)
        for start, paid, fee in zip(edges[:-1], pay, fees, strict=True)
    ]
    return answers.Earnings(step=edges.step, periods=periods)


def _miner(
    address: str, stake: int, record: Reputation | None, resource: Resource | None
) -> answers.Miner:
    record, listing = record or Reputation(), None
    if resource is not None:
        told = resource.listing.message
        listing = answers.Listing(
            device=told.device, memory=told.memory, speed=told.speed, price=told.rate
        )
    return answers.Miner(address=address, stake=stake, listing=listing, **asdict(record))


def _earning_since(books: Books, account: str | None) -> int | None:
    times = (books.reports.first_time(kind, account) for kind in (PaymentKind.PAY, PaymentKind.FEE))
    return min(filter(None, times), default=None)
