"""A real miner that cheats on stages as each job's script says, from task `TURN` on.

python -m tests.end_to_end.stage_cheats CONFIG
"""

import logging
import sys
from pathlib import Path

import numpy as np

from market.base.errors import PeerError, TaskError
from market.compute.stages.calls import StageState
from market.compute.stages.frames import read_frame, write_frame
from node.miner.lease import MinerLeaseDriver
from node.miner.live_calls import LiveCallServer
from node.operator.config import NodeFiles
from node.operator.connecting import connect_node
from node.service import run_node
from node.system.heap import start_loading
from node.system.home import Home
from node.testnet.cheat import noise_like
from node.worker.calls import Open
from tests.scripted import TURN, ScriptedMiner, script_of

SEALS_THE_TRUTH = ("seals_the_truth", "seals_the_truth_and_leaves", "leaves_first")


class CheatingServer(LiveCallServer):
    @property
    def script(self):
        is_time = len(self._worklog) >= TURN
        return script_of(self._blobs.job, "miner") if is_time else None

    async def _ask(self, data, units):
        if self.script == "blames_the_call":
            raise TaskError("the call is bad")
        reply = await super()._ask(data, units)
        return noise_like(reply) if self.script in SEALS_THE_TRUTH else reply

    async def _remember(self, order, reply):
        is_false = self.script == "attests_the_truth"
        await super()._remember(order, noise_like(reply) if is_false else reply)
        if self.script == "leaves_first":
            # It seals before its caller does, and shows the calls to nobody.
            self._blobs.access.hidden |= {order.task.inputs[0]}
            self.driver.leave("it has cheated")

    async def _save(self):
        if self.script in SEALS_THE_TRUTH:
            return None  # So the task is run again, honestly.
        state = await super()._save()
        if self.script == "zeroes_its_weights" and len(self._worklog) == TURN:
            head, arrays = read_frame(StageState, self._store.read(state))
            arrays |= {name: np.zeros_like(a) for name, a in arrays.items() if "value" in name}
            state = self._store.write(write_frame(head, arrays))
            await self._attend(Open(session=self._lease, state=state), state)
        return state

    async def seal_for(self, name):
        if self.script != "seals_the_truth_and_leaves":
            return await super().seal_for(name)
        # It has the lease closed, and keeps its caller waiting until that is done.
        self.driver.leave("it has cheated")
        watch = self.driver.node.watch
        await watch.signal.until(lambda: self._lease not in watch.open_leases)
        raise PeerError("it has left")


class StageCheat(ScriptedMiner):
    driver_class, server_class = MinerLeaseDriver, CheatingServer


if __name__ == "__main__":
    start_loading()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    files = NodeFiles.load(Path(sys.argv[1]))
    run_node(files, connect_node(Home.default(), files), StageCheat)
