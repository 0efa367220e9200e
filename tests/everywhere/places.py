"""Train the jobs of a folder in other processes: emulated ones, another Python, or a rig."""

import json
import subprocess
from functools import partial

import trio

from node.blobs.store import BlobStore
from node.worker.calls import Run, WorkerCall
from node.worker.client import plan_launch
from node.worker.rig.client import Rig
from node.worker.rig.settings import RigSettings
from tests.everywhere.arm import SOURCE
from tests.everywhere.training import digests

INTEL = ("qemu-x86_64", "-cpu", "Haswell-v4")


def digests_by(python, folder, steps, machine="cpu", threads=2, **options):
    command = [*python, "-m", "tests.everywhere.training", folder, steps, machine, threads]
    options = {"cwd": SOURCE, "timeout": 3600, "capture_output": True} | options
    done = subprocess.run(list(map(str, command)), check=False, **options)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


async def digests_on_a_rig(folder, steps):
    """The two ranks have different kernels."""
    store = BlobStore(folder / "store")
    launch = plan_launch(folder / "rig", "cpu", 1 << 30, 1, sandbox=True)
    rig = Rig(launch, RigSettings(ranks=["cpu", "cpu:plain"], min_gain=0))

    def run(work, blobs, task, state):
        inputs = [store.write(blob) for blob in [*blobs.values(), *filter(None, [state])]]
        action = Run(task=task, state=state and inputs[-1])
        call = WorkerCall(kind="training", work=work, action=action)
        made = trio.from_thread.run(rig.call, call, store, inputs, 600).computed
        return store.read(made.output), store.read(made.state), bytes.fromhex(made.secret[2:])

    try:
        found = await trio.to_thread.run_sync(digests, folder, steps, partial(partial, run))
    finally:
        await rig.stop()
    assert rig.shared_tasks == rig.tasks > 0
    return found
