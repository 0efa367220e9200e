import struct

import pytest
import wasmtime

from market.base.blobs import digest_of
from market.base.errors import OutOfMemoryError, TaskError
from market.compute.batch.groups import Outcome, group_task, pack_inputs
from market.compute.batch.runners import WasmRunner
from market.compute.batch.wasm import program
from market.compute.batch.wasm.program import WasmProgram
from market.compute.batch.work import STDERR_BYTES, WasmWork
from node.worker.client import open_worker
from tests.compute.batch.builds import assemble
from tests.compute.batch.calls import run_group

WASI = '(import "wasi_snapshot_preview1" "{0}" (func ${0} (param {1}) (result i32)))'
WRITE = WASI.format("fd_write", "i32 i32 i32 i32")
SAY = """(i32.store (i32.const 4) (i32.const 16)) (i32.store (i32.const 0) (i32.const 16))
    (drop (call $fd_write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))"""
"""This prints the 16 bytes from address 16."""
RECURSE = """(func $down (param i32) (result i32) (if (result i32) (local.get 0)
    (then (i32.add (i32.const 1) (call $down (i32.sub (local.get 0) (i32.const 1)))))
    (else (return (i32.const 0)))))"""
DEEPEST = (2**20 - 64) // 80 - 1


def load(module, **limits):
    return WasmProgram(WasmWork(module=digest_of(module), **limits), module)


def run(body, more="", pages=1, **limits):
    return load(assemble(body, more, pages), **limits).run(b"")


@pytest.fixture
def interpreted(monkeypatch):
    """Compile for wasmtime's own virtual processor, which has other registers and frames."""

    def configure(usual=program._configure):
        config = usual()
        config.target = "pulley64"
        return config

    monkeypatch.setattr(program, "_configure", configure)


@pytest.fixture(params=["native", "interpreted"])
def any_machine(request):
    if request.param == "interpreted":
        request.getfixturevalue("interpreted")


@pytest.fixture(scope="module")
def mischief(module):
    return load(module, arguments=("-v", "naïve"), environment=("LANG=C",), output=1 << 20)


def test_a_program_sees_its_input_arguments_and_variables_and_nothing_else(mischief, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    assert mischief.run(b"look").stdout.decode() == "-v\nnaïve\nLANG=C\n"
    data = bytes(range(256)) * 1000
    assert mischief.run(b"copy x " + data).stdout == b" " + data


def test_a_failure_keeps_its_exit_code_and_the_end_of_its_stderr(mischief):
    failed = mischief.run(b"exit 3")
    assert (failed.failure, failed.stderr) == ("exited with code 3", b"giving up")
    assert mischief.run(b"babble stderr") == Outcome(None, b"", bytes(STDERR_BYTES), "output")


def test_only_sleep_moves_the_clock_and_it_takes_no_time(mischief):
    assert int(mischief.run(b"sleep 0").stdout) == 946_684_800
    assert int(mischief.run(b"sleep 86400").stdout) == 946_684_800 + 86_400


def test_randomness_follows_from_the_seed_and_the_input(module):
    first, reseeded = load(module), load(module, seed=1)
    draws = [first.run(b"draw"), first.run(b"draw other"), reseeded.run(b"draw")]
    assert len({each.stdout for each in draws}) == 3
    assert first.run(b"draw") == draws[0]


def test_no_run_sees_what_the_last_left():
    count = "(i32.store (i32.const 16) (i32.add (i32.load (i32.const 16)) (i32.const 1)))"
    counter = load(assemble(count + SAY, WRITE))
    assert counter.run(b"").stdout[0] == counter.run(b"").stdout[0] == 1


@pytest.mark.usefixtures("any_machine")
def test_nans_are_canonical_and_relaxed_simd_has_one_answer():
    zero = "(f32.load (i32.const 64))"
    nan = run(f"(f32.store (i32.const 16) (f32.div {zero} {zero}))" + SAY, WRITE)
    assert nan.stdout[:4] == struct.pack("<I", 0x7FC00000)
    # x86's own instruction gives 0x80000000 for each of these.
    truncate = "(i32x4.relaxed_trunc_f32x4_s (v128.load (i32.const 64)))"
    fill = "(v128.store (i32.const 64) (v128.const f32x4 nan inf -inf 1e20))"
    relaxed = run(f"{fill} (v128.store (i32.const 16) {truncate})" + SAY, WRITE)
    assert struct.unpack("<4i", relaxed.stdout) == (0, 2**31 - 1, -(2**31), 2**31 - 1)


@pytest.mark.usefixtures("any_machine")
def test_the_stack_ends_at_one_depth_whatever_the_size_of_its_frames():
    assert run(2 * f"(drop (call $down (i32.const {DEEPEST})))", RECURSE).failure is None
    assert run(f"(drop (call $down (i32.const {DEEPEST + 1})))", RECURSE).stop == "stack"


def test_the_machines_own_stack_is_never_an_outcome(monkeypatch):
    monkeypatch.setattr(program, "_NATIVE_STACK_BYTES", 1 << 16)
    with pytest.raises(TaskError, match="frames"):
        run(f"(drop (call $down (i32.const {DEEPEST})))", RECURSE)


@pytest.mark.parametrize(
    ("body", "more", "stop"),
    [
        ("unreachable", "", "abort"),
        ("(drop (i32.load (i32.const 65533)))", "", "access"),
        ("(drop (memory.grow (i32.const 1))) (drop (i32.load (i32.const 65533)))", "", None),
        ("(drop (memory.grow (i32.const 16))) (drop (i32.load (i32.const 65533)))", "", "memory"),
        ("(drop (memory.grow (i32.const 16)))", "", None),
        ("(drop (i32.div_u (i32.const 1) (i32.load (i32.const 0))))", "", "arithmetic"),
        ("(call_indirect (i32.const 0))", "(table 1 funcref)", "call"),
        ("(call_indirect (i32.const 0))", "(table funcref (elem 0))", "stack"),
        ("", '(data (i32.const 65536) "x")', "access"),
        ("", "(func $first (loop br 0)) (start $first)", "fuel"),
        ("(loop (memory.fill (i32.const 0) (i32.const 1) (i32.const 65536)) br 0)", "", "fuel"),
        ("(loop (drop (call $sched_yield)) br 0)", WASI.format("sched_yield", ""), "fuel"),
        (
            "(drop (call $random_get (i32.const -1) (i32.const 2)))",
            WASI.format("random_get", "i32 i32"),
            "access",
        ),
        (
            "(br_if 0 (i32.lt_s (table.grow (ref.null func) (i32.const 1)) (i32.const 0))) "
            "unreachable",
            "(table 1 9 funcref)",
            None,
        ),
    ],
)
@pytest.mark.usefixtures("any_machine")
def test_each_way_to_stop_has_its_name(body, more, stop):
    assert run(body, more, fuel=10**6, memory=1 << 20).stop == stop


def test_a_module_that_starts_over_its_memory_fails_each_input():
    assert run("", pages=17, memory=1 << 20).stop == "memory"


@pytest.mark.parametrize(
    ("module", "complaint"),
    [
        (b"#!/bin/sh", "not a WebAssembly module"),
        (b"\0asm" + bytes(32 << 20), "over the limit of 32 MiB"),
        (assemble("")[:-3], "cannot be loaded"),
        (bytes(wasmtime.wat2wasm("(module)")), "no function _start"),
        (bytes(wasmtime.wat2wasm("(component)")), "cannot be loaded"),
        (assemble("", '(import "env" "system" (func))'), "env.system"),
        (assemble("", '(import "wasi_snapshot_preview1" "x" (global i32))'), "only WASI's"),
        (assemble("", WASI.format("fd_write", "f32")), "cannot be loaded"),
        (assemble("", pages="1 1 shared"), "threads"),
        (assemble("(return_call 0)"), "tail call"),
        (assemble("", "(table 1000001 funcref)"), "entries"),
        # Valid only once the rewriting has added a global, which counts the stack.
        (assemble("(global.set 0 (i32.const 0))"), "unknown global"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_command_is_refused(module, complaint):
    with pytest.raises(TaskError, match=complaint):
        load(module)


@pytest.mark.slow
async def test_a_machine_short_of_memory_gives_no_outcome(tmp_path, store):
    """This holds even though the module would get by with whatever memory it was granted."""
    greedy = "(loop (br_if 0 (i32.ge_s (memory.grow (i32.const 64)) (i32.const 0))))"
    module = assemble(greedy + "(i32.store (i32.const 16) (memory.size))" + SAY, WRITE)
    work = WasmWork(module=store.write(module), memory=64 << 20)
    async with open_worker(tmp_path / "worker", memory=1 << 30) as worker:
        with pytest.raises(OutOfMemoryError):
            await run_group(worker, store, work.model_copy(update={"memory": 1 << 30}), [b""])
        (outcome,) = await run_group(worker, store, work, [b""])
    assert int.from_bytes(outcome.stdout, "little") == 1 + 15 * 64


def test_the_secret_shows_memory_that_the_output_does_not():
    def finish(number):
        module = assemble(f"(i32.store (i32.const 99) (i32.const {number}))")
        group, work = pack_inputs([b""]), WasmWork(module=digest_of(module))
        blobs = {digest_of(blob): blob for blob in (module, group)}
        runner = WasmRunner(work.encode(), blobs.__getitem__, "cpu")
        return runner.run(group_task(digest_of(group), 1), None)

    assert finish(1) == finish(1)
    assert finish(1).output == finish(2).output
    assert finish(1).secret != finish(2).secret


@pytest.mark.parametrize(("turns", "is_hashed"), [(1, False), (10**7, True)])
def test_only_as_much_memory_is_hashed_as_the_fuel_pays_for(turns, is_hashed):
    body = f"""(i32.store (i32.const {2 << 20}) (i32.const {{}}))
        (loop (i32.store (i32.const 0) (i32.add (i32.load (i32.const 0)) (i32.const 1)))
            (br_if 0 (i32.lt_u (i32.load (i32.const 0)) (i32.const {turns}))))"""
    one, other = (run(body.format(number), pages=64).secret for number in (1, 2))
    assert (len(one), one != other) == (32, is_hashed)


def test_a_program_that_is_stopped_adds_nothing_to_the_secret():
    assert run("(i32.store (i32.const 0) (i32.const 1)) unreachable").secret == b""


def test_another_machine_gives_the_same_bits_and_fuel(module, request):
    def outcomes():
        loaded = load(module, memory=1 << 22, fuel=10**7)
        found = map(loaded.run, (b"draw", b"hoard", b"exit 3", b"sleep 9", b"loop"))
        return [(each, each.secret) for each in found]

    here = outcomes()
    request.getfixturevalue("interpreted")
    assert outcomes() == here
