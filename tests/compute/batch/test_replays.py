"""Each kind of task repeats bit for bit in true processes that have different hash seeds.

Other tests fork their workers from one server, so those share a hash seed and a heap's layout.
"""

import os
from contextlib import AsyncExitStack
from functools import partial

import psutil
import pytest

from market.base.blobs import digest_of
from market.compute.batch.groups import group_task, pack_inputs, unpack_outcomes
from market.compute.batch.work import WasmWork
from market.compute.stages.runner import first_state
from market.compute.stages.work import StageWork
from market.protocol.runs import Tally, log_entry, log_header
from node.poster.stages.probe import Probe
from node.worker.calls import Run, WorkerCall
from node.worker.client import open_worker
from node.worker.containers.client import open_container_worker
from tests.commands import processes_under
from tests.compute.batch.calls import PODMAN
from tests.forks.client import not_forking
from tests.worker.jobs import architecture_job

pytestmark = pytest.mark.slow


def with_hash_seed(seed, command, launch):
    words, variables = command(launch)
    return words, variables | {"PYTHONHASHSEED": seed}


async def replay(folder, opener, store, tasks):
    """Run each chain of tasks in two workers, and return each task's result, which both gave."""
    found = []
    async with AsyncExitStack() as stack:
        stack.enter_context(not_forking())
        for seed in "12":
            worker = await stack.enter_async_context(opener(folder / seed))
            worker.command = partial(with_hash_seed, seed, worker.command)
            found.append(own := [])
            for kind, work, inputs, chain in tasks:
                blob, state = store.write(work.encode()), None
                for task in chain:
                    call = WorkerCall(kind=kind, work=blob, action=Run(task=task, state=state))
                    blobs = blob, *inputs, *task.inputs, *filter(None, [state])
                    own.append((await worker.call(call, store, blobs, 120)).computed)
                    state = own[-1].state
            (process,) = set(processes_under(folder / seed)) & set(psutil.Process().children())
            assert (process.ppid(), process.environ()["PYTHONHASHSEED"]) == (os.getpid(), seed)
    assert found[0] == found[1]
    return found[0]


def training_tasks(store):
    for name in ("cnn", "transformer", "wide"):
        job = architecture_job(name)
        for blob in job.blobs.values():
            store.write(blob)
        chain = [job.training.task(index, 0, job.first) for index in range(2)]
        yield "training", job.training, job.training.inputs, chain


def stage_tasks(store):
    """Make two runs of passes and steps. The second starts from the first's state."""
    probe, lease, chain = Probe.of(False, store.write), digest_of(b"lease"), []
    work = StageWork(training=True, stages=(probe.holding,))
    calls = probe.calls(work)
    for number, snapshot in enumerate([store.write(first_state(0)), None]):
        tally = Tally.start(lease, number)
        for call, units in calls:
            tally = tally.with_call(call, units)
        store.write(log_header(lease, number) + b"".join(log_entry(call) for call, _ in calls))
        chain.append(tally.task(snapshot, probe.holding.blobs))
    return "stage", work, (), chain


def batch_tasks(store, work, deeds):
    task = group_task(store.write(pack_inputs(deeds)), len(deeds))
    return work.kind, work, work.inputs, [task]


async def test_training_stages_and_wasm(tmp_path, store, module):
    variables = tuple(f"NAME_{number}=x" for number in range(9))
    work = WasmWork(module=store.write(module), fuel=10**7, environment=variables)
    deeds = [b"look", b"draw", b"sleep 5", b"exit 3", b"loop"]
    tasks = [*training_tasks(store), stage_tasks(store), batch_tasks(store, work, deeds)]
    results = await replay(tmp_path, partial(open_worker, eager=False), store, tasks)
    assert len({each.output for each in results}) == len(results) == 9
    assert len({each.secret for each in results}) == 9
    assert not any(each.secret in store for each in results)
    outcomes = unpack_outcomes(store.read(results[-1].output), work, len(deeds))
    assert [each.stop or each.exit_code for each in outcomes] == [0, 0, 0, 3, "fuel"]


async def test_a_container_that_repeats_itself(tmp_path, store, contained):
    tasks = [batch_tasks(store, contained, [b"echo same", b"exit 3"])]
    opener = partial(open_container_worker, settings=PODMAN)
    (result,) = await replay(tmp_path, opener, store, tasks)
    outcomes = unpack_outcomes(store.read(result.output), contained, 2)
    assert [(each.exit_code, each.stdout) for each in outcomes] == [(0, b"same"), (3, b"")]
