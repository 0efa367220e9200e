"""A small program for batch jobs, and a job that runs it."""

from types import SimpleNamespace

import tomli_w
from eth_utils import to_checksum_address

from market.protocol.lease import Contribution, LeaseState
from tests.parties import named

ECHO = """
;; Copies its input. One that starts with ! goes to stderr, with exit code 3. With @ it never ends.
(module
  (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
  (memory (export "memory") 2)
  (func (export "_start") (local $fails i32)
    (i32.store (i32.const 0) (i32.const 16))
    (i32.store (i32.const 4) (i32.const 100000))
    (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 4)))
    (loop $spin (br_if $spin (i32.eq (i32.load8_u (i32.const 16)) (i32.const 64))))
    (local.set $fails (i32.eq (i32.load8_u (i32.const 16)) (i32.const 33)))
    (drop (call $write (i32.add (i32.const 1) (local.get $fails))
      (i32.const 0) (i32.const 1) (i32.const 8)))
    (call $exit (i32.mul (local.get $fails) (i32.const 3)))))
"""


def address(name):
    return to_checksum_address(named(name)[:42])


def contribution(lease, output, units):
    """A result with only what the rules of confirming read, and no signatures."""
    result = SimpleNamespace(message=SimpleNamespace(lease=lease, output=output))
    return Contribution.model_construct(delivery=SimpleNamespace(result=result), units=units)


def closed_lease(name, sound=0, state=LeaseState.FINISHED):
    return SimpleNamespace(id=name, state=state, sound=sound)


def write_files(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def outputs_in(out):
    files = (path.relative_to(out) for path in out.rglob("*") if path.is_file())
    return {str(f): (out / f).read_bytes() for f in files if f.parts[0] != ".tensorbid"}


def write_batch(folder, contents, coverage=None, confirm=None, **task):
    write_files(folder / "in", contents)
    (folder / "echo.wat").write_text(ECHO)
    audit = {"coverage": coverage, "confirm": confirm}
    job = {
        "task": {"wasm": "echo.wat", "inputs": "in", "fuel": 1_000_000} | task,
        "audit": {key: value for key, value in audit.items() if value},
        "pay": {"budget": "100"},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return folder / "job.toml"
