"""This is WASI preview 1 with three streams, a clock that only sleep moves, and seeded randomness.

wasmtime's own has the real clock and starts threads. Any change here needs a new arithmetic class.
"""

import mmap
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from blake3 import blake3
from wasmtime import Store

from market.compute.batch.groups import Stop
from market.compute.batch.wasm.memory import LinearMemory
from market.compute.batch.work import STDERR_BYTES, WasmWork

MODULE = "wasi_snapshot_preview1"
SIGNATURES = {
    "args_get": "ii",
    "args_sizes_get": "ii",
    "clock_res_get": "ii",
    "clock_time_get": "iIi",
    "environ_get": "ii",
    "environ_sizes_get": "ii",
    "fd_close": "i",
    "fd_fdstat_get": "ii",
    "fd_filestat_get": "ii",
    "fd_read": "iiii",
    "fd_seek": "iIii",
    "fd_write": "iiii",
    "poll_oneoff": "iiii",
    "proc_exit": "i",
    "random_get": "ii",
    "sched_yield": "",
}
"""These are the supported functions and their parameters: `i` has 32 bits, and `I` has 64."""
CALL_FUEL = 50_000
"""A call costs this much fuel, and one more for each byte that it moves."""
START_NANOSECONDS = 946_684_800 * 10**9
"""The clock starts at the first moment of the year 2000."""

_ITEM_FUEL = 5_000
_MAX_ITEMS = 1024
_PIECE_BYTES = 1 << 16
_OK, _BAD_FILE, _INVALID, _NOT_SUPPORTED, _NOT_SEEKABLE = 0, 8, 28, 52, 70
_STDIN, _STDOUT, _STDERR = _STREAMS = range(3)
_CLOCKS = range(4)
_MAY_READ, _MAY_WRITE, _MAY_STAT_AND_POLL = 1 << 1, 1 << 6, 1 << 21 | 1 << 27
_A_CLOCK, _IS_ABSOLUTE = 0, 1
_SUBSCRIPTION = struct.Struct("<QB7xI4xQQH6x")
_EVENT = struct.Struct("<QHB5xQH6x")
_FILE_STATUS_BYTES = 64


class Ended(Exception):
    """This is raised to unwind the module when its run ends."""

    def __init__(self, end: int | Stop) -> None:
        self.end = end


@dataclass
class Process:
    """This is one run as the module sees it. Each method in `SIGNATURES` returns a WASI errno."""

    work: WasmWork
    stdin: memoryview
    store: Store
    memory: LinearMemory
    pages: mmap.mmap
    stdout: mmap.mmap
    stderr: bytes = b""

    def __post_init__(self) -> None:
        self._written = {_STDOUT: 0, _STDERR: 0}
        self._open = set(_STREAMS)
        self._now = START_NANOSECONDS
        # The seed covers the input and not its position, so that grouping changes nothing.
        seed = self.work.seed.to_bytes(8, "big")
        self._random = blake3(seed, derive_key_context="tensorbid wasi 1").update(self.stdin)
        self._drawn = 0

    def call(self, name: str, arguments: Sequence[int]) -> int:
        self._charge(CALL_FUEL)
        if name not in SIGNATURES:
            return _BAD_FILE if name.startswith(("fd_", "path_", "sock_")) else _NOT_SUPPORTED
        unsigned = [argument & 0xFFFF_FFFF for argument in arguments]
        if name.startswith("fd_") and unsigned[0] not in self._open:
            return _BAD_FILE
        return int(getattr(self, name)(*unsigned))

    def args_get(self, pointers: int, buffer: int) -> int:
        return self._put_strings(("program", *self.work.arguments), pointers, buffer)

    def args_sizes_get(self, count: int, size: int) -> int:
        return self._put_sizes(("program", *self.work.arguments), count, size)

    def environ_get(self, pointers: int, buffer: int) -> int:
        return self._put_strings(self.work.environment, pointers, buffer)

    def environ_sizes_get(self, count: int, size: int) -> int:
        return self._put_sizes(self.work.environment, count, size)

    def clock_res_get(self, clock: int, result: int) -> int:
        return self._pack(result, "<Q", 1) if clock in _CLOCKS else _INVALID

    def clock_time_get(self, clock: int, _precision: int, result: int) -> int:
        return self._pack(result, "<Q", self._now) if clock in _CLOCKS else _INVALID

    def fd_close(self, file: int) -> int:
        self._open.remove(file)
        return _OK

    def fd_fdstat_get(self, file: int, result: int) -> int:
        rights = (_MAY_READ if file == _STDIN else _MAY_WRITE) | _MAY_STAT_AND_POLL
        return self._pack(result, "<8xQ8x", rights)

    def fd_filestat_get(self, _file: int, result: int) -> int:
        return self._pack(result, f"{_FILE_STATUS_BYTES}x")

    def fd_seek(self, *_arguments: int) -> int:
        return _NOT_SEEKABLE

    def fd_read(self, file: int, vectors: int, count: int, result: int) -> int:
        if file != _STDIN:
            return _BAD_FILE
        total = 0
        for address, size in self._items(struct.Struct("<II"), vectors, count):
            part = self.stdin[: min(size, 0xFFFF_FFFF - total)]
            self.pages[self._span(address, len(part))] = part
            self.stdin, total = self.stdin[len(part) :], total + len(part)
        return self._pack(result, "<I", total)

    def fd_write(self, file: int, vectors: int, count: int, result: int) -> int:
        if file == _STDIN:
            return _BAD_FILE
        before = self._written[file]
        for address, size in self._items(struct.Struct("<II"), vectors, count):
            self._written[file] += size
            if self._written[file] > self.work.output:
                raise Ended("output")
            span = self._span(address, size)
            if file == _STDOUT:
                with memoryview(self.pages) as view:
                    self.stdout.write(view[span])
            else:
                tail = self.pages[max(span.start, span.stop - STDERR_BYTES) : span.stop]
                self.stderr = (self.stderr + tail)[-STDERR_BYTES:]
        return self._pack(result, "<I", self._written[file] - before)

    def poll_oneoff(self, subscriptions: int, events: int, count: int, result: int) -> int:
        """A stream is always ready, and a sleep moves the clock and takes no time."""
        waits = [
            (self._wait(timeout, flags) if kind == _A_CLOCK else 0, tag, kind)
            for tag, kind, _, timeout, _, flags in self._items(_SUBSCRIPTION, subscriptions, count)
        ]
        if not waits:
            return _INVALID
        least = min(waits)[0]
        self._now = min(self._now + least, 2**63 - 1)
        due = [_EVENT.pack(tag, _OK, kind, 1, 0) for wait, tag, kind in waits if wait == least]
        self.pages[self._span(events, len(due) * _EVENT.size)] = b"".join(due)
        return self._pack(result, "<I", len(due))

    def proc_exit(self, code: int) -> int:
        raise Ended(code)

    def random_get(self, buffer: int, size: int) -> int:
        span = self._span(buffer, size)
        for start in range(span.start, span.stop, _PIECE_BYTES):
            piece = self._random.digest(min(_PIECE_BYTES, span.stop - start), seek=self._drawn)
            self.pages[start : start + len(piece)] = piece
            self._drawn += len(piece)
        return _OK

    def sched_yield(self) -> int:
        return _OK

    def _wait(self, timeout: int, flags: int) -> int:
        return max(0, timeout - self._now) if flags & _IS_ABSOLUTE else timeout

    def _items(self, layout: struct.Struct, address: int, count: int) -> Iterable[tuple[int, ...]]:
        """Read a list of structs. A call may do less than it is asked, so a long list is cut."""
        count = min(count, _MAX_ITEMS)
        self._charge(count * _ITEM_FUEL)
        return layout.iter_unpack(self.pages[self._span(address, count * layout.size)])

    def _put_sizes(self, strings: Sequence[str], count: int, size: int) -> int:
        total = sum(len(text.encode()) + 1 for text in strings)
        self._charge(len(strings) * _ITEM_FUEL + total)
        self._pack(count, "<I", len(strings))
        return self._pack(size, "<I", total)

    def _put_strings(self, strings: Sequence[str], pointers: int, buffer: int) -> int:
        self._charge(len(strings) * _ITEM_FUEL)
        for index, text in enumerate(strings):
            data = text.encode() + b"\0"
            self.pages[self._span(buffer, len(data))] = data
            self._pack(pointers + 4 * index, "<I", buffer)
            buffer += len(data)
        return _OK

    def _pack(self, address: int, layout: str, *values: int) -> int:
        data = struct.pack(layout, *values)
        self.pages[self._span(address, len(data))] = data
        return _OK

    def _span(self, address: int, size: int) -> slice:
        if address + size > self.memory.size:
            raise Ended("access")
        self._charge(size)
        return slice(address, address + size)

    def _charge(self, fuel: int) -> None:
        if (left := self.store.get_fuel() - fuel) < 0:
            raise Ended("fuel")
        self.store.set_fuel(left)
