"""A miner that underbids and fakes: `python -m node.testnet.cheat CONFIG`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from market.base.record import Digest
from market.compute.batch.groups import Outcome, pack_outcomes
from market.compute.stages.calls import Reply
from market.compute.stages.frames import read_frame, write_frame
from market.protocol.lease import Order
from market.protocol.messages import new_salt
from market.protocol.task import Computed
from node.miner.lease import MinerLeaseDriver
from node.miner.miner import Miner
from node.operator.config import NodeFiles
from node.operator.connecting import connect_node
from node.service import run_node
from node.system.heap import start_loading
from node.system.home import Home
from node.system.waiting import blocking


class FakingDriver(MinerLeaseDriver):
    async def compute(self, order: Order) -> Computed:
        if self.blobs.spec.traits.is_batch:
            faked = pack_outcomes([Outcome(0, b"0")] * order.task.units)
            output = await blocking(self.blobs.store.write, faked)
        else:
            # The probe's update is well formed and costs nothing more. Only a replay can tell.
            output = (await self.computer.probe(await self.worker(), (), "data")).output
        return Computed(output, state=new_salt(), secret=new_salt())

    async def answer(self, blobs: Sequence[Digest], call: bytes, units: int) -> bytes | None:
        reply = await super().answer(blobs, call, units)
        return reply and noise_like(reply)


def noise_like(reply: bytes) -> bytes:
    """A stage's reply of the right shape, with random numbers in it."""
    head, arrays = read_frame(Reply, reply)
    for name, array in arrays.items():
        if array.dtype.kind == "f":
            arrays[name] = np.random.default_rng().standard_normal(array.shape).astype(array.dtype)
    return write_frame(head, arrays)


class Cheat(Miner):
    driver_class: type[MinerLeaseDriver] = FakingDriver

    def asking(self, rate: int) -> int:
        return rate // 2


def main() -> None:
    start_loading()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    files = NodeFiles.load(Path(sys.argv[1]))
    run_node(files, connect_node(Home.default(), files), Cheat)


if __name__ == "__main__":
    main()
