"""The runs that a batch job still needs, and which of them each shard takes next."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

Addresses = frozenset[str]
_ANYONE: Addresses = frozenset()
_LEAD_FOR_EACH_SHARD = 2
"""A miner may have this many groups for each shard waiting for their second run."""


class Backlog:
    """A group waits here for its first run, which anyone may make, or its second, which bars some.

    Second runs go first, so that little is unconfirmed at any time. Each shard's next group is
    reserved, to be fetched early.
    """

    def __init__(self, sizes: Sequence[int], runs: int, shards: int) -> None:
        self.owners: dict[int, Addresses] = {}
        """Each working shard's miner and wallet. They are empty while it has no miner."""
        self.units = self.tasks = 0
        """These count both runs of a group that needs two."""
        self._sizes = sizes
        self._runs = runs
        self._most_lead = _LEAD_FOR_EACH_SHARD * shards
        self._waiting: dict[Addresses, OrderedDict[int, None]] = {}
        self._reserved: dict[int, int] = {}

    @property
    def barred_from_all(self) -> Addresses:
        return frozenset.intersection(*self._waiting) if self._waiting else _ANYONE

    def put(self, group: int, barred: Addresses) -> None:
        """Add a group. One that needs its first run goes ahead of the others that do."""
        queue = self._waiting.setdefault(barred, OrderedDict())
        queue[group] = None
        queue.move_to_end(group, last=bool(barred))
        self._count(group, barred, 1)

    def has_work_for(self, shard: int) -> bool:
        return bool(self._open_to(shard) or self._stranded())

    def take(self, shard: int) -> tuple[int, Addresses, int | None]:
        """Return a group, whom it bars, and the shard's next one, which others may still take.

        If the group bars the miners of all shards, this shard must hire another.
        """
        own, options = self._reserved.pop(shard, None), self._stranded()
        if options:
            self.owners[shard] = _ANYONE
        else:
            options = self._open_to(shard)
        kept = ((own, each) for each in options if own is not None and own in self._waiting[each])
        first = next(iter(self._waiting[options[0]])), options[0]
        group, barred = next(kept, None) or next(self._unreserved(options), first)
        del self._waiting[barred][group]
        if not self._waiting[barred]:
            del self._waiting[barred]
        self._count(group, barred, -1)
        self._reserved = {other: each for other, each in self._reserved.items() if each != group}
        if upcoming := next(self._unreserved(self._open_to(shard)), None):
            self._reserved[shard] = upcoming[0]
        return group, barred, self._reserved.get(shard)

    def leave(self, shard: int) -> None:
        del self.owners[shard]
        self._reserved.pop(shard, None)

    def _open_to(self, shard: int) -> list[Addresses]:
        """Return the queues that a shard may take from, each named by the addresses that it bars.

        A miner that is far ahead gets no first run, since the job would end no sooner.
        """
        owners = self.owners[shard]
        seconds = [barred for barred in self._waiting if barred and not barred & owners]
        lead = sum(len(queue) for barred, queue in self._waiting.items() if barred & owners)
        may_start = _ANYONE in self._waiting and lead < self._most_lead
        return [*seconds, _ANYONE] if may_start else seconds

    def _stranded(self) -> list[Addresses]:
        return [each for each in self._waiting if all(each & own for own in self.owners.values())]

    def _unreserved(self, options: Iterable[Addresses]) -> Iterator[tuple[int, Addresses]]:
        reserved = set(self._reserved.values())
        for barred in options:
            yield from ((group, barred) for group in self._waiting[barred] if group not in reserved)

    def _count(self, group: int, barred: Addresses, sign: int) -> None:
        runs = sign * (1 if barred else self._runs)
        self.units += runs * self._sizes[group]
        self.tasks += runs
