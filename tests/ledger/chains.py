"""Provides a real anvil, a faulty endpoint in front of it, and a lease on it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

from ledger.books import PaymentKind
from ledger.keys import new_key
from market.protocol.messages import Voucher, new_salt
from market.protocol.signing import sign
from node.poster.records.summary import total
from node.runtime.connection import Connection
from node.testnet.genesis import Faucet
from tests.parties import MINER, POSTER, VERIFIER, make_bid, make_terms
from tests.waiting import wait_for

CLOSING_FEE = 20


class LocalChain:
    """A local chain has the contracts deployed, and runs no nodes."""

    def __init__(self, home, network):
        self.home, self.network = home, network
        self.faucet = Faucet(home, network)
        self.view = self.faucet.view
        self.rpc = self.view.chain.ask
        self._funded = set()

    def connect(self, key=None, funded=True, books=None, **changes):
        """Open a party's connection. `changes` apply to that party's copy of the network file."""
        key = key or new_key()
        if funded and key.address not in self._funded:
            self._funded.add(key.address)
            self.faucet.pour(key.address)
        network, data = self.network.model_copy(update=changes), self.home.root / key.address
        return Connection.open(self.home, network, key, data, books)

    @contextmanager
    def by_hand(self):
        """Mine blocks only when the test says so. Yield threads that can wait for them."""
        self.rpc("evm_setAutomine", False)
        with ThreadPoolExecutor(2) as pool:
            try:
                yield pool
            finally:
                self.rpc("evm_setAutomine", True)

    def mine(self, blocks=1):
        for _ in range(blocks):
            self.rpc("evm_mine")

    def age(self, blocks):
        """Add empty blocks, faster than `mine` does."""
        self.rpc("anvil_mine", hex(blocks), "0x0")

    def reorganise(self, depth):
        """Replace the newest blocks with empty ones."""
        self.rpc("anvil_reorg", depth, [])

    def waiting(self):
        """Return the transactions in the pool, once there is one."""

        def pending():
            queues = self.rpc("txpool_content")["pending"].values()
            return [transaction for queue in queues for transaction in queue.values()]

        return wait_for(pending, 30)


def failure(code, message, **more):
    return {"error": {"code": code, "message": message, **more}}


class Proxy(ThreadingHTTPServer):
    """`answer(method, params)` gives a body, a (status, body, headers), "stall" or "hang up"."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = self.forward
        self.methods = []
        self.closing = threading.Event()
        self._upstream = upstream

    def forward(self, method, params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return requests.post(self._upstream, json=request, timeout=30).json()

    def on(self, wanted, fault):
        """Let `fault(params)` answer one method."""
        usual = self.answer
        self.answer = lambda name, params: fault(params) if name == wanted else usual(name, params)

    def fail(self, wanted, *answers):
        """Give these answers to one method, and then true ones."""
        left = list(answers)
        self.on(wanted, lambda params: left.pop(0) if left else self.forward(wanted, params))

    def limit_logs(self, blocks):
        """Refuse a wider range of logs, in the words of Alchemy's free plan."""
        usual = self.answer
        refusal = failure(-32600, f"eth_getLogs takes up to a {blocks} block range")

        def limited(params):
            first, last = (int(params[0].get(end, "0"), 16) for end in ("fromBlock", "toBlock"))
            return (400, refusal, {}) if last - first >= blocks else usual("eth_getLogs", params)

        self.on("eth_getLogs", limited)

    def prune_state(self, depth):
        """Keep the state of only the newest blocks, as most full nodes do."""
        usual = self.answer

        def pruned(method, params):
            if method in ("eth_call", "eth_getTransactionCount") and params[1].startswith("0x"):
                head = int(self.forward("eth_blockNumber", [])["result"], 16)
                if int(params[1], 16) < head - depth:
                    return failure(-32000, "missing trie node")
            return usual(method, params)

        self.answer = pruned


@contextmanager
def open_proxy(upstream):
    with Proxy(upstream) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.methods.append(request["method"])
        answer = self.server.answer(request["method"], request["params"])
        if answer == "stall":
            self.server.closing.wait(30)
        if answer in ("stall", "hang up"):
            return
        status, body, headers = (200, answer, {}) if isinstance(answer, dict) else answer
        if isinstance(body, dict):
            body = json.dumps({"jsonrpc": "2.0", **body, "id": request["id"]}).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Deal:
    """A deal is an open job with one lease."""

    def __init__(self, chain, miner=MINER, wallet=None, terms=None, **bid):
        self.domain, self.wallet = chain.network.domain, wallet or new_key().address
        self.poster, self.miner = chain.connect(POSTER), chain.connect(miner)
        self.terms = make_terms(
            salt=new_salt(), deadline=chain.view.chain.now() + 100, **terms or {}
        )
        bid = make_bid(self.terms, self.domain, miner=miner.address, wallet=self.wallet, **bid)
        self.miner.account.stake(bid.bond)
        self.poster.account.open(self.terms)
        self.poster.account.hire(self.terms, [sign(bid, miner, self.domain)])
        self.poster.books.follow(chain.view)
        self.lease = self.poster.books.lease(bid.digest(self.domain))

    def voucher(self, units, final=False):
        counts = Voucher(
            lease=self.lease.id, earned=units, judged=units, is_final=final, proved=int(final)
        )
        return sign(counts, VERIFIER, self.domain)

    def finish(self, units):
        self.poster.account.redeem(self.lease, {VERIFIER.address: self.voucher(units, final=True)})

    def outlive(self, chain):
        """Let the lease's claim window end."""
        end = self.terms.deadline + chain.view.claim_window()
        chain.rpc("evm_setNextBlockTimestamp", max(end, chain.view.chain.now()) + 1)
        chain.mine()

    def close(self):
        """Close the job, check that its totals balance, and return them by kind."""
        self.poster.account.close(self.terms)
        self.poster.books.follow(self.poster.view)
        assert not self.poster.books.reader(self.poster.view).lacks_urgently
        payments = self.poster.books.payments(self.lease.bid.job)
        totals = {kind.value: total(payments, kind) for kind in PaymentKind}
        assert totals["escrow"] + totals["compensation"] == (
            totals["pay"] + totals["fee"] + totals["refund"] + totals["surplus"]
        )
        assert totals["bond"] == totals["unbond"] + totals["compensation"] + totals["burn"]
        return totals
