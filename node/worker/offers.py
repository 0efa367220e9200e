"""What a node advertises: the kinds of task that it runs, and what else jobs may need of it."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from market.protocol.kinds import CONTAINER, KINDS, REGISTRY, WASM, program_class
from node.worker.client import Worker
from node.worker.containers.client import ContainerWorker

if TYPE_CHECKING:
    from node.worker.pool import Slot, Workers

_LIBRARIES = ("transformers",)


def program_workers(own: Worker, containers: ContainerWorker | None) -> dict[str, Worker]:
    """By class. `own` is a slot's sandboxed worker."""
    if containers is None:
        return {program_class(WASM): own}
    containers.take_turns_with(own)
    return {program_class(WASM): own, program_class(CONTAINER): containers}


async def offered_classes(workers: "Workers", slots: Sequence["Slot"] = ()) -> tuple[str, ...]:
    """torch's, fastest first, and then those of batch jobs."""
    return (*await workers.classes(slots), *workers.slots[0].programs)


def offered_kinds(containers: ContainerWorker | None) -> tuple[str, ...]:
    kinds = [kind for kind in KINDS if kind != CONTAINER or containers]
    if containers:
        kinds += [containers.machine, *[REGISTRY] * bool(containers.settings.registries)]
    return (*kinds, *filter(find_spec, _LIBRARIES))
