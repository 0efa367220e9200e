"""Moves whole tensors to and from stages, in calls of a bounded size."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from market.base.errors import PeerError, TaskError
from market.compute.program.machines.interface import widened
from market.compute.program.tensors import Array, TensorSpec, vector
from market.compute.stages.calls import Get, Put, StageState, TensorPiece, TensorRole
from market.compute.stages.frames import read_frame
from node.poster.stages.interface import BudgetSpentError, PipelineClosedError
from node.poster.stages.model.client import StageClient
from node.poster.stages.model.parts import widened_spec

log = logging.getLogger(__name__)

CALL_ELEMENTS = 4 << 20
_CALL_PIECES = 1024


@dataclass(frozen=True)
class TensorRef:
    role: TensorRole
    spec: TensorSpec
    """The spec bears the name of its parameter or buffer."""


def fetch(client: StageClient, items: Sequence[TensorRef], replica: int = 0) -> list[Array]:
    arrays = [np.empty(item.spec.size, item.spec.dtype) for item in items]
    for stage, numbers, pieces in _calls(client, items):
        shard = client.shard(stage, replica)
        specs = [
            widened_spec(vector(str(place), piece.stop - piece.start, items[number].spec.dtype))
            for place, (number, piece) in enumerate(zip(numbers, pieces, strict=True))
        ]
        found = client.receive(shard, client.send(shard, Get(pieces=pieces), "fetch"), specs)[1]
        for number, piece, spec in zip(numbers, pieces, specs, strict=True):
            arrays[number][piece.start : piece.stop] = found[spec.name]
    return [array.reshape(item.spec.shape) for array, item in zip(arrays, items, strict=True)]


def store(
    client: StageClient,
    items: Sequence[TensorRef],
    arrays: Sequence[Array],
    replicas: Iterable[int] = (0,),
    *,
    adds: bool = False,
) -> None:
    flat, replicas = [widened(array).reshape(-1) for array in arrays], list(replicas)
    for stage, numbers, pieces in _calls(client, items):
        parts = {
            str(place): flat[number][piece.start : piece.stop]
            for place, (number, piece) in enumerate(zip(numbers, pieces, strict=True))
        }
        action = Put(pieces=pieces, adds=adds)
        client.ask(((client.shard(stage, r), action, parts) for r in replicas), "store")


def in_batches(
    items: Iterable[TensorRef], elements: int = CALL_ELEMENTS
) -> Iterator[list[TensorRef]]:
    """Yield batches of about `elements` numbers, so that the caller need not hold them all."""
    batch, size = list[TensorRef](), 0
    for item in items:
        if batch and size + item.spec.size > elements:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += item.spec.size
    if batch:
        yield batch


def fetch_or_recover(client: StageClient, items: Sequence[TensorRef]) -> list[Array | None]:
    """Fetch the items, or read the last snapshots if the job is over. What they lack is None."""
    try:
        return list(fetch(client, items))
    except PipelineClosedError as error:
        if not isinstance(error, BudgetSpentError):
            log.warning("%s Reading the last snapshots, which may lack the latest steps.", error)
    found: list[Array | None] = [None] * len(items)
    places = [client.places[item.spec.name] for item in items]
    for stage in sorted({stage for stage, _ in places}):
        if (state := client.pipeline.snapshot(stage)) is None:
            continue
        try:
            arrays = read_frame(StageState, state)[1]
            for number, (item, place) in enumerate(zip(items, places, strict=True)):
                if place[0] == stage and (key := f"{item.role}/{place[1]}") in arrays:
                    found[number] = arrays[key].astype(item.spec.dtype).reshape(item.spec.shape)
        except (TaskError, ValueError) as error:
            raise PeerError(f"The last state of stage {stage} is false: {error}.") from None
    return found


def _calls(
    client: StageClient, items: Sequence[TensorRef]
) -> Iterator[tuple[int, list[int], tuple[TensorPiece, ...]]]:
    """Yield, for each call, its stage, the index in `items` of each piece, and the pieces."""
    for stage in range(client.stages):
        numbers, pieces, room = list[int](), list[TensorPiece](), CALL_ELEMENTS
        for number, item in enumerate(items):
            (home, index), size, start = client.places[item.spec.name], item.spec.size, 0
            while home == stage and start < size:
                stop = min(size, start + room)
                numbers.append(number)
                pieces.append(
                    TensorPiece(shelf=item.role, index=index, size=size, start=start, stop=stop)
                )
                room, start = room - (stop - start), stop
                if not room or len(pieces) == _CALL_PIECES:
                    yield stage, numbers, tuple(pieces)
                    numbers, pieces, room = [], [], CALL_ELEMENTS
        if pieces:
            yield stage, numbers, tuple(pieces)
