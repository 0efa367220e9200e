"""Reads Parquet a batch of rows at a time, however large its row groups are."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from market.base.text import printable
from node.poster.data.cells import NESTED, RowBatch, Table
from node.poster.data.faults import DataError
from node.poster.data.files import PIECE_BYTES
from node.poster.data.names import check_width, column_name

_MAX_BATCH_ROWS = 16_384
_OBJECTS_AT_ONCE = 256
_BUFFER_BYTES = 1 << 16
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def open_parquet(path: Path) -> Table:
    with _opened(path) as file:
        stored = file.schema_arrow.names
    check_width(len(stored))
    return Table(tuple(map(column_name, stored)), partial(_batches, path, stored), "Parquet")


def read_objects(path: Path) -> Iterator[dict[str, object]]:
    """Yield each row as a dict, with any nested values whole."""
    with _opened(path) as file:
        for batch in file.iter_batches(_OBJECTS_AT_ONCE, use_threads=False):
            batch.validate(full=True)
            yield from batch.to_pylist()


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    with path.open("rb") as source:
        try:
            yield pq.ParquetFile(source, pre_buffer=False, buffer_size=_BUFFER_BYTES)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            reason = printable(str(error), 120).strip().rstrip(".")
            raise DataError(f"The Parquet file is damaged ({reason}). Export it again.") from None


def _batches(path: Path, stored: list[str], wanted: list[int]) -> Iterator[RowBatch]:
    names, first = [stored[column] for column in wanted], 1
    with _opened(path) as file:
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            values = sum(group.column(i).num_values for i in range(group.num_columns))
            group_bytes = max(group.total_byte_size, 2 * values, 1)
            size = min(max(PIECE_BYTES * group.num_rows // group_bytes, 1), _MAX_BATCH_ROWS)
            for batch in file.iter_batches(size, [number], names, use_threads=False):
                batch.validate(full=True)
                rows = np.arange(first, first + len(batch))
                first += len(batch)
                if len(batch):
                    yield RowBatch(rows, [_column(batch.column(name)) for name in names])


def _column(column: pa.Array) -> pa.Array:
    if not isinstance(column.type, _LISTS):
        return _scalars(column)
    offsets = np.cumsum([0, *column.value_lengths().fill_null(0).to_numpy()])
    return pa.ListArray.from_arrays(
        pa.array(offsets, pa.int32()), _scalars(column.flatten()), mask=column.is_null()
    )


def _scalars(column: pa.Array) -> pa.Array:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _scalars(column.dictionary_decode())
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column
    try:
        return column.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return pa.repeat(NESTED, len(column))
