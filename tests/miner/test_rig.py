"""Real ranks in their sandboxes, against one process."""

import os
import sys
from contextlib import asynccontextmanager

import numpy as np
import psutil
import pytest
import torch
import trio
from torch import nn

from market.base.errors import TaskError, WorkerError
from node.blobs.store import BlobStore
from node.worker.calls import Run, WorkerCall
from node.worker.client import open_worker, plan_launch
from node.worker.rig.client import Rig
from node.worker.rig.settings import RigSettings
from tests.commands import processes_under
from tests.compute.training.conftest import prepare_arrays

pytestmark = pytest.mark.slow
X = np.random.default_rng(0).standard_normal((120, 6), np.float32)
SSH = """#!/bin/sh
while [ "$1" != -- ]; do shift; done
[ -e "$0.$2" ] || { echo "ssh: Could not resolve hostname $2" >&2; exit 255; }
exec sh -c "$3"
"""
OTHER_RELEASE = "import node.worker.__main__ as worker; worker.EXACT = 'exact 0'; worker.main()"


class Job:
    """It has dropout, BatchNorm, a clipped gradient and a frozen layer."""

    def __init__(self, folder, parts, **train):
        torch.manual_seed(0)
        module = nn.Sequential(
            nn.Linear(6, 257).requires_grad_(False),
            nn.Linear(257, 259),
            nn.BatchNorm1d(259),
            nn.ReLU(inplace=True),
            nn.Dropout(0.3),
            nn.Linear(259, 3),
        )
        train = {"batch_size": 5, "round_steps": 3, "clip": 0.1, "density": 1} | train
        self.local = prepare_arrays(module, X, X[:, :3].argmax(1), accumulate=parts, **train)
        self.store = BlobStore(folder / "blobs")
        for blob in self.local.blobs.values():
            self.store.write(blob)

    def with_changes(self, **changes):
        self.local.training = self.local.training.model_copy(update=changes)
        return self

    async def run(self, worker, rounds=2):
        training, state, results = self.local.training, None, []
        work = self.store.write(training.encode())
        for index in range(rounds):
            task = training.task(index, 0, self.local.first)
            call = WorkerCall(kind="training", work=work, action=Run(task=task, state=state))
            inputs = work, *training.inputs, *task.inputs, *filter(None, [state])
            results.append((await worker.call(call, self.store, inputs, 60)).computed)
            state = results[-1].state
        return results


@asynccontextmanager
async def rig_of(folder, **settings):
    launch = plan_launch(folder / "rig", "cpu", 1 << 30, 1, sandbox=True)
    rig = Rig(launch, RigSettings(**{"min_gain": 0} | settings))
    try:
        yield rig
    finally:
        await rig.stop()
    assert not processes_under(folder / "rig")


def ranks_of(folder):
    return sorted(processes_under(folder / "rig"), key=lambda each: each.cmdline()[-1])


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    """Jobs by their count of parts, each with what one process gives."""

    async def solve():
        async with open_worker(folder / "worker", threads=2) as worker:
            jobs = {parts: Job(folder, 2).with_changes(accumulate=parts) for parts in (1, 2, 3, 7)}
            return {parts: (job, await job.run(worker)) for parts, job in jobs.items()}

    folder = tmp_path_factory.mktemp("solved")
    return trio.run(solve)


async def test_three_ranks_give_the_bits_of_one_process_and_reach_only_each_other(solved, tmp_path):
    async with rig_of(tmp_path, ranks=["cpu", "cpu:plain", "cpu"]) as rig:
        for job, expected in [*solved.values(), solved[2]]:
            assert await job.run(rig) == expected
        assert (rig.tasks, rig.shared_tasks, rig.trouble) == (10, 8, None)
        sockets = [each for rank in ranks_of(tmp_path) for each in rank.net_connections("all")]
        assert [each.status for each in sockets] == [psutil.CONN_ESTABLISHED] * 6
        assert {each.laddr for each in sockets} == {each.raddr for each in sockets}
        for rank in ranks_of(tmp_path):
            for thread in rank.threads():
                status = await trio.Path(f"/proc/{rank.pid}/task/{thread.id}/status").read_text()
                assert "Seccomp:\t2" in status


async def test_a_dead_rank_costs_at_most_its_call(solved, tmp_path, caplog):
    job, expected = solved[3]

    async def kill_in_the_call(rank):
        """It is held until the first rank has the call, so the node cannot have seen it die."""
        victim = ranks_of(tmp_path)[rank]
        victim.suspend()
        while not any((tmp_path / "rig" / "in").iterdir()):  # noqa: ASYNC110
            await trio.sleep(0.01)
        victim.kill()

    async with rig_of(tmp_path, ranks=2) as rig:
        await rig.wake()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(kill_in_the_call, 1)
            await trio.testing.wait_all_tasks_blocked()
            assert await job.run(rig, 1) == expected[:1]
        assert rig.shared_tasks == 0
        (first,) = rig._processes.values()
        await first._others[0]._child.wait()
        await first.start()
        assert "The rig starts again, since rank 1 (cpu) stopped" in caplog.text
        async with trio.open_nursery() as nursery:
            nursery.start_soon(kill_in_the_call, 0)
            await trio.testing.wait_all_tasks_blocked()
            with pytest.raises(WorkerError, match=r"rank 0 \(cpu\) stopped"):
                await job.run(rig, 1)
        assert not ranks_of(tmp_path)
        assert await job.run(rig) == expected
        assert rig.shared_tasks == 2


async def test_a_task_that_diverges_is_refused_and_the_next_is_unharmed(solved, tmp_path):
    job = Job(tmp_path, 2, optimizer="sgd", clip=0)
    job.with_changes(optimizer=job.local.training.optimizer.model_copy(update={"lr": 100.0}))
    job.with_changes(phases=(job.local.training.phases[0].model_copy(update={"steps": 200}),))
    async with rig_of(tmp_path, ranks=2) as rig:
        with pytest.raises(TaskError, match="diverged"):
            await job.run(rig, 1)
        assert await solved[2][0].run(rig) == solved[2][1]


async def test_a_rig_works_alone_while_a_host_is_away_or_differs(solved, tmp_path, monkeypatch):
    """A script stands in for ssh, and runs the command that it would send."""
    job, expected = solved[3]
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    python = tmp_path / "a python's link"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -c "{OTHER_RELEASE}" "$4"\n')
    python.chmod(0o755)
    hosts = {"hosts": {"box": 1}, "address": "127.0.0.1", "python": str(python)}
    async with rig_of(tmp_path, ranks=1, **hosts) as rig:
        assert await job.run(rig) == expected
        assert "rank 1 (cpu on box) stopped (ssh: Could not resolve hostname box)" in rig.trouble
        assert not hasattr(await rig.ready(), "pace")
        (tmp_path / "ssh.box").touch()
        rig.retry_at = 0
        assert await job.run(rig, 1) == expected[:1]
        assert "rank 1 computes with exact 0" in rig.trouble
        python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
        rig.retry_at = 0
        assert await job.run(rig) == expected
        assert (rig.tasks, rig.shared_tasks, rig.trouble) == (5, 2, None)
        assert (await rig.ready()).pace.ranks == 2
