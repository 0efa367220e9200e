import subprocess

from market.compute.batch.groups import group_task, pack_inputs, unpack_outcomes
from node.worker.calls import Run, WorkerCall
from node.worker.containers.settings import Containers

PODMAN = Containers(engine="podman", runtime="runc", registries=("localhost",))


async def run_group(worker, store, work, inputs, seconds=120, **fields):
    """Make the call as a miner does."""
    group, blob = store.write(pack_inputs(inputs)), store.write(work.encode())
    action = Run(task=group_task(group, len(inputs)), state=None)
    call = WorkerCall(kind=work.kind, work=blob, action=action, **fields)
    product = await worker.call(call, store, (blob, group, *work.inputs), seconds)
    return unpack_outcomes(store.read(product.blobs["output"]), work, len(inputs))


def podman(*words, tries=1):
    for _ in range(tries):
        done = subprocess.run(["podman", *words], capture_output=True, text=True, timeout=60)
        if done.returncode == 0:
            return done.stdout
    raise AssertionError(done.stderr)
