"""Say which of a round's updates stand out, and what the merge does to them."""

from collections.abc import Collection, Mapping
from typing import Self

from market.base.errors import TaskError
from market.base.record import Record

_LARGEST_FLOAT = 0x7F7F_FFFF


class Bound(Record):
    """A merge's step carries these as parameters. With none, it is the plain weighted mean."""

    limits: tuple[int, ...] = ()
    """Each weight tensor has a limit on its change's norm, as the bits of a float32."""
    clipped: tuple[int, ...] = ()
    """These shards' changes are cut down to the limits, and their buffers are left out."""
    dropped: tuple[int, ...] = ()
    """These shards' updates are left out whole."""

    @classmethod
    def of(cls, parameters: Mapping[str, object], shards: int, tensors: int) -> Self:
        """Read the bound in a step that a stranger may have written."""
        given = {key: parameters[key] for key in cls.model_fields if key in parameters}
        if all(isinstance(value, tuple) for value in given.values()):
            bound = cls.model_validate(given)
            if (
                len(bound.limits) == (tensors if bound.clipped else 0)
                and all(0 <= bits <= _LARGEST_FLOAT for bits in bound.limits)
                and all(0 <= shard < shards for shard in bound.shards)
                and len(set(bound.shards)) == len(bound.shards)
            ):
                return bound
        raise TaskError(
            "a merge's bound must name each shard once, and have a limit for each weight"
        )

    @property
    def shards(self) -> list[int]:
        return sorted(self.clipped + self.dropped)

    @property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        return {key: value for key, value in self if value}

    def without(self, shards: Collection[int]) -> Self:
        clipped = tuple(shard for shard in self.clipped if shard not in shards)
        dropped = tuple(shard for shard in self.dropped if shard not in shards)
        return type(self)(limits=self.limits if clipped else (), clipped=clipped, dropped=dropped)


UNBOUNDED = Bound()


class Sizes(Record):
    """This is how far an update moves each weight tensor, and then each buffer."""

    norms: tuple[float, ...]
    reach: float
    """This is its steps times their share of the peak learning rate."""


class Findings(Record):
    """A review of one round's updates gives these."""

    bound: Bound
    usual: Sizes
    """The next round's review compares with these medians, if the job has few shards."""
