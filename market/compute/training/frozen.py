"""Store the tensors that training reads and does not change.

A blob holds them by position and not by name. So one set of weights has one digest whatever
adapters are wrapped around it, and miners that hold it from an earlier job need not fetch it.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import Field

from market.base.blobs import ReadBlob, WriteBlob
from market.base.errors import TaskError
from market.base.record import Digest, Record
from market.compute.program.graph import MAX_NODES
from market.compute.program.tensors import Arrays, Name, TensorSpec, pack, unpack


class Frozen(Record):
    digest: Digest
    names: Annotated[tuple[Name, ...], Field(max_length=MAX_NODES)]


def write_frozen(arrays: Arrays, write_blob: WriteBlob) -> Frozen:
    numbered = {str(number): array for number, array in enumerate(arrays.values())}
    return Frozen(digest=write_blob(pack("frozen", numbered)), names=tuple(arrays))


def read_frozen(
    frozen: Sequence[Frozen], specs: Iterable[TensorSpec], read_blob: ReadBlob
) -> Arrays:
    """Read the frozen tensors. The blobs must hold exactly those in `specs`."""
    wanted = {spec.name: spec for spec in specs}
    if sorted(wanted) != sorted(name for each in frozen for name in each.names):
        raise TaskError("the graph and the job disagree on which tensors are frozen")
    arrays: Arrays = {}
    for each in frozen:
        names = {str(number): name for number, name in enumerate(each.names)}
        numbered = [wanted[name].model_copy(update={"name": n}) for n, name in names.items()]
        found = unpack("frozen", read_blob(each.digest), numbered)
        arrays |= {names[number]: array for number, array in found.items()}
    return arrays
