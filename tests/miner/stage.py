"""A miner with no sockets, chain or processes."""

from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, patch

from ledger.chain.contracts import Stake
from market.protocol.arithmetic import EXACT
from market.protocol.lease import Lease, Party
from market.protocol.messages import Offer, new_salt
from market.protocol.wire import BID, CLASSES, Classes
from market.settings.reading import validate_settings
from node.miner.miner import Miner
from node.operator.config import NodeConfig, NodeFiles
from node.worker.calls import Ready
from node.worker.pool import Slot, Workers
from tests.parties import DOMAIN, MINER, NETWORK, WALLET, make_spec, make_terms

SPEED = 4 * 10**9
"""At which a unit of the tests' spec is expected to take a second."""


def configured(**values):
    return validate_settings({"wallet": WALLET} | values, NodeConfig, source="test", folder=Path())


def fake_slot(device):
    ready = Ready(arithmetic=EXACT, speed=SPEED)
    worker = AsyncMock(memory=1 << 30, ready=AsyncMock(return_value=ready))
    return Slot(device, worker)


class Stage:
    def __init__(self, devices, stake, network, values):
        self.bids, self.closed, self.now = [], set(), 1000
        self.hand_offs = {}
        self.classes = (EXACT,)
        """The verifiers have these."""
        node = self.node = Mock(key=MINER, address=MINER.address, network=network, domain=DOMAIN)
        node.workers = Workers([fake_slot(device) for device in devices])
        node.watch = Mock(open_leases={}, trouble=None, refresh=AsyncMock(), now=lambda: self.now)
        node.watch.confirmation_seconds, node.watch.find_verifiers = 0, AsyncMock()
        node.books.is_job_open = lambda job: job not in self.closed
        node.watch.is_job_open = AsyncMock(side_effect=node.books.is_job_open)
        node.connection.view.stake_of = lambda _: Stake(stake, 0)
        node.connection.view.hand_off = self.hand_offs.get
        node.committee = lambda terms: terms.committee
        node.party = lambda _: Party(MINER, MINER.address, DOMAIN, (), poll=1)
        node.peers.verifiers = {}
        node.store_posting, node.peers.call = AsyncMock(), self._call
        self.miner = Miner(node, NodeFiles(Path("node.toml"), configured(**values)))

    async def offer(self, job=None, units=10, spec=None, bond=100, **terms):
        """The miner's bid, if it makes one."""
        job = job or new_salt()
        offer = Offer(job=job, auction=0, units=units, bond=bond, expiry=self.now + 700)
        terms = {"budget": 10**20} | terms
        terms = make_terms(**{"max_price": 2 * 10**15, "deadline": self.now + 3600} | terms)
        posting = SimpleNamespace(terms=terms, spec=make_spec(**spec or {}))
        before = len(self.bids)
        await self.miner.bidder._bidding.acquire()
        await self.miner.bidder._consider(Mock(posting=posting, offer=Mock(message=offer)))
        return next((bid for bid in self.bids[before:] if bid.job == job), None)

    def hire(self, bid, **changes):
        bid = bid.model_copy(update=changes)
        lease = Lease(bid.digest(DOMAIN), make_terms(), bid)
        self.node.watch.open_leases[lease.id] = lease
        return lease

    async def _call(self, _contact, method, request, seconds=None):
        if method is BID:
            self.bids.append(request.message)
        return Classes(names=self.classes) if method is CLASSES else None


@asynccontextmanager
async def staged(devices=("cpu",), stake=10**6, network=NETWORK, **values):
    with patch("node.miner.bidder.is_connected", return_value=True):
        yield Stage(devices, stake, network, values)
