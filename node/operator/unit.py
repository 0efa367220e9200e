"""Fills in the systemd unit that runs a node."""

import getpass
import json
import os
import sys
from importlib.resources import files as package_files
from math import ceil
from string import Template

from node.operator.config import NodeFiles
from node.system.home import HOME_VARIABLE, Home
from node.worker.devices import is_cpu

_SPARE_STOP_SECONDS = 15
_HARDENED = """\
NoNewPrivileges=yes
CapabilityBoundingSet=
ProtectSystem=strict
ReadWritePaths=$folders
PrivateTmp=yes
ProtectControlGroups=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
LockPersonality=yes
RestrictAddressFamilies=AF_INET AF_INET6 AF_NETLINK AF_UNIX
RestrictRealtime=yes
RestrictSUIDSGID=yes
# Left out: SystemCallFilter, which can refuse the calls with which a worker enters its own
# sandbox; MemoryDenyWriteExecute, since wasmtime compiles code; PrivateDevices, which hides GPUs.
"""
_WITH_PODMAN = """\
# podman needs namespaces, mounts, cgroups and set-id helpers, and systemd's hardening forbids them.
# Jobs still run in the worker's sandbox or in a container.
Delegate=yes
"""
_WITHOUT_ROOT = """\
# Without root, podman limits a container through its user's own systemd, which must outlast logins.
ExecStartPre=+loginctl enable-linger $uid
Environment=XDG_RUNTIME_DIR=/run/user/$uid DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/$uid/bus
"""
_WITH_GPUS = """\
# The driver makes its device files at first use, with a set-id program that the node may not run.
ExecStartPre=-+nvidia-smi -L
ExecStartPre=-+nvidia-modprobe -u -c=0
"""


def systemd_unit(home: Home, files: NodeFiles) -> str:
    """Return a unit that runs this config as this user, from this installation."""
    command = (sys.executable, "-P", "-m", "cli", "node", "run", "--config", str(files.path))
    folders = dict.fromkeys((home.root, files.path.parent))
    containers, uid = files.config.containers, os.getuid()
    confinement, needs = _HARDENED, ""
    if containers and containers.engine == "podman":
        confinement = _WITH_PODMAN + (_WITHOUT_ROOT if uid else "")
        needs = f" user@{uid}.service" if uid else ""
    elif containers:
        needs = " docker.socket"
    if not all(map(is_cpu, files.config.rig.ranks if files.config.rig else files.config.devices)):
        confinement += _WITH_GPUS
    writable = " ".join(_quoted(f"-{folder}") for folder in folders)
    return Template((package_files("node") / "tensorbid.service").read_text()).substitute(
        role=files.config.role,
        user=getpass.getuser(),
        environment=_quoted(f"{HOME_VARIABLE}={home.root}"),
        command=" ".join(_quoted(word).replace("$", "$$") for word in command),
        stop_seconds=ceil(files.config.limits.drain) + _SPARE_STOP_SECONDS,
        needs=needs,
        confinement=Template(confinement).substitute(folders=writable, uid=uid),
    )


def _quoted(word: str) -> str:
    return json.dumps(word, ensure_ascii=False).replace("%", "%%")
