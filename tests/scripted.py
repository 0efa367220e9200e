"""A real node that misbehaves as each job's script says: `python tests/scripted.py CONFIG`.

A test writes the script's name into the job's folder. The miner bids on no other jobs.
"""

import json
import logging
import os
import shutil
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import trio
from safetensors.numpy import load

from ledger.auditor import Auditor
from market.base.errors import PeerError, TaskError
from market.compute.batch.groups import pack_outcomes, unpack_outcomes
from market.compute.batch.work import read_work
from market.compute.program.tensors import write_safetensors
from market.compute.training.compression import codec_of
from market.compute.training.plan import Training
from market.protocol.arithmetic import INEXACT
from market.protocol.lease import Delivery
from market.protocol.messages import new_salt
from market.protocol.miner_lease import Probe
from market.protocol.task import Computed
from market.protocol.wire import DELIVER
from node.miner.bidder import Bidder
from node.miner.lease import MinerLeaseDriver
from node.operator.config import NodeFiles
from node.operator.connecting import connect_node
from node.service import run_node
from node.system.heap import start_loading
from node.system.home import Home
from node.system.waiting import each
from node.testnet.cheat import Cheat, FakingDriver, noise_like
from node.verifier.lease import VerifierLeaseDriver
from node.verifier.replayer import WorkerReplayer
from node.worker.calls import Run, WorkerCall

TURN = 4
"""The task at which a script that starts honestly changes its ways."""
FIRST_FAKE = 20
"""A miner that fakes one output in a thousand starts with this one of its lease."""
FULL_DISK = "full-disk"
"""While the home has a file of this name, the scripted verifier finds its disk full."""


def script_of(job, role):
    path = Home.default().jobs / job / role
    return path.read_text() if path.exists() else None


def rewritten(store, blob, **changes):
    """A blob with some of its arrays changed."""
    arrays = load(store.read(blob))
    for name, change in changes.items():
        key = name if name in arrays else "." + name
        arrays[key] = change(arrays[key]).astype(arrays[key].dtype)
    return store.write(write_safetensors(arrays))


def restamped(store, output):
    return rewritten(store, output, stamp=lambda _: np.frombuffer(os.urandom(32), "u1"))


class ScriptedDriver(FakingDriver):
    @property
    def script(self):
        return script_of(self.blobs.job, "miner")

    async def carry_out(self, work):
        result = await super().carry_out(work)
        if isinstance(work, Probe) and self.script == "other_probe":
            return result.model_copy(update={"output": INEXACT})
        return result

    async def _send(self, send):
        is_turn = send.method is DELIVER and send.request.number == TURN
        if self.script == "two_faced" and is_turn and send.to == self.state.party.verifiers[0]:
            true = send.request.result.message
            output = rewritten(self.blobs.store, true.output, exact=np.negative)
            false = self.state.party.sign(true.model_copy(update={"output": output}))
            send = send._replace(request=Delivery(order=send.request.order, result=false))
        return await super()._send(send)

    async def compute(self, order):
        self.store, self.number = self.blobs.store, order.assignment.message.number
        return await getattr(self, self.script.removeprefix("inexact_"))(order)

    async def answer(self, blobs, call, units):
        is_honest = self.script != "noise" and len(self.worklog) < TURN
        reply = await MinerLeaseDriver.answer(self, blobs, call, units)
        return reply if is_honest else noise_like(reply)

    async def honest(self, order):
        return await MinerLeaseDriver.compute(self, order)

    power_cut = other_probe = two_faced = honest

    async def fake(self, order):
        return await FakingDriver.compute(self, order)

    async def refuses(self, order):
        raise TaskError("the loss diverged")

    async def copies_the_data(self, order):
        """Lists the chunks that its task does not read, and which it got."""
        await self.blobs.fetch_inputs(self.sources)
        others = {c.digest for shard in self.training.chunks for c in shard} - {*order.task.inputs}
        others -= {*self.spec.probe.inputs, *order.task.upcoming}
        sources = [*self.sources, *await self.node.overlay.dht.holders(self.blobs.job)]
        await each(partial(self.blobs.fetch, blob, sources, "data") for blob in others)
        copied = {blob: blob in self.store for blob in others}
        folder = Home.default().jobs / self.blobs.job
        (folder / f"copied-{self.lease.id}").write_text(json.dumps(copied))
        return await self.honest(order)

    async def slow(self, order):
        await trio.sleep(0.05 * order.task.units)
        return await self.honest(order)

    async def late(self, order):
        return await (self.honest if self.number < TURN else self.fake)(order)

    async def one_in_a_thousand(self, order):
        true, units = await self.honest(order), order.task.units
        if (index := (FIRST_FAKE - self.worklog.units) % 1000) >= units:
            return true
        work = read_work(self.spec.kind, self.store.read(self.spec.work))
        outcomes = unpack_outcomes(self.store.read(true.output), work, units)
        outcomes[index] = replace(outcomes[index], stdout=b"a fake")
        return true._replace(output=self.store.write(pack_outcomes(outcomes)))

    async def last_round(self, order):
        is_last = order.task.parameters["round"] == len(self.training.rounds) - 1
        return await (self.fake if is_last else self.honest)(order)

    async def half_the_steps(self, order):
        (phase,) = self.training.phases
        phases = (phase.model_copy(update={"steps": phase.steps // 2}),)
        return await self.run_as(order, {"phases": phases}, {"units": order.task.units // 2})

    async def wrong_data(self, order):
        held = tuple(
            c for each in self.training.chunks for c in each if c.digest in order.task.inputs
        )
        changes = {"seed": self.training.seed + 1, "chunks": (held,) * self.training.shards}
        return await self.run_as(order, changes, {})

    async def low_precision(self, order):
        await self.honest(order)
        task = order.task
        rounded = rewritten(self.store, task.inputs[0], weights=lambda w: w.astype(np.float16))
        parameters = task.parameters | {"checkpoint": rounded}
        return await self.run_as(
            order, {}, {"inputs": (rounded, *task.inputs), "parameters": parameters}
        )

    async def copy(self, order):
        true = await self.honest(order)
        if self.number < TURN:
            return true
        parts = order.task.recipes[0].step.parts
        return true._replace(output=parts[1 - order.task.parameters["shard"]])

    async def other_update(self, order):
        true = await self.honest(order)
        if self.number < TURN:
            return true
        return true._replace(output=self.scaled(true.output, -1))

    def scaled(self, output, factor):
        codec, blob = codec_of(self.training), self.store.read(output)
        update, stamp = codec.decode(blob), load(blob)[".stamp"].tobytes()
        change = factor * update.dense(self.training.layout.parameters)
        return self.store.write(codec.encode(change, update.buffers, stamp))

    async def nan(self, order):
        true = await self.honest(order)
        if self.number < TURN:
            return true
        return true._replace(output=rewritten(self.store, true.output, exact=lambda a: a * np.nan))

    async def silent(self, order):
        computed = await self.other_update(order)
        self.blobs.access.hidden |= {computed.state}
        return computed

    async def forged_state(self, order):
        """Huge second moments make every later update zero, with nothing to compute."""
        if self.number > TURN:
            last = self.worklog.deliveries[-1].result.message
            return Computed(self.scaled(last.output, 0), last.state, new_salt())
        output, state, secret = await self.honest(order)
        if self.number == TURN:
            state = rewritten(self.store, state, square=lambda values: values + 1e30)
        return Computed(output, state, secret)

    async def not_deterministic(self, order):
        true = await self.honest(order)
        return true._replace(output=restamped(self.store, true.output))

    @property
    def training(self):
        return Training.decode(self.store.read(self.spec.work))

    async def run_as(self, order, training_changes, task_changes):
        await self.honest(order)
        work = self.store.write(self.training.model_copy(update=training_changes).encode())
        task = order.task.model_copy(update=task_changes)
        call = WorkerCall(kind="training", work=work, action=Run(task=task, state=None))
        inputs = (work, *self.spec.inputs, *task.inputs)
        return (await (await self.worker()).call(call, self.store, inputs, 60)).computed

    async def assign(self, caller, order):
        traffic = await super().assign(caller, order)
        if self.script == "power_cut" and order.assignment.message.number == TURN:
            os.kill(os.getpid(), signal.SIGKILL)
        return traffic


class ScriptedBidder(Bidder):
    async def _choose_arithmetic(self, announcement):
        script = script_of(announcement.offer.message.job, "miner")
        if script is None:
            raise PeerError("it has no script")
        chosen = await super()._choose_arithmetic(announcement)
        return INEXACT if script.startswith("inexact_") else chosen


class ScriptedMiner(Cheat):
    bidder_class = ScriptedBidder
    driver_class = ScriptedDriver

    def asking(self, rate):
        """Low enough to win whatever its reputation."""
        return super().asking(rate) // 4


def script_the_verifier():
    replay, check, judge = WorkerReplayer.replay, Auditor._check_last, Auditor.judge
    selects = Auditor._selects

    def passes_everything(auditor):
        return script_of(auditor._replayer._blobs.job, "verifier") == "passes_everything"

    async def scripted_replay(replayer, order, **options):
        result, store = await replay(replayer, order, **options), replayer._blobs.store
        match script_of(replayer._blobs.job, "verifier"):
            case "accuses_everyone":
                return result._replace(output=INEXACT)
            case "dawdles":
                await trio.sleep(0.25)
            case "not_deterministic":
                return result._replace(output=restamped(store, result.output))
        return result

    async def scripted_check(auditor, chain, *, trusts_state):
        if passes_everything(auditor):
            return None
        return await check(auditor, chain, trusts_state=trusts_state)

    async def scripted_judge(auditor, evidence):
        return None if passes_everything(auditor) else await judge(auditor, evidence)

    def scripted_selects(auditor, chain):
        if script_of(auditor._replayer._blobs.job, "verifier") == "draws_only_the_first":
            return len(chain) == 1
        return selects(auditor, chain)

    def scripted_report(driver):
        if script_of(driver.blobs.job, "verifier") == "hides_its_vouchers":
            return report(driver).model_copy(update={"voucher": None})
        return report(driver)

    def scripted_usage(folder):
        is_full = (Home.default().root / FULL_DISK).exists()
        return usage(folder)._replace(free=0) if is_full else usage(folder)

    report, usage = VerifierLeaseDriver.report, shutil.disk_usage
    VerifierLeaseDriver.report, shutil.disk_usage = scripted_report, scripted_usage
    WorkerReplayer.replay, Auditor._selects = scripted_replay, scripted_selects
    Auditor._check_last, Auditor.judge = scripted_check, scripted_judge


if __name__ == "__main__":
    start_loading()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    files = NodeFiles.load(Path(sys.argv[1]))
    if files.config.role == "verifier":
        script_the_verifier()
    role = ScriptedMiner if files.config.role == "miner" else None
    run_node(files, connect_node(Home.default(), files), role)
