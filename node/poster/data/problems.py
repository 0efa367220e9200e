"""Collects a file's faults, so that one run reports them all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from node.poster.data.faults import DataError

T = TypeVar("T")

MAX_BROKEN_ROWS = 1000
"""A reader gives up after so many rows that it cannot split, since the file is no such table."""
_SHOWN_GROUPS = 20
SHOWN_PLACES = 6
"""A group shows its first fault in full, and then only where the next few are."""


class _Whole(Enum):
    BROKEN_ROWS = auto()
    END = auto()


@dataclass
class _Group:
    fault: str
    count: int = 0
    places: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if not (others := self.places[1:]):
            return self.fault
        more = self.count - len(self.places)
        return f"{self.fault}\nSee also {', '.join(others)}" + (
            f" and {more:,} more." if more else "."
        )


class Problems:
    """Faults in groups, such as those of one column. Each group keeps only its first few."""

    def __init__(self) -> None:
        self._groups: dict[object, _Group] = {}
        self.count = 0

    def add(self, group: object, fault: str, places: Sequence[str] = (), count: int = 1) -> None:
        """Add `count` faults. `fault` explains the first, and `places` locates the first few."""
        self.count += count
        if group in self._groups or len(self._groups) < _SHOWN_GROUPS:
            found = self._groups.setdefault(group, _Group(fault))
            found.count += count
            found.places = [*found.places, *places][:SHOWN_PLACES]

    def add_broken_row(self, error: DataError, place: str) -> None:
        """Note a row that cannot be split into cells. This raises once there are too many."""
        self.add(_Whole.BROKEN_ROWS, str(error), [place])
        if self.count >= MAX_BROKEN_ROWS:
            self.add(_Whole.END, f"The file was not read beyond {place}.", count=0)
            self.refuse()

    @contextmanager
    def collecting(self, group: object) -> Iterator[None]:
        """Collect the faults that the block raises.

        A plain `DataError` is added to `group`, unless that group already has a fault.
        """
        try:
            yield
        except ProblemsError as error:
            hidden = error.problems.count
            for name, found in error.problems._groups.items():
                self.add(name, found.fault, found.places, found.count)
                hidden -= found.count
            self.count += hidden
        except DataError as error:
            if group not in self._groups:
                self.add(group, str(error))

    def until_broken(self, batches: Iterator[T]) -> Iterator[T]:
        """Yield a reader's batches. If it gives up before the end, raise all faults so far."""
        with self.collecting(_Whole.END):
            yield from batches
        if _Whole.END in self._groups:
            self.refuse()

    def refuse(self) -> None:
        """Raise if there are any faults."""
        if self.count:
            raise ProblemsError(self)

    def __str__(self) -> str:
        groups = list(map(str, self._groups.values()))
        hidden = self.count - sum(group.count for group in self._groups.values())
        if len(groups) == 1:
            return groups[0]
        listed = ["- " + group.replace("\n", "\n  ") for group in groups]
        rest = [f"- And {hidden:,} more, in other columns."] if hidden else []
        return "\n".join([f"There are {self.count:,} problems.", *listed, *rest])


class ProblemsError(DataError):
    """Faults that did not stop the reading. Whoever catches them may go on to find more."""

    def __init__(self, problems: Problems) -> None:
        super().__init__(str(problems))
        self.problems = problems
