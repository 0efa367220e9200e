"""What a node asks of its RPC endpoint: in a day with no work, and to join an old network.

    python -m benchmarks.idle

A real anvil holds the contracts, and a proxy adds empty blocks by a virtual clock.
"""

import tempfile
import time
from pathlib import Path

import trio

from ledger.keys import load_key
from market.settings.network import Timing
from node.operator.deploy import DeploymentPlan, deploy_network
from node.runtime.watch import ChainWatch
from node.system.home import Home
from node.testnet.genesis import Size
from node.testnet.testnet import Testnet
from tests.ledger.chains import Deal, LocalChain, open_proxy
from tests.ledger.steady import SteadyChain, measure_idling
from tests.parties import NETWORK

DAY = 86_400
PACES = [(0.25, 6), (2, 6), (2, 0), (12, 6), (12, 0), (60, 1)]
"""Seconds between blocks, and confirmations."""


def idle(chain: LocalChain, block_seconds: float, confirmations: int) -> None:
    with open_proxy(chain.network.rpc_url) as proxy:
        proxy.answer = (steady := SteadyChain(proxy.forward, block_seconds)).answer
        node = chain.connect(
            funded=False, rpc_url=proxy.url, confirmations=confirmations, timing=Timing()
        )
        day = measure_idling(node, steady, seconds=3600)
    print(
        f"{block_seconds:g} s blocks, {confirmations} confirmations: {day.requests:,.0f} requests "
        f"and {day.credits:,.0f} credits a day, at most {day.lag_seconds:g} s behind"
    )


def join(chain: LocalChain, days: int) -> None:
    with open_proxy(chain.network.rpc_url) as proxy:
        proxy.answer = (steady := SteadyChain(proxy.forward, block_seconds=2)).answer
        proxy.limit_logs(10)
        steady.seconds, started = days * DAY, time.monotonic()
        node = chain.connect(funded=False, rpc_url=proxy.url, confirmations=6)
        trio.run(ChainWatch(node).refresh)
        seconds = time.monotonic() - started
    print(f"Joining after {days} days: {len(proxy.methods)} requests, {seconds:.1f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        testnet = Testnet(Home(Path(folder)))
        try:
            testnet.start_chain(Size(miners=0), Timing())
            # A deal's job names the tests' own verifier, so the market must hold that one.
            home, first = testnet.home, testnet.network
            holder = load_key(testnet.files.faucet_key)
            plan = DeploymentPlan(NETWORK.verifiers, first.token, closing_fee="0")
            chain = LocalChain(home, deploy_network(home, holder, first.rpc_url, plan))
            Deal(chain)
            for pace in PACES:
                idle(chain, *pace)
            for days in (1, 30, 365):
                join(chain, days)
        finally:
            testnet.down()


if __name__ == "__main__":
    main()
