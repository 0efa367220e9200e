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
        self._no_rows: Array = np.zeros(0)
        self._numbers: Array | None = None
        self.count = 0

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
        self._no_rows = rows[:0].copy()
        self.count += len(rows)

    def renumber(self, numbers: Array) -> None:
        """Make `read` give `numbers[i]` for each stored value `i`."""
        self._numbers = numbers

    def spec(self, name: str) -> TensorSpec:
        row = self._no_rows
        return TensorSpec.model_validate(
            {"name": name, "dtype": row.dtype.name, "shape": row.shape[1:]}
        )

    def read(self, start: int, count: int) -> Array:
        shape = (min(count, self.count - start), *self._no_rows.shape[1:])
        rows = np.empty(shape, self._no_rows.dtype)
        with self._path.open("rb") as file:
            file.seek(start * rows[:1].nbytes)
            if file.readinto(rows.reshape(-1).view(np.uint8).data) != rows.nbytes:
                raise InputError(f"{self._path} was cut short by another program. Try again.")
        return rows if self._numbers is None else self._numbers[rows]


def spooled(
    spools: Mapping[str, Spool],
    *,
    features: tuple[str, ...] | None = None,
    classes: tuple[str, ...] | None = None,
    preprocessing: Mapping[str, object] | None = None,
) -> Examples:
    columns = tuple(spool.spec(name) for name, spool in spools.items())
    (count,) = {spool.count for spool in spools.values()}
    size = rows_per_block(columns)

    def blocks() -> Iterator[Arrays]:
        for start in range(0, count, size):
            yield {name: spool.read(start, size) for name, spool in spools.items()}

    return Examples(count, columns, blocks, features, classes, preprocessing or {})
