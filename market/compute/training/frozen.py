"""Store the tensors that training reads and does not change.

A blob holds them by position and not by name. So one set of weights has one digest whatever
adapters are wrapped around it, and miners that hold it from an earlier job need not fetch it.
"""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from market.base.blobs import ReadBlob, WriteBlob
from market.base.errors import TaskError
from market.base.record import Digest, Record
from market.compute.program.tensors import Arrays, Name, pack, unpack

MAX_FROZEN = 100_000


class Frozen(Record):
    digest: Digest
    names: Annotated[tuple[Name, ...], Field(max_length=MAX_FROZEN)]


def write_frozen(arrays: Arrays, write_blob: WriteBlob) -> Frozen:
    numbered = {str(number): array for number, array in enumerate(arrays.values())}
    return Frozen(digest=write_blob(pack("frozen", numbered)), names=tuple(arrays))


def read_frozen(frozen: Sequence[Frozen], read_blob: ReadBlob) -> Arrays:
    """Read the frozen tensors. A machine checks their shapes against the program's."""
    arrays: Arrays = {}
    for each in frozen:
        names = {str(number): name for number, name in enumerate(each.names)}
        found = unpack("frozen", read_blob(each.digest), None)
        if found.keys() != names.keys():
            raise TaskError("the job and its blobs disagree on which tensors are frozen")
        arrays |= {names[number]: array for number, array in found.items()}
    return arrays
