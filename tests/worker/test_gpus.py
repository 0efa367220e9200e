"""There is no GPU here, so these try what a worker does for one against stand-ins."""

import subprocess
from pathlib import Path

import pytest

from market.base.errors import WorkerError
from node.worker import gpus
from node.worker.calls import Launch, RigPlace
from node.worker.client import open_worker
from node.worker.sandbox.confinement import allowed_files

DRIVER = """
#include <stdio.h>
int cuInit(int flags) { return !fopen(DEVICE, "a"); }
int cuDeviceGetCount(int *count) { *count = 3; return 0; }
"""


@pytest.mark.slow
def test_the_driver_counts_the_gpus_and_makes_their_files(tmp_path, monkeypatch):
    device = tmp_path / "dev/nvidiactl"
    command = ["cc", "-shared", f'-DDEVICE="{device}"', "-o", tmp_path / "libcuda.so.1", "-xc", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True, timeout=60)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_DEVICE_FILES", [device])
    assert gpus.count_gpus() == 0
    device.parent.mkdir()
    gpus.make_device_files()
    assert device.exists()
    assert gpus.count_gpus() == 3


@pytest.mark.slow
async def test_a_worker_says_why_it_cannot_use_a_gpu(tmp_path):
    async with open_worker(tmp_path / "worker", "cuda:99") as worker:
        with pytest.raises(WorkerError, match="torch cannot use cuda:99: "):
            await worker.ready()


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_only_a_rank_with_nccl_may_use_shared_memory_files(backend):
    seat = RigPlace(rank=0, ranks=2, neighbours=0, address="::1", backend=backend, min_gain=1)
    launch = Launch(folder="", device="cuda:0", threads=1, sandbox=True, memory=1, seat=seat)
    assert (Path("/dev/shm") in dict(allowed_files(launch))) == (backend == "nccl")
