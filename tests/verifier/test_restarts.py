"""What a verifier believes of its own books when it starts."""

import math
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, patch

import pytest
import trio

from ledger.books import Books
from market.base.errors import PeerError
from market.protocol.lease import Party, Worklog
from market.protocol.wire import DELIVER, Introduction
from node.system.waiting import Signal
from node.verifier.verifier import Verifier
from tests.parties import (
    DOMAIN,
    MINER,
    NETWORK,
    POSTER,
    VERIFIER,
    answer,
    make_lease,
    make_spec,
    named,
    next_order,
)
from tests.verifier.audits import audit, history

POSTING = SimpleNamespace(spec=make_spec(), card=None)


@pytest.fixture
def books(tmp_path):
    return Books(tmp_path / "books.sqlite")


@asynccontextmanager
async def started(books, leases, folder):
    """Gives a way to introduce a lease to a verifier that started at block 10."""

    async def store_posting(job, posting):
        postings[job] = posting

    async def attend(_serves, hold):
        for lease in leases:
            nursery.start_soon(hold, lease)

    async def introduce(lease, key):
        request = Introduction.model_construct(lease=lease.id, posting=POSTING)
        return await verifier._find(Mock(address=key.address), request)

    postings, open_leases = {}, {lease.id: lease for lease in leases}
    books.posting = postings.get
    network = NETWORK.model_copy(update={"rate": "0"})
    node = Mock(key=VERIFIER, address=VERIFIER.address, domain=DOMAIN, network=network)
    node.books, node.store_posting, node.attend = books, store_posting, attend
    node.committee, node.peers.call = lambda _: [], AsyncMock(side_effect=PeerError)
    node.workers = Mock(kinds=("training",), memory=1 << 30)
    node.join_job = lambda *_: nullcontext(Mock(blobs=Mock(fetch=AsyncMock())))
    node.watch = Mock(open_leases=open_leases, signal=Signal(), trouble=None, block=10)
    node.watch.open_lease = AsyncMock(side_effect=open_leases.get)
    node.watch.now, node.watch.block_seconds, node.peers.verifiers = lambda: 0, 0, {}
    node.party = lambda _: Party(VERIFIER, VERIFIER.address, DOMAIN, (), poll=1)
    with patch("node.verifier.verifier.serve_log"), patch("node.verifier.lease.Contact"):
        verifier = Verifier(node, None, folder)
        async with trio.open_nursery() as nursery:
            await verifier._attend()
            yield introduce
            nursery.cancel_scope.cancel()


async def test_a_newer_lease_does_not_hide_that_the_books_of_an_older_one_are_lost(books, tmp_path):
    old, new = replace(make_lease(), block=5), replace(make_lease(salt=named("new")), block=15)
    async with started(books, [old, new], tmp_path) as introduce:
        assert (await introduce(new, MINER)).state.unsure_until == -math.inf
        assert (await introduce(old, POSTER)).state.unsure_until == math.inf


async def test_it_takes_no_result_that_its_final_voucher_from_before_would_void(books, tmp_path):
    lease = make_lease()
    auditor, _ = await audit(books, history(0))
    await auditor.final_voucher()
    delivery = answer(next_order(Worklog(lease, POSTING.spec, DOMAIN)))
    async with started(books, [lease], tmp_path) as introduce:
        driver = await introduce(lease, MINER)
        with pytest.raises(PeerError, match="takes no more results"):
            await driver.answer(Mock(address=MINER.address), DELIVER, delivery)
