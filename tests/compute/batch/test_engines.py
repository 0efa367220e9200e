"""podman and Docker give a program the same container.

podman runs for real. Of Docker, only the command lines are checked, against what its manual says.
"""

import os

import pytest

from market.compute.batch.work import ContainerWork
from node.operator.config import NodeFiles
from node.operator.unit import systemd_unit
from node.system.home import Home
from node.worker.containers.engine import Engine
from node.worker.containers.runner import EngineRunner, Images
from node.worker.containers.settings import Containers
from tests.compute.batch.calls import PODMAN
from tests.miner.stage import configured

DOCKER = Containers(engine="docker", registries=("example.org",))
# Since release 29, Docker lists an image that has no name only when it is asked for all.
FAKE_DOCKER = """#!/bin/sh
case "$*" in
  images*--all*) echo 0123abcd;;
  rmi*) echo "$2" > "$0.removed";;
  "image inspect"*) echo '[{"Id": "sha256:1", "Config": {"Env": ["A=1", "B=2", "HTTPS_PROXY"]}}]';;
esac
"""
IMPLY_NO_NEW_PRIVILEGES = {
    *("NoNewPrivileges", "LockPersonality", "ProtectKernelModules", "ProtectKernelTunables"),
    *("RestrictAddressFamilies", "RestrictRealtime", "RestrictSUIDSGID"),
}


@pytest.fixture
def docker(tmp_path, monkeypatch):
    (tmp_path / "docker").write_text(FAKE_DOCKER)
    (tmp_path / "docker").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    return Engine(DOCKER, tmp_path)


def options(engine, work, name, image="image"):
    words = engine.command(image, work)[1]
    return [word.partition("=")[2] for word in words if word.startswith(f"--{name}=")]


@pytest.mark.slow
def test_podman_gives_a_container_what_docker_is_told_to(tmp_path, store, contained):
    work = contained.model_copy(update={"environment": ("A=b",)})
    engine, docker = Engine(PODMAN, tmp_path), Engine(DOCKER, tmp_path)
    deeds = [b"look", b"read /proc/mounts", b"read /etc/hosts", b"read /etc/passwd"]
    try:
        runner = EngineRunner(work.encode(), store.read, Images(engine), 1 << 30)
        variables, mounts, hosts, users = (each.stdout.decode() for each in runner.run_all(deeds))
    finally:
        engine.sweep()
    flags = {line.split()[1]: line.split()[3].split(",") for line in mounts.splitlines()}
    asked = dict(each.split(":") for each in options(docker, work, "tmpfs"))
    # Docker's tmpfs is noexec unless it is told otherwise.
    assert "exec" in asked["/tmp"].split(",")
    assert "noexec" not in flags["/tmp"]
    assert {"rw", "noexec"} <= set(flags["/dev/shm"]) & set(asked["/dev/shm"].split(","))
    # The runtime adds HOME under both.
    assert set(variables.splitlines()) == {*options(docker, work, "env"), "HOME=/"}
    assert (hosts.split()[:2], users) == (["127.0.0.1", "localhost"], "")


def test_dockers_images_are_removed_though_they_have_no_name(docker, tmp_path):
    docker.sweep()
    assert (tmp_path / "docker.removed").read_text() == "0123abcd\n"


def test_a_named_image_keeps_its_variables_and_cannot_ask_for_the_operators(docker):
    work = ContainerWork(image=f"example.org/tool@sha256:{'0' * 64}", environment=("B=3",))
    variables = options(docker, work, "env", docker.pull(work.image)["Id"])
    assert {"A=1", "B=3", "HTTPS_PROXY="} <= set(variables)
    assert not {"B=2", "HTTPS_PROXY"} & set(variables)


@pytest.mark.parametrize("engine", [None, "docker", "podman"])
def test_the_unit_is_hardened_unless_that_would_stop_rootless_podman(tmp_path, monkeypatch, engine):
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    config = configured(**{"containers": {"engine": engine}} if engine else {})
    text = systemd_unit(Home(tmp_path), NodeFiles(tmp_path / "node.toml", config))
    keys = {line.partition("=")[0] for line in text.splitlines()}
    blocking = IMPLY_NO_NEW_PRIVILEGES | {"CapabilityBoundingSet", "ProtectSystem", "PrivateTmp"}
    assert keys & blocking == (set() if engine == "podman" else blocking)
    assert ("XDG_RUNTIME_DIR=/run/user/1000 " in text) == (engine == "podman")
