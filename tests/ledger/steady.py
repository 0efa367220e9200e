"""Makes a chain's blocks by a virtual clock, and measures what a node spends on watching it."""

from dataclasses import dataclass
from unittest.mock import patch

import trio
from trio.testing import MockClock

from node.runtime.watch import ChainWatch

FREE_CREDITS = 3_000_000
"""Infura's free plan allows this much in a day."""
_DAY = 86_400
_WARM_UP_SECONDS = 30


class SteadyChain:
    """Answers for a proxy, and adds an empty block after the real chain's head at a fixed pace."""

    def __init__(self, forward, block_seconds):
        self.seconds = self.requests = self.credits = 0
        self.block_seconds = block_seconds
        self._forward = forward
        self._last = forward("eth_getBlockByNumber", ["latest", False])["result"]
        self._real = int(self._last["number"], 16)

    @property
    def height(self):
        return self._real + int(self.seconds / self.block_seconds)

    def answer(self, method, params):
        self.requests += 1
        self.credits += 255 if method == "eth_getLogs" else 80
        if method == "eth_blockNumber":
            return {"result": hex(self.height)}
        if method == "eth_getBlockByNumber":
            number = self.height if params[0] == "latest" else int(params[0], 16)
            if number > self._real:
                return {"result": self._block(number)}
        elif method == "eth_getLogs":
            (query,) = params
            if "blockHash" in query:
                if int(query["blockHash"], 16) <= self.height:
                    return {"result": []}
            elif int(query["fromBlock"], 16) > self._real:
                return {"result": []}
            else:
                params = [{**query, "toBlock": self._at_most_real(query["toBlock"])}]
        elif method in ("eth_call", "eth_getTransactionCount") and params[1].startswith("0x"):
            params = [params[0], self._at_most_real(params[1])]
        return self._forward(method, params)

    def _at_most_real(self, block):
        return hex(min(int(block, 16), self._real))

    def _block(self, number):
        seconds = int((number - self._real) * self.block_seconds)
        return {
            "number": hex(number),
            "hash": f"0x{number:064x}",
            "parentHash": f"0x{number - 1:064x}" if number - 1 > self._real else self._last["hash"],
            "timestamp": hex(int(self._last["timestamp"], 16) + seconds),
            "transactions": [],
        }


@dataclass(frozen=True)
class Day:
    requests: float
    credits: float
    lag_seconds: float
    """The books fell at most this far behind what the chain had confirmed."""


def measure_idling(connection, chain, seconds):
    """Run the node's watch for so many virtual seconds, and scale its cost to a day."""

    async def at_once(function, *args, **kwargs):
        await trio.lowlevel.checkpoint()
        return function(*args, **kwargs)

    async def run():
        watch, lag, start = ChainWatch(connection), 0, chain.seconds
        await watch.refresh()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch.run)
            for second in range(-_WARM_UP_SECONDS, seconds):
                if second == 0:
                    chain.requests = chain.credits = lag = 0
                await trio.sleep(1)
                chain.seconds = start + trio.current_time()
                assert watch.trouble is None
                lag = max(lag, chain.height - connection.network.confirmations - watch.block)
            nursery.cancel_scope.cancel()
        days = seconds / _DAY
        return Day(chain.requests / days, chain.credits / days, lag * chain.block_seconds)

    # The virtual clock would run on while a thread waits for an answer.
    with patch("node.runtime.watch.blocking", at_once):
        return trio.run(run, clock=MockClock(autojump_threshold=0))
