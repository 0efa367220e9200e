"""Shares the devices and the memory that an operator offers among a node's workers."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

import psutil

from market.base.errors import InputError
from node.operator.config import LEAST_WORKER_MEMORY, NodeConfig
from node.system.cores import count_cores
from node.worker.devices import is_cpu
from node.worker.gpus import count_gpus
from node.worker.pool import Workers, open_workers

_AMPLE_MEMORY = 4 << 30
"""By default a node has no more workers than can each have this much."""


def open_slots(
    config: NodeConfig, folder: Path, *, sandbox: bool
) -> AbstractAsyncContextManager[Workers]:
    devices, memory = plan_slots(config)
    return open_workers(
        folder,
        sandbox=sandbox,
        devices=devices,
        memory=memory,
        threads=config.limits.threads,
        containers=config.containers,
        rig=config.rig,
    )


def plan_slots(config: NodeConfig) -> tuple[list[str], int | None]:
    """Return each slot's device, and the memory for each worker or rank. A rig is one slot."""
    limits = config.limits
    memory = limits.memory or psutil.virtual_memory().total // 2
    devices = list(config.rig.ranks) if config.rig else _devices(config, memory)
    share = memory // len(devices)
    if len(devices) > 1 and share < LEAST_WORKER_MEMORY:
        fewer = "rig.ranks" if config.rig else "limits.workers" if limits.workers else "devices"
        raise InputError(
            f"{len(devices)} workers would have {share >> 20} MiB each, and one needs "
            f"{LEAST_WORKER_MEMORY >> 20}. Raise limits.memory, or have fewer in {fewer}."
        )
    slots = devices[:1] if config.rig else devices
    return slots, share if config.sandbox or limits.memory else None


def _devices(config: NodeConfig, memory: int) -> list[str]:
    devices = list(dict.fromkeys(each for name in config.devices for each in _expand_device(name)))
    # The first slot is the one that the miner lists.
    devices.sort(key=is_cpu)
    if is_cpu(cpu := devices[-1]):
        limits, by_memory = config.limits, memory // _AMPLE_MEMORY - (len(devices) - 1)
        by_cores = limits.threads or (count_cores() if config.role == "miner" else 1)
        devices += [cpu] * ((limits.workers or max(1, min(by_cores, by_memory))) - 1)
    return devices


def _expand_device(device: str) -> list[str]:
    """Return the devices that a name means. A bare `cuda` is every GPU."""
    if device != "cuda":
        return [device]
    return [f"cuda:{number}" for number in range(max(1, count_gpus()))]
