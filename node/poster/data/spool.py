"""Keeps parsed rows on disk, a file for each column, so that memory holds only one block."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from market.base.errors import InputError
from market.compute.program.tensors import Array, Arrays, TensorSpec
from node.poster.data.examples import Examples, rows_per_block


class Spool:
    def __init__(self, scratch: Path) -> None:
        descriptor, name = tempfile.mkstemp(dir=scratch, suffix=".rows")
        os.close(descriptor)
        self._path = Path(name)
        self._row: Array = np.zeros(())
        self.count = 0
        self.numbers: Array | None = None
        """Once this is set, `read` gives `numbers[i]` for each stored value `i`."""

    def add(self, rows: Array) -> None:
        """Append rows. All must have one type and shape."""
        try:
            with self._path.open("ab") as file:
                file.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise InputError(
                f"Cannot keep the parsed data in {self._path.parent}: {error.strerror}. "
                "Free some space there."
            ) from None
        self._row = np.empty(rows.shape[1:], rows.dtype)
        self.count += len(rows)

    def spec(self, name: str) -> TensorSpec:
        return TensorSpec.of(name, self._row)

    def read(self, start: int, count: int) -> Array:
        rows = np.empty((min(count, self.count - start), *self._row.shape), self._row.dtype)
        with self._path.open("rb") as file:
            file.seek(start * rows[:1].nbytes)
            if file.readinto(rows.reshape(-1).view(np.uint8).data) != rows.nbytes:
                raise InputError(f"{self._path} was cut short by another program. Try again.")
        return rows if self.numbers is None else self.numbers[rows]


def spooled(spools: Mapping[str, Spool], classes: tuple[str, ...] | None = None) -> Examples:
    columns = tuple(spool.spec(name) for name, spool in spools.items())
    (count,) = {spool.count for spool in spools.values()}
    size = rows_per_block(columns)

    def blocks() -> Iterator[Arrays]:
        for start in range(0, count, size):
            yield {name: spool.read(start, size) for name, spool in spools.items()}

    return Examples(count, columns, blocks, classes=classes)
