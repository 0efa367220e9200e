"""Inside a rank, a group holds the connections to the others and runs collectives on them."""

import os
import socket
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from market.base.errors import TensorbidError
from market.compute.program.machines.interface import Buffer
from market.compute.training.parts import Part
from node.rig.authentication import Key, StrangerError, check_connections
from node.worker.calls import Introductions, RigPlace
from node.worker.devices import is_cpu

Introduce = Callable[[Introductions], Introductions]
"""Such a function tells the node this rank's entries, and returns those of all ranks."""

_CONNECTING = timedelta(seconds=30)
_IDLING = timedelta(days=365)
"""Only the first rank has deadlines. The others wait for it, and end with it or with the node."""
_LEAST_PATIENCE_SECONDS = 30
_SLOWEST_RANK = 10
"""Another rank may take this many times as long as the first."""
_SLOWEST_LINK = 1_000_000
"""This rate is in bytes a second."""
_MOST_FILES = 1024
_DISCARD_PORT = 9


class LostRankError(TensorbidError):
    """Another rank failed or could not be reached, which says nothing about the task."""


class RankGroup:
    def __init__(self, place: RigPlace, device: str, introduce: Introduce) -> None:
        self.rank, self.ranks = place.rank, place.ranks
        self._device = torch.device("cpu" if is_cpu(device) else device)
        self._store = _Store(introduce)
        # The store is the node's own pipes, which no stranger reads, so it needs no other secret.
        key = Key.agree(b"", self._store, self.rank, self.ranks)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=_own_address(place))]
        options._timeout, options._threads = _CONNECTING, 1
        with _losing_ranks():
            self._gloo = dist.ProcessGroupGloo(self._store, self.rank, self.ranks, options)
            self._connections = _stop_listening()
            check_connections(self._gloo, key, "miner", _CONNECTING)
        self._gloo.set_timeout(_IDLING)
        self._for_sums, self._sums_on = self._gloo, torch.device("cpu")
        if place.backend == "nccl":
            self._for_sums = dist.ProcessGroupNCCL(self._store, self.rank, self.ranks)
            self._sums_on = self._device
        self._since = time.monotonic()

    def begin(self) -> None:
        """Note a task's start, since the first rank's deadlines grow with its computing time."""
        self._since = time.monotonic()

    def share(self, data: bytes, source: int = 0) -> bytes:
        """Return the `data` of the rank `source`, on every rank."""
        size = torch.tensor([len(data)])
        self._finish(self._begin(self._gloo.broadcast, size, source), 0)
        buffer = bytearray(data if self.rank == source else int(size))
        if buffer:
            tensor = torch.frombuffer(buffer, dtype=torch.uint8)
            self._finish(self._begin(self._gloo.broadcast, tensor, source), len(buffer))
        return data if self.rank == source else bytes(buffer)

    def add_up(self, part: Part, count: int, size: int) -> Buffer:
        """Sum the parts. Ranks compute them in waves, and each adds its slice of all, in order.

        An addition is exact to the bit wherever it runs, so the cuts do not show in the sum.
        """
        ranks = range(self.ranks)
        lengths = [(size + rank) // self.ranks for rank in ranks]
        total = torch.empty(size, device=self._sums_on)
        slices = torch.split(total, lengths)
        own, adding = slices[self.rank], None
        for first in range(0, count, self.ranks):
            senders = min(count - first, self.ranks)
            vector = torch.as_tensor(part(first + self.rank)) if self.rank < senders else None
            if adding:  # The last wave's exchange has run meanwhile.
                adding()
            adding = self._exchange(vector, senders, lengths, own, is_first=first == 0)
        assert adding is not None
        adding()
        # Broadcast in place, since gloo's all-gather copies everything twice more.
        works = [self._begin(self._for_sums.broadcast, slices[r], r) for r in ranks if lengths[r]]
        for work in works:
            self._finish(work, 4 * size)
        return total.numpy() if self._device.type == "cpu" else total.to(self._device)

    def disband(self) -> None:
        """Shut the connections, so that every collective fails on every rank."""
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _exchange(
        self,
        vector: Tensor | None,
        senders: int,
        lengths: list[int],
        own: Tensor,
        is_first: bool,
    ) -> Callable[[], None]:
        """Start a wave's all-to-all. Return a function that awaits it and adds it to `own`."""
        sent = own.new_empty(0) if vector is None else vector.to(own.device)
        received = own.new_empty(senders, len(own))
        coming = [len(own) * (rank < senders) for rank in range(self.ranks)]
        going = [length * (vector is not None) for length in lengths]
        work = self._begin(self._for_sums.alltoall_base, received.view(-1), sent, coming, going)

        def add() -> None:
            self._finish(work, 4 * sum(lengths))
            if is_first:
                own.copy_(received[0])
            for addend in received[int(is_first) :]:
                own.add_(addend)

        return add

    def _begin(self, collective: Callable[..., Any], *arguments: object) -> Any:
        with _losing_ranks():
            return collective(*arguments)

    def _finish(self, work: Any, size: int) -> None:
        busy = time.monotonic() - self._since
        seconds = _LEAST_PATIENCE_SECONDS + _SLOWEST_RANK * busy + size / _SLOWEST_LINK
        with _losing_ranks():
            work.wait(_IDLING if self.rank else timedelta(seconds=seconds))
        self._since = time.monotonic()


class _Store(dist.Store):  # type: ignore[misc]
    """Ranks look each other up in this store. Every rank must take part in each round."""

    def __init__(self, introduce: Introduce) -> None:
        super().__init__()
        self._introduce = introduce
        self._entries: dict[str, str] = {}

    def set(self, key: str, value: bytes) -> None:
        self._entries |= self._introduce(Introductions(entries={key: value.hex()})).entries

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes.fromhex(self._entries[key])

    def wait(self, keys: list[str], _timeout: timedelta | None = None) -> None:
        if not self._entries.keys() >= set(keys):
            self._entries |= self._introduce(Introductions(entries={})).entries


@contextmanager
def _losing_ranks() -> Iterator[None]:
    try:
        yield
    except StrangerError:
        raise LostRankError("a stranger connected in the place of a rank") from None
    except RuntimeError as error:
        reason = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        raise LostRankError(f"it lost the other ranks: {reason}") from None


def _own_address(place: RigPlace) -> str:
    """Return the IP address from which this host reaches the first rank's. Nothing is sent."""
    family = socket.AF_INET if ip_address(place.address).version == 4 else socket.AF_INET6
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            if place.rank == 0:
                probe.bind((place.address, 0))
            probe.connect((place.address, _DISCARD_PORT))
        except OSError as error:
            raise LostRankError(f"rig.address {place.address}: {error.strerror}") from None
        return str(probe.getsockname()[0])


def _stop_listening() -> list[socket.socket]:
    """Close gloo's listeners, which would go on accepting callers, and return its connections."""
    connections = []
    for number in range(3, _MOST_FILES):
        with suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(number).st_mode):
                continue
            found = socket.socket(fileno=number)
            if found.family not in (socket.AF_INET, socket.AF_INET6):
                found.detach()
            elif found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                # The number stays taken, since gloo still holds it.
                os.dup2(0, found.detach())
            else:
                connections.append(found)
    return connections
