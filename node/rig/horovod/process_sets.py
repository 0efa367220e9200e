"""A process set is a subset of the ranks, which makes collective calls without the others."""

from collections.abc import Iterable
from itertools import count
from operator import index

from node.rig.horovod.world import GLOBAL_ID, World, current, worlds
from node.rig.matching import CollectiveCall, Note


class ProcessSet:
    """A set can be used once `hvd.init` or `hvd.add_process_set` has given it an id."""

    process_set_id: int | None = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self.ranks = sorted(map(index, ranks_or_comm))
        except TypeError:
            raise ValueError(f"A process set is a list of ranks, not {ranks_or_comm!r}.") from None

    def size(self) -> int | None:
        """Return the number of members, or None if the set has not been added."""
        return None if self.process_set_id is None else len(_check_added(self).ranks)

    def rank(self) -> int | None:
        """Return this process's position among the members, or None if the set is not added."""
        return None if self.process_set_id is None else world_of(self).rank

    def included(self) -> bool:
        return current().rank in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set = ProcessSet([])
global_process_set.process_set_id = GLOBAL_ID

_added = {GLOBAL_ID: global_process_set}


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Add the set and return it. Every rank calls this, whether it is a member or not."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    world, ranks = current(), process_set.ranks
    _agree("add_process_set", ranks)
    if len(set(ranks)) < len(ranks) or not set(ranks) <= set(world.ranks):
        raise ValueError(f"A set needs distinct ranks from 0 to {world.size - 1}, not {ranks}.")
    if any(other.ranks == ranks for other in _added.values()):
        raise ValueError(f"A process set of the ranks {ranks} exists already.")
    number = next(each for each in count() if each not in _added)
    peers = world.peers.subset(ranks) if world.peers and len(ranks) > 1 else None
    if world.rank in ranks:
        worlds[number] = World(list(ranks), ranks.index(world.rank), peers)
    # The members meet in the store, which may end with a rank that is not among them.
    _agree("the end of add_process_set", ranks)
    _added[number], process_set.process_set_id = process_set, number
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Remove the set on every rank. Return False for the global set, or one that is not added."""
    number = process_set.process_set_id
    if number is None or number == GLOBAL_ID:
        return False
    _agree("remove_process_set", _check_added(process_set).ranks)
    _added.pop(number).process_set_id = process_set.process_set_id = None
    if world := worlds.pop(number, None):
        world.close()
    return True


def reset_process_sets(size: int) -> None:
    """Forget the added sets, and make the global set one of `size` ranks."""
    global_process_set.ranks = list(range(size))
    for number in _added.keys() - {GLOBAL_ID}:
        _added.pop(number).process_set_id = None


def world_of(process_set: ProcessSet) -> World:
    """Return the set's world, or raise ValueError unless this process is a member."""
    if (world := find_world(process_set)) is None:
        raise ValueError(f"Rank {current().rank} is not a member of {process_set}.")
    return world


def find_world(process_set: ProcessSet) -> World | None:
    """Return the set's world, or None if this process is not a member."""
    number = _check_added(process_set).process_set_id
    assert number is not None
    return worlds.get(number)


def _check_added(process_set: object) -> ProcessSet:
    current()
    if not isinstance(process_set, ProcessSet):
        raise ValueError(f"process_set must be an hvd.ProcessSet, not {process_set!r}.")
    number = process_set.process_set_id
    if number not in _added or _added[number].ranks != process_set.ranks:
        raise ValueError(f"{process_set} is not added. Give it to hvd.add_process_set first.")
    return process_set


def _agree(action: str, ranks: list[int]) -> None:
    """Wait until all the ranks have come here, and raise an error on each if their sets differ."""
    current().submit(call := CollectiveCall(action, Note({"ranks": ranks}), lambda _: None))
    call.wait()
