"""Keys and signed messages for tests that need a lease but no network."""

from eth_account import Account

from market.base.blobs import digest_of
from market.protocol.arithmetic import EXACT, class_digest
from market.protocol.lease import Delivery, Lease, Order
from market.protocol.messages import Assignment, Bid, Listing, Terms
from market.protocol.proofs import make_result
from market.protocol.signing import Domain, sign
from market.protocol.spec import Spec
from market.protocol.task import Computed, Task
from market.settings.network import Network, Verifier

DOMAIN = Domain(31337, "0x" + "11" * 20)
POSTER, MINER, VERIFIER, STRANGER = (Account.from_key(bytes([n]) * 32) for n in range(1, 5))
WALLET = "0x5aAeb6053F3E94C9b9A09f33669435E7Ef1BeAed"
_PEER = "12D3KooWDpJ7As7BWAwRMfu1VU2WCqNjvq387JEYKDBj4kx6nXTN"
NETWORK = Network(
    version=DOMAIN.version,
    rpc_url="http://127.0.0.1:1",
    chain_id=DOMAIN.chain_id,
    token=DOMAIN.market,
    market=DOMAIN.market,
    threshold=1,
    verifiers=[Verifier(address=VERIFIER.address, peer=f"/ip4/127.0.0.1/tcp/0/p2p/{_PEER}")],
)


def named(name):
    return digest_of(str(name).encode())


def make_task(number=0, units=10):
    return Task(units=units, inputs=(), parameters={"round": number})


def make_spec(**changes):
    values = {
        "kind": "training",
        "work": named("work"),
        "inputs": (),
        "probe": make_task(units=2),
        "effort": 10**9,
        "task_units": 10,
        "task_seconds": 5,
        "max_blob_bytes": 8 << 20,
        "coverage": 50_000,
    }
    return Spec(**values | changes)


def make_terms(**changes):
    values = {
        "poster": POSTER.address,
        "spec": make_spec().digest,
        "committee": (VERIFIER.address,),
        "threshold": 1,
        "shards": 2,
        "budget": 10**6,
        "max_price": 10,
        "fee": 1,
        "deadline": 2**40,
        "salt": named("terms"),
    }
    return Terms(**values | changes)


def make_bid(terms=None, domain=DOMAIN, **changes):
    values = {
        "job": (terms or make_terms()).digest(domain),
        "miner": MINER.address,
        "wallet": WALLET,
        "price": 7,
        "units": 1000,
        "bond": 4000,
        "speed": 10**9,
        "arithmetic": class_digest(EXACT),
        "expiry": 2**40,
        "salt": named("bid"),
    }
    return Bid(**values | changes)


def make_listing(**changes):
    values = {
        "miner": MINER.address,
        "device": "cpu",
        "memory": 1 << 30,
        "speed": 10**9,
        "rate": 10**18,
        "kinds": ("training",),
        "classes": (EXACT,),
        "expiry": 2**40,
    }
    return Listing(**values | changes)


def make_lease(**bid_changes):
    bid = make_bid(**bid_changes)
    return Lease(bid.digest(DOMAIN), make_terms(), bid)


def next_order(worklog, units=10, key=POSTER, **changes):
    task = make_task(len(worklog), units)
    values = {
        "lease": worklog.lease.id,
        "number": len(worklog),
        "previous": worklog.head,
        "task": digest_of(task.encode()),
        "state": worklog.state,
    }
    return Order(assignment=sign(Assignment(**values | changes), key, worklog.domain), task=task)


def computed(order):
    """What a pure function of the task and its carried state gives."""
    assignment = order.assignment.message
    return Computed(
        *(named((part, assignment.task, assignment.state)) for part in Computed._fields)
    )


def true_result(order, domain=DOMAIN):
    return make_result(order, computed(order), domain)


def answer(order, key=MINER, domain=DOMAIN, **lies):
    result = true_result(order, domain).model_copy(update=lies)
    return Delivery(order=order, result=sign(result, key, domain))
