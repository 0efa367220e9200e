"""Run containers under real podman."""

import os
import signal
import socket

import pytest
import trio

from market.base.errors import InputError, OutOfMemoryError, TaskError, WorkerError
from market.compute.batch.groups import PROBE, Outcome, pack_outcomes
from market.compute.batch.work import ContainerWork
from node.poster.batch.archives import read_archive
from node.worker.containers.client import open_container_worker
from node.worker.containers.engine import Engine
from node.worker.containers.runner import Images, local_runner
from tests.compute.batch.calls import PODMAN, podman, run_group
from tests.compute.batch.test_images import unpacked

pytestmark = pytest.mark.slow


@pytest.fixture
def port():
    """Give the port of a listener that nothing may call."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def made(folder, *listing):
    """List the worker's containers or images. A listing can fail while one is being removed."""
    label = f"--filter=label={Engine(PODMAN, folder).owner}"
    return podman(*listing, "--quiet", label, tries=3).split()


async def until(condition):
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.2)


async def test_a_container_has_no_rights_and_nothing_of_the_operators(
    tmp_path, store, contained, monkeypatch, port
):
    monkeypatch.setenv("HTTPS_PROXY", f"http://operator:password@127.0.0.1:{port}")
    command = ("/mischief", "--privileged", "$HOME")
    work = contained.model_copy(update={"command": command, "environment": ("A=b c,d",)})
    data = bytes(range(256)) * 4000
    deeds = (b"read /proc/self/status", b"write /file", b"write /tmp/file", b"read /tmp/file")
    deeds += (b"fork", b"look", b"exit 125", b"copy x " + data)
    async with open_container_worker(tmp_path, PODMAN) as worker:
        outcomes = await run_group(worker, store, work, deeds)
        assert not made(tmp_path, "ps", "--all")
    status, root, scratch, left, forks, look, failed, copy = outcomes
    facts = dict(line.split(":\t", 1) for line in status.stdout.decode().splitlines())
    assert facts["Uid"].split() == ["65534"] * 4
    assert (int(facts["CapBnd"], 16), facts["NoNewPrivs"], facts["Seccomp"]) == (0, "1", "2")
    assert b"Read-only" in root.stderr
    assert (scratch.exit_code, left.exit_code) == (0, 1)
    assert int(forks.stdout) == work.processes - 1
    assert look.stdout.startswith(b"--privileged\n$HOME\n")
    assert b"\nA=b c,d\n" in look.stdout
    assert b"password" not in look.stdout
    assert failed == Outcome(125, b"", b"giving up")
    assert copy.stdout == b" " + data
    assert not made(tmp_path, "images")


async def test_a_killed_worker_leaves_nothing_behind(tmp_path, store, contained):
    async def kill_it():
        await until(lambda: made(tmp_path, "ps"))
        os.kill(worker._processes[None]._child.pid, signal.SIGKILL)

    async with open_container_worker(tmp_path, PODMAN) as worker, trio.open_nursery() as nursery:
        nursery.start_soon(kill_it)
        with pytest.raises(WorkerError, match="died"):
            await run_group(
                worker, store, contained.model_copy(update={"seconds": 600}), [b"sleep 600"]
            )
        await until(lambda: not made(tmp_path, "ps", "--all") and not made(tmp_path, "images"))
        assert await run_group(worker, store, contained, [b"echo on"]) == [Outcome(0, b"on")]


async def test_what_a_power_cut_left_goes_at_the_next_start(tmp_path, store, contained):
    engine = Engine(PODMAN, tmp_path)
    image = Images(engine).prepare(contained, store.read)
    await trio.run_process(engine.command(image, contained)[1])
    assert made(tmp_path, "ps", "--all")
    async with open_container_worker(tmp_path, PODMAN):
        assert made(tmp_path, "ps", "--all") == made(tmp_path, "images") == []


async def test_a_named_image_runs_only_from_an_allowed_registry(tmp_path, store, contained, port):
    name = f"localhost/test-named-{os.getpid()}"
    image = Images(Engine(PODMAN, tmp_path / "maker")).prepare(contained, store.read)
    try:
        podman("tag", image, name)
        pinned = podman("image", "inspect", "--format={{index .RepoDigests 0}}", name).strip()
        work = ContainerWork(image=pinned, command=contained.command, machine=contained.machine)
        elsewhere = work.model_copy(
            update={"image": pinned.replace("localhost", f"localhost:{port}")}
        )
        async with open_container_worker(tmp_path / "worker", PODMAN, 1 << 30) as worker:
            assert await run_group(worker, store, work, [b"echo hi"]) == [Outcome(0, b"hi")]
            with pytest.raises(TaskError, match=r"containers\.registries"):
                await run_group(worker, store, elsewhere, [b""])
            with pytest.raises(OutOfMemoryError):
                await run_group(worker, store, work.model_copy(update={"memory": 1 << 30}), [b""])
            with pytest.raises(OutOfMemoryError):
                await run_group(worker, store, work, [b""], memory=work.memory)
        found = set()
        for form in ("docker-archive", "oci-archive"):
            podman("save", f"--format={form}", f"--output={tmp_path / form}", name)
            found.add(read_archive(tmp_path / form, store.write).files)
        (files,) = found
        assert unpacked(store.read(files)) == unpacked(store.read(contained.files))
    finally:
        podman("rmi", image)


def test_the_probe_shows_only_whether_the_command_starts(store, contained):
    with local_runner(contained, store.read) as runner:
        assert runner.run(PROBE, None)[:2] == (pack_outcomes([Outcome(0)]), b"")
        runner.work = contained.model_copy(update={"command": ("/missing",)})
        with pytest.raises(TaskError, match=r"cannot be run.*/missing"):
            runner.run(PROBE, None)


async def test_a_node_with_no_engine_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"cannot run podman.*remove \[containers\]"):
        async with open_container_worker(tmp_path, PODMAN):
            pass
