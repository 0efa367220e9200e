"""Reserve all of a module's memory from the system before the module starts.

Left to itself, wasmtime asks the system at each `memory.grow`, and shows a refusal to the module as
it would the job's own limit. A machine that was short of memory would then sign a wrong result.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from wasmtime import Config, _bindings

_FINALIZER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def reserve(size: int) -> mmap.mmap:
    """Map `size` zero bytes, which cost nothing until they are written."""
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None


class LinearMemory:
    """This provides the only memory of one instance at a time."""

    def __init__(self, config: Config, limit: int) -> None:
        self.size = 0
        self.was_refused = False
        """Whether the module has asked for more than the limit."""
        self._limit = limit
        self._address = 0
        # The callbacks are kept alive here, since wasmtime holds only their addresses.
        self._callbacks = (
            _bindings.wasmtime_new_memory_callback_t(self._create),
            _bindings.wasmtime_memory_get_callback_t(self._describe),
            _bindings.wasmtime_memory_grow_callback_t(self._grow),
        )
        creator = _bindings.wasmtime_memory_creator_t(None, self._callbacks[0], _FINALIZER())
        _bindings.wasmtime_config_host_memory_creator_set(config.ptr(), ctypes.byref(creator))
        # No page is protected, so the compiled code must check every access against the size.
        config.memory_reservation = 0
        config.memory_guard_size = 0
        config.memory_init_cow = False

    @contextmanager
    def fresh(self) -> Iterator[mmap.mmap]:
        """Provide zeroed memory for one instance, which must be gone when the block ends."""
        with reserve(self._limit) as pages:
            self._address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
            self.size, self.was_refused = 0, False
            yield pages

    def _create(self, _env: int, request: Any, memory: Any) -> int:
        memory[0] = _bindings.wasmtime_linear_memory_t(None, *self._callbacks[1:], _FINALIZER())
        return self._grow(0, request[0].minimum)

    def _describe(self, _env: int, size: Any, capacity: Any) -> int:
        size[0] = capacity[0] = self.size
        return self._address

    def _grow(self, _env: int, size: int) -> int:
        """Set the size and return zero, or return the address of an error."""
        if size > self._limit:
            self.was_refused = True
            error: Any = _bindings.wasmtime_error_new(b"over the job's limit")
            return ctypes.addressof(error.contents)
        self.size = size
        return 0
