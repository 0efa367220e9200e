"""Shares the devices and the memory that an operator offers among a node's workers."""

import os
from pathlib import Path

import psutil

from market.base.errors import InputError
from node.operator.config import LEAST_WORKER_MEMORY, NodeConfig

_AMPLE_MEMORY = 4 << 30
"""By default a miner has no more workers than can each have this much."""
_DEVICE_FILES = Path("/dev")


def plan_slots(config: NodeConfig) -> tuple[list[str], int | None]:
    """Return each slot's device, and the memory for each worker or rank. A rig is one slot."""
    limits = config.limits
    memory = limits.memory or psutil.virtual_memory().total // 2
    devices = list(config.rig.ranks) if config.rig else _devices(config, memory)
    share = memory // len(devices)
    if len(devices) > 1 and share < LEAST_WORKER_MEMORY:
        raise InputError(
            f"{len(devices)} workers would have {share >> 20} MiB each, and one needs "
            f"{LEAST_WORKER_MEMORY >> 20}. Raise limits.memory, or lower "
            f"{'rig.ranks' if config.rig else 'limits.threads'}."
        )
    slots = devices[:1] if config.rig else devices
    return slots, share if config.sandbox or limits.memory else None


def _devices(config: NodeConfig, memory: int) -> list[str]:
    devices = list(dict.fromkeys(each for name in config.devices for each in _expand_device(name)))
    # The first slot is the one that the miner lists.
    devices.sort(key=lambda device: device == "cpu")
    if "cpu" in devices:
        by_memory = memory // _AMPLE_MEMORY - (len(devices) - 1) if config.role == "miner" else 1
        devices += ["cpu"] * ((config.limits.threads or max(1, min(_cores(), by_memory))) - 1)
    return devices


def _expand_device(device: str) -> list[str]:
    """Return the devices that a name means. A bare `cuda` is every GPU, and a CPU has no number."""
    if device != "cuda":
        return ["cpu" if device.startswith("cpu:") else device]
    count = len(list(_DEVICE_FILES.glob("nvidia[0-9]*")))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        count = min(count, len(visible.split(",")))
    return [f"cuda:{number}" for number in range(max(1, count))]


def _cores() -> int:
    allowed = len(psutil.Process().cpu_affinity() or ()) if psutil.LINUX else 0
    return min(filter(None, (allowed, psutil.cpu_count(logical=False))), default=1)
