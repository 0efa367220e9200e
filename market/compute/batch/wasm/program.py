"""Compile a module, and run it on one input at a time."""

import mmap
import weakref
from functools import partial

import wasmtime
from blake3 import blake3
from wasmtime import FuncType, Store, TrapCode, ValType, _bindings

from market.base.errors import TaskError
from market.base.text import printable
from market.compute.batch.groups import Outcome, Stop
from market.compute.batch.wasm.bounds import DEPTH_EXPORT, STACK_BYTES, bounded
from market.compute.batch.wasm.memory import LinearMemory, reserve
from market.compute.batch.wasm.wasi import MODULE, SIGNATURES, Ended, Process
from market.compute.batch.work import MAX_MODULE_BYTES, WasmWork

_NATIVE_STACK_BYTES = 6 * STACK_BYTES
_SPARE_BYTES = 16 << 20
_HASHED_BYTES = 1 << 20
_FUEL_PER_HASHED_BYTE = 16
_ADVICE = "Build it as a command for wasm32-wasip1"
_LATER_FEATURES = """
    threads tail_call multi_memory memory64 exceptions gc function_references wide_arithmetic
    custom_page_sizes stack_switching compact_imports component_model
"""
_STOPS: dict[TrapCode | None, Stop] = {
    TrapCode.OUT_OF_FUEL: "fuel",
    TrapCode.UNREACHABLE: "abort",
    TrapCode.MEMORY_OUT_OF_BOUNDS: "access",
    TrapCode.TABLE_OUT_OF_BOUNDS: "call",
    TrapCode.INDIRECT_CALL_TO_NULL: "call",
    TrapCode.BAD_SIGNATURE: "call",
    TrapCode.INTEGER_OVERFLOW: "arithmetic",
    TrapCode.INTEGER_DIVISION_BY_ZERO: "arithmetic",
    TrapCode.BAD_CONVERSION_TO_INTEGER: "arithmetic",
}


class WasmProgram:
    """A process runs one input at a time. `MemoryError` is the machine's fault, not an outcome."""

    def __init__(self, work: WasmWork, module: bytes) -> None:
        """Compile `module`, or raise `TaskError` if it is not a WASI command."""
        if len(module) > MAX_MODULE_BYTES:
            raise TaskError(f"the module is over the limit of {MAX_MODULE_BYTES >> 20} MiB")
        if not module.startswith(b"\0asm"):
            raise TaskError(f"the file is not a WebAssembly module. {_ADVICE}")
        self._work = work
        config = _configure()
        self._memory = LinearMemory(config, work.memory)
        self._engine = wasmtime.Engine(config)
        self._process: Process | None = None
        try:
            wasmtime.Module.validate(self._engine, module)
            self._linked = self._link(wasmtime.Module(self._engine, bounded(module)))
        except wasmtime.WasmtimeError as error:
            reason = printable(str(error).strip().rpartition("\n")[2].strip())
            raise TaskError(f"the module cannot be loaded ({reason}). {_ADVICE}") from None

    def run(self, stdin: bytes) -> Outcome:
        work, memory = self._work, self._memory
        with memory.fresh() as pages, reserve(work.output) as stdout, Store(self._engine) as store:
            # What the run allocates beside those is small. It must not fail halfway, in a callback.
            reserve(_SPARE_BYTES).close()
            store.set_fuel(work.fuel)
            process = self._process = Process(work, memoryview(stdin), store, memory, pages, stdout)
            try:
                end = self._start(store)
            finally:
                self._process = None
            if memory.was_refused and end not in (0, "fuel", "output"):
                end = "memory"
            if isinstance(end, int):
                used = work.fuel - store.get_fuel()
                secret = _hash_memory(pages, memory.size, used)
                return Outcome(end, stdout[: stdout.tell()], process.stderr, None, used, secret)
            return Outcome(None, stderr=process.stderr, stop=end)

    def _start(self, store: Store) -> int | Stop:
        instance = None
        try:
            instance = self._linked.instantiate(store)
            start = instance.exports(store)["_start"]
            assert isinstance(start, wasmtime.Func)
            start(store)
        except Ended as ended:
            return ended.end
        except wasmtime.Trap as trap:
            return _stop_of(trap, store, instance)
        except wasmtime.WasmtimeError:
            if instance is None and self._memory.was_refused and not self._memory.size:
                return "memory"
            raise MemoryError from None
        return 0

    def _link(self, module: wasmtime.Module) -> wasmtime.InstancePre:
        start = next((each.type for each in module.exports if each.name == "_start"), None)
        if not isinstance(start, FuncType) or start.params or start.results:
            raise TaskError(f"the module has no function _start. {_ADVICE}")
        linker = wasmtime.Linker(self._engine)
        for (place, name), wanted in {(i.module, i.name): i.type for i in module.imports}.items():
            if place != MODULE or name is None:
                named = f"{place}.{name}"
                raise TaskError(f"the module imports {named!r:.80}, which is not WASI's. {_ADVICE}")
            assert isinstance(wanted, FuncType)
            # wasmtime holds its callbacks in a global table, which must not keep the program alive.
            call = partial(WasmProgram._call, weakref.proxy(self), name)
            linker.define_func(place, name, _type_of(name, wanted), call)
        return linker.instantiate_pre(module)

    def _call(self, name: str, *arguments: int) -> int:
        assert self._process is not None
        return self._process.call(name, arguments)


def _hash_memory(pages: mmap.mmap, size: int, fuel: int) -> bytes:
    """Hash what a program left as it exited. It could have printed that, so it repeats as well.

    The same is not sure of memory at a trap. Growing memory takes almost no fuel, so only as much
    is hashed as the fuel has paid for.
    """
    hashed = min(size, _HASHED_BYTES + fuel // _FUEL_PER_HASHED_BYTE)
    with memoryview(pages) as view:
        return blake3(fuel.to_bytes(8)).update(view[:hashed]).digest()


def _configure() -> wasmtime.Config:
    config = wasmtime.Config()
    config.consume_fuel = True
    config.cranelift_nan_canonicalization = True
    config.wasm_relaxed_simd_deterministic = True
    config.parallel_compilation = False
    config.gc_support = False
    for feature in _LATER_FEATURES.split():
        getattr(_bindings, f"wasmtime_config_wasm_{feature}_set")(config.ptr(), False)
    config.max_wasm_stack = _NATIVE_STACK_BYTES
    # Nothing runs on that stack, but wasmtime insists that it is the larger.
    _bindings.wasmtime_config_async_stack_size_set(config.ptr(), 2 * _NATIVE_STACK_BYTES)
    return config


def _type_of(name: str, wanted: FuncType) -> FuncType:
    """Return a WASI function's type. An unsupported one takes the integers that it is passed."""
    theirs = ["I" if each == ValType.i64() else "i" for each in wanted.params]
    parameters = SIGNATURES.get(name, theirs)
    return FuncType(
        [ValType.i64() if letter == "I" else ValType.i32() for letter in parameters],
        [] if name == "proc_exit" else [ValType.i32()],
    )


def _stop_of(trap: wasmtime.Trap, store: Store, instance: wasmtime.Instance | None) -> Stop:
    if trap.trap_code is TrapCode.STACK_OVERFLOW:
        # Another machine might have gone deeper, so this must not be signed.
        raise TaskError("the module's frames are far larger than their locals")
    if trap.trap_code not in _STOPS:
        raise MemoryError
    depth = instance.exports(store)[DEPTH_EXPORT] if instance else None
    if isinstance(depth, wasmtime.Global) and depth.value(store) > STACK_BYTES:
        return "stack"
    return _STOPS[trap.trap_code]
