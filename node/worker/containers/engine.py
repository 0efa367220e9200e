"""This module runs podman's or Docker's commands. Every call blocks."""

import json
import os
import secrets
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from blake3 import blake3

from market.base.errors import TaskError
from market.base.text import printable
from market.compute.batch.work import START_SECONDS, ContainerWork
from node.worker.containers.settings import Containers

_NOBODY = "65534:65534"
_OPEN_FILES = 1024
_PROCESSES_OF_NOBODY = 4096
"""The kernel counts them over all containers. `--pids-limit` is the limit on one."""
_SECONDS = 60
_IMAGE_SECONDS = 900
_MACHINES = {"x86_64": "amd64", "aarch64": "arm64"}
_DOCKER_CONTROLS = {"memory": "MemoryLimit", "pids": "PidsLimit", "cpu": "CpuCfsQuota"}
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY")
_VARIABLES = ("PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOSTNAME=task")
"""A container has these unless its image or its job says otherwise."""
_SHARED_MEMORY = "/dev/shm:rw,noexec,nosuid,nodev,mode=1777,size=67108864"


class EngineError(Exception):
    """The engine failed, which says nothing about the task."""


class Engine:
    """An engine labels all that it makes after `folder`, so that a later process can remove it."""

    def __init__(self, settings: Containers, folder: Path) -> None:
        self._settings = settings
        self._is_podman = settings.engine == "podman"
        self.owner = f"tensorbid.owner={blake3(os.fsencode(folder.absolute())).hexdigest(16)}"
        self._labels = self.owner, f"tensorbid.run={secrets.token_hex(16)}"
        self._variables: dict[str, list[str]] = {}
        """These are the variables that each named image sets, by the image's id."""

    def check(self) -> str:
        """Return the architecture. Refuse an engine that lacks a limit, as it would run without."""
        try:
            facts = json.loads(self._ask("info", "--format", "{{json .}}"))
            if self._is_podman:
                machine, controls = facts["host"]["arch"], facts["host"]["cgroupControllers"] or ()
            else:
                machine = facts["Architecture"]
                controls = [name for name, key in _DOCKER_CONTROLS.items() if facts[key]]
        except (ValueError, KeyError, TypeError):
            raise EngineError(
                f"`{self._settings.engine} info` gives no answer of its own"
            ) from None
        if missing := [name for name in _DOCKER_CONTROLS if name not in controls]:
            raise EngineError(f"the engine has no cgroup controller for {' or '.join(missing)}")
        return str(_MACHINES.get(machine, machine))

    def sweep(self, *, earlier: bool = False) -> None:
        """Remove what this object has made or, if `earlier`, all that was made for its folder."""
        chosen = f"--filter=label={self._labels[not earlier]}"
        self.remove(*self._ask("ps", "--all", "--quiet", chosen).split())
        # Docker lists an image that has no name only with --all.
        for image in set(self._ask("images", "--all", "--quiet", chosen).split()):
            self.forget(image)

    def load(self, tar: IO[bytes]) -> str:
        """Make an image, with no name, of a root file system."""
        labels = (f"--change=LABEL {label}" for label in self._labels)
        return self._ask("import", *labels, "-", stdin=tar, slow=True).split()[-1]

    def pull(self, name: str) -> dict[str, Any]:
        """Pull an image without the operator's registry logins, and return its description."""
        if not self._settings.allows(name):
            raise TaskError("the image's registry is not in this node's containers.registries")
        with suppress(EngineError):
            return self._describe(name)
        with tempfile.TemporaryDirectory() as empty:
            (logins := Path(empty, "config.json")).write_text('{"auths": {}}')
            if self._is_podman:
                self._ask("pull", "--quiet", "--authfile", str(logins), name, slow=True)
            else:
                self._ask("--config", empty, "pull", "--quiet", name, slow=True)
        return self._describe(name)

    def forget(self, image: str) -> None:
        self._ask("rmi", image)

    def command(self, image: str, work: ContainerWork) -> tuple[str, list[str]]:
        """Return a new container's name, and the command that runs it.

        A miner and its verifier may use either engine, so nothing is left to an engine's defaults.
        """
        name = f"tensorbid-{secrets.token_hex(8)}"
        scratch = f"/tmp:rw,exec,nosuid,nodev,mode=1777,size={work.memory}"
        # podman would copy in what a named image has there.
        scratch += ",notmpcopyup" * self._is_podman
        options = [
            *("--interactive", f"--name={name}", "--pull=never"),
            *(f"--label={label}" for label in self._labels),
            *("--network=none", "--hostname=task", "--log-driver=none", "--no-healthcheck"),
            *("--read-only", f"--tmpfs={scratch}", f"--tmpfs={_SHARED_MEMORY}", "--init=false"),
            *(f"--user={_NOBODY}", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
            *(f"--memory={work.memory}", f"--memory-swap={work.memory}", "--cpus=1"),
            *(f"--pids-limit={work.processes}", f"--ulimit=nofile={_OPEN_FILES}:{_OPEN_FILES}"),
            *(f"--ulimit=nproc={_PROCESSES_OF_NOBODY}:{_PROCESSES_OF_NOBODY}", "--ulimit=core=0:0"),
            *(_podman_options(work) if self._is_podman else ()),
            *(f"--env={variable}" for variable in self._environment(image, work)),
        ]
        if runtime := self._settings.runtime:
            options.append(f"--runtime={runtime}")
        if work.directory:
            options.append(f"--workdir={work.directory}")
        if work.command:
            # podman reads a value that parses as JSON as a list, so it is always given one.
            first = json.dumps(work.command[:1]) if self._is_podman else work.command[0]
            options.append(f"--entrypoint={first}")
        return name, [self._settings.engine, "run", *options, "--", image, *work.command[1:]]

    def state(self, name: str) -> dict[str, Any]:
        return dict(self._inspect("container", name)["State"])

    def remove(self, *names: str) -> None:
        if names:
            at_once = ("--time=0", "--ignore") if self._is_podman else ()
            self._ask("rm", "--force", "--volumes", *at_once, *names)

    def _environment(self, image: str, work: ContainerWork) -> Iterable[str]:
        """Return the variables. Docker passes on the operator's proxies and passwords if unset."""
        proxies = (f"{name}=" for each in _PROXIES for name in (each, each.lower()))
        stated = (*_VARIABLES, *proxies, *self._variables.get(image, ()), *work.environment)
        # For a bare name, either engine would look up the operator's own value.
        return {each.partition("=")[0]: each for each in stated if each.find("=") > 0}.values()

    def _describe(self, name: str) -> dict[str, Any]:
        facts = self._inspect("image", name)
        self._variables[facts["Id"]] = (facts.get("Config") or {}).get("Env") or []
        return facts

    def _inspect(self, thing: str, name: str) -> dict[str, Any]:
        return dict(json.loads(self._ask(thing, "inspect", name))[0])

    def _ask(self, *words: str, stdin: IO[bytes] | None = None, slow: bool = False) -> str:
        engine = self._settings.engine
        try:
            done = subprocess.run(
                [engine, *words],
                stdin=stdin or subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_IMAGE_SECONDS if slow else _SECONDS,
            )
        except OSError as error:
            raise EngineError(f"cannot run {engine}: {error.strerror}") from None
        except subprocess.TimeoutExpired as error:
            raise EngineError(f"`{engine} {words[0]}` took over {error.timeout:g} s") from None
        if done.returncode:
            reason = printable(done.stderr.strip().rpartition("\n")[2]).rstrip(".")
            raise EngineError(f"`{engine} {words[0]}` failed: {reason}")
        return done.stdout


def _podman_options(work: ContainerWork) -> Sequence[str]:
    """Turn off what podman adds to a container and Docker does not."""
    return (
        *("--unsetenv-all", "--http-proxy=false", "--no-hosts", "--passwd=false"),
        *("--read-only-tmpfs=false", "--systemd=false", "--image-volume=ignore"),
        # On some systems it would mount the host's subscriptions there.
        "--tmpfs=/run/secrets:ro,notmpcopyup",
        f"--timeout={work.seconds + 2 * START_SECONDS}",
    )
