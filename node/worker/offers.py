"""The arithmetic classes that a node advertises."""

from collections.abc import Sequence

from node.worker.pool import Slot, Workers


async def offered_classes(workers: Workers, slots: Sequence[Slot] = ()) -> tuple[str, ...]:
    """Return the names of torch's classes, fastest first, and then those of batch jobs."""
    return (*await workers.classes(slots), *workers.slots[0].programs)
