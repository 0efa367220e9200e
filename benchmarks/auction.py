"""Times one auction over 10,000 bids: `python -m benchmarks.auction`.

The real auctioneer runs on a real chain, with books that hold every bidder's stake and record. Each
bid arrives as bytes, with no socket, and its signature is taken on trust. The clock runs from the
first bid until the hiring transaction is ready to send.
"""

import random
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import AsyncMock, Mock, patch

import numpy as np
from sqlalchemy import insert

from ledger.books.tables import ReputationRow, StakeRow
from ledger.keys import load_key, new_key
from market.protocol.messages import Bid, Offer, new_salt
from market.protocol.signing import Signed
from market.protocol.spec import Posting
from market.protocol.wire import BID
from node.poster.hiring.auctioneer import Auctioneer, Need
from node.poster.hiring.bids import MAX_BIDS
from node.runtime.connection import Connection
from node.runtime.watch import ChainWatch
from node.system.heap import start_loading
from node.system.home import Home
from node.system.waiting import run_trio
from node.testnet.genesis import TIMING, Faucet, Size
from node.testnet.testnet import Testnet
from tests.parties import make_bid, make_spec, make_terms

RUNS = 5
LEASES = 8
STAKE = 10**18


class ChosenError(Exception):
    """Ends the auction where it would send its transaction."""


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def enrol_miners(home: Home, poster: Connection) -> list[str]:
    """The first few will win, so they also stake on chain, where the auctioneer checks winners."""
    faucet, keys = Faucet(home, poster.network), [new_key() for _ in range(LEASES)]
    for key in keys:
        faucet.pour(key.address)
        faucet.account(key).stake(STAKE)
    poster.books.follow(poster.view)
    others = [make_bid(miner="0x" + new_salt()[-40:]).miner for _ in range(MAX_BIDS - LEASES)]
    with poster.books.database.writing() as session:
        session.exec(insert(StakeRow), params=[{"miner": m, "amount": STAKE} for m in others])
        records = [{"miner": m, "finished": random.randrange(50), "slashed": 0} for m in others]
        session.exec(insert(ReputationRow), params=records)
    return [key.address for key in keys] + others


def encode_bid(offer: Offer, miner: str, price: int) -> bytes:
    bid = make_bid(
        **offer.model_dump(exclude={"auction"}),
        miner=miner,
        wallet="0x" + new_salt()[-40:],
        price=price,
        speed=random.randrange(10**11),
        salt=new_salt(),
    )
    return Signed[Bid](message=bid, signature="0x" + "00" * 65).encode()


async def time_auction(poster: Connection, miners: Sequence[str]) -> np.ndarray:
    def hire(_terms: object, bids: Sequence[Signed[Bid]]) -> None:
        assert {bid.message.miner for bid in bids} == set(miners[:LEASES])
        raise ChosenError

    async def send_bids(_offer: Offer) -> None:
        began.append(clocks())
        for miner, body in arriving:
            await auctioneer._take_bid(SimpleNamespace(address=miner), BID.request.decode(body))

    # As if the job had named them all, so that the last bid closes the auction.
    spec = make_spec().model_copy(update={"miners": frozenset(miners)})
    terms, began = make_terms(max_price=10**9), []
    offer = Offer(job=new_salt(), auction=0, units=1000, bond=STAKE, expiry=2**40)
    prices = [1] * LEASES + [random.randrange(1000, 10**9) for _ in miners[LEASES:]]
    arriving = [(m, encode_bid(offer, m, price)) for m, price in zip(miners, prices, strict=True)]
    random.shuffle(arriving)
    node: Any = Mock(connection=poster, books=poster.books, watch=ChainWatch(poster))
    node.network, node.domain, node.account.hire = poster.network, poster.network.domain, hire
    node.peers.verifiers = {}
    auctioneer: Any = Auctioneer(node, Posting.model_construct(terms=terms, spec=spec), Mock())
    auctioneer._make_offer, auctioneer._announce = AsyncMock(return_value=offer), send_bids
    try:
        with patch.object(Signed, "signer", lambda signed, _domain: signed.message.miner):
            await auctioneer.hire(Need(LEASES, 1000, 10), {}, ())
    except ChosenError:
        return clocks() - began[0]
    raise AssertionError("the auction hired nobody")


def main() -> None:
    start_loading()
    with tempfile.TemporaryDirectory() as scratch:
        testnet = Testnet(home := Home(Path(scratch)), Home.default())
        try:
            testnet.start_chain(Size(miners=0), TIMING)
            poster = Connection.open(home, testnet.network, load_key(home.wallet), home.poster_data)
            miners = enrol_miners(home, poster)
            runs = [run_trio(partial(time_auction, poster, miners)) for _ in range(RUNS)]
        finally:
            testnet.down()
    (wall, processor), slowest = np.median(runs, axis=0), np.max(runs, axis=0)[0]
    print(
        f"auction, {len(miners):,} bids for {LEASES} leases: {wall:.2f} s ({processor:.2f} s of "
        f"processor time) as the median of {RUNS} runs, and {slowest:.2f} s at most"
    )


if __name__ == "__main__":
    main()
