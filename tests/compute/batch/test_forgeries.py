"""Try batch tasks whose counts, sizes, modules, images, outputs or states are false."""

import io
import json
import tarfile
from collections import Counter
from dataclasses import replace
from pathlib import PurePosixPath
from random import Random
from typing import get_args

import pytest

from market.base.blobs import digest_of
from market.base.errors import TaskError
from market.compute.batch.groups import (
    Outcome,
    Stop,
    group_task,
    pack_inputs,
    pack_outcomes,
    unpack_outcomes,
    validate_outcomes,
)
from market.compute.batch.images import MOUNTED, ImageEntry, pack_files, write_tar
from market.compute.batch.runners import ContainerRunner, WasmRunner
from market.compute.batch.wasm.wasi import SIGNATURES
from market.compute.batch.work import ContainerWork, WasmWork
from tests.compute.batch.builds import assemble

ECHO = assemble(
    """(i32.store (i32.const 0) (i32.const 16)) (i32.store (i32.const 4) (i32.const 32))
    (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 4)))
    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))""",
    "".join(
        f'(import "wasi_snapshot_preview1" "fd_{name}" '
        f"(func ${name} (param i32 i32 i32 i32) (result i32)))"
        for name in ("read", "write")
    ),
)
LIMITS = {"output": 32, "memory": 16 << 20}
NUMBERS = (0, 1, 2, 3, 8, 31, 33, 1024, 65_530, 65_536, 2**31 - 1, 2**32 - 1)


class Echoing(ContainerRunner):
    """This stands in for the engine. All that is checked here happens outside a container."""

    def run_all(self, group):
        return [Outcome(0, stdin[:32]) for stdin in group]


class Job:
    def __init__(self, kind, module=ECHO):
        self.blobs = {}
        if kind == "wasm":
            self.work, runner = (
                WasmWork(module=self.write(module), fuel=10**7, **LIMITS),
                WasmRunner,
            )
        else:
            self.work, runner = (
                ContainerWork(files=self.write(b""), command=("a",), **LIMITS),
                Echoing,
            )
        self.runner = runner(self.work.encode(), self.blobs.__getitem__, "cpu")

    def write(self, blob):
        self.blobs[digest_of(blob)] = blob
        return digest_of(blob)

    def run(self, group, units, state=None):
        """Return the finished task, or None if the task is refused."""
        try:
            return self.runner.run(group_task(self.write(group), units), state)
        except TaskError:
            return None


def some_inputs(draw):
    return [draw.randbytes(draw.randrange(20)) for _ in range(draw.randint(1, 5))]


def reframed(blob, draw):
    """Change a count or a size in the header, or the length of what follows it."""
    end = 4 + int.from_bytes(blob[:4])
    header, body = json.loads(blob[4:end]), blob[end:]
    (items,) = (value for value in header.values() if isinstance(value, list))
    spot, number = draw.randrange(len(items)), draw.choice([*NUMBERS, -1, 2**63])
    match draw.randrange(5):
        case 0:
            del items[spot]
        case 1:
            items.append(items[spot])
        case 2:
            body = draw.choice([body[1:], body + b"x"])
        case _ if isinstance(items[spot], dict):
            key = draw.choice([key for key, value in items[spot].items() if isinstance(value, int)])
            items[spot][key] = number
        case _:
            items[spot] = number
    text = json.dumps(header, separators=(",", ":")).encode()
    return len(text).to_bytes(4) + text + body


@pytest.fixture(params=["wasm", "container"])
def job(request):
    return Job(request.param)


def test_a_task_runs_only_if_its_counts_and_sizes_are_true(job):
    for seed in range(200):
        inputs = some_inputs(draw := Random(seed))
        true, units = pack_inputs(inputs), len(inputs)
        output, *_ = job.run(true, units)
        assert [each.stdout for each in unpack_outcomes(output, job.work, units)] == inputs
        assert job.run(true, draw.choice([units + 1, max(units - 1, 1) + (units == 1)])) is None
        forged = reframed(true, draw)
        assert forged == true or job.run(forged, units) is None


def test_a_forged_state_changes_no_result_and_is_not_passed_on(job):
    for seed in range(20):
        inputs = some_inputs(draw := Random(seed))
        output, state, secret = job.run(pack_inputs(inputs), len(inputs))
        assert state == b""
        for forged in (output, draw.randbytes(99)):
            assert job.run(pack_inputs(inputs), len(inputs), forged) == (output, b"", secret)


def forged_outcomes(outcomes, draw):
    spot = draw.randrange(len(outcomes))
    true = outcomes[spot]
    false = draw.choice(
        [
            replace(true, stdout=true.stdout[::-1] + b"x" * draw.choice([1, 40])),
            replace(true, exit_code=draw.choice([1, 137])),
            replace(true, fuel=true.fuel + draw.choice([1, 10**7])),
            replace(true, stop=draw.choice(get_args(Stop))),
            Outcome(None, stop=draw.choice(get_args(Stop))),
        ]
    )
    return [
        *outcomes[:spot],
        *draw.choice([[false]] * 4 + [[], [true, true]]),
        *outcomes[spot + 1 :],
    ]


def test_a_forged_output_fails_its_screen_or_differs_from_its_replay(job):
    verdicts = Counter()
    for seed in range(300):
        inputs = some_inputs(draw := Random(seed))
        true, units = job.run(pack_inputs(inputs), len(inputs))[0], len(inputs)
        outcomes = unpack_outcomes(true, job.work, units)
        forged = draw.choice([reframed(true, draw), pack_outcomes(forged_outcomes(outcomes, draw))])
        try:
            validate_outcomes(forged, len(forged), job.work, units)
        except TaskError:
            verdicts["screened"] += 1
            continue
        verdicts["replayed"] += 1
        assert len(forged) <= job.work.largest_output(units)
        assert job.runner.distance(forged, true) == (forged != true)
        for each in unpack_outcomes(forged, job.work, units):
            assert each.fuel <= getattr(job.work, "fuel", 0)
            assert not (each.stop and each.stdout)
            assert each.stop != {"fuel": "time", "seconds": "fuel"}[job.work.meter]
    assert min(verdicts.values()) > 30


def wasi_caller(draw):
    """Build a module that makes one system call, with nonsensical addresses and counts."""
    name = draw.choice(sorted(SIGNATURES.keys() - {"proc_exit"}))
    kinds = ["i64" if letter == "I" else "i32" for letter in SIGNATURES[name]]
    numbers = " ".join(f"({kind}.const {draw.choice(NUMBERS)})" for kind in kinds)
    fill = "".join(
        f"\\{byte:02x}" for _ in range(16) for byte in draw.choice(NUMBERS).to_bytes(4, "little")
    )
    function = f"(func $f (param {' '.join(kinds)}) (result i32))"
    imported = f'(import "wasi_snapshot_preview1" "{name}" {function})'
    return assemble(f"(drop (call $f {numbers}))", f'{imported} (data (i32.const 0) "{fill}")')


def damaged_module(draw):
    spot = draw.randrange(8, len(ECHO))
    return ECHO[:spot] + bytes([draw.choice([0, 1, 2, 0x7F, ECHO[spot] ^ 1])]) + ECHO[spot + 1 :]


@pytest.mark.parametrize("make", [wasi_caller, damaged_module])
def test_a_module_with_false_counts_is_refused_or_repeats(make):
    ran = 0
    for seed in range(200):
        module = make(Random(seed))
        first, second = (Job("wasm", module).run(pack_inputs([b"input"] * 2), 2) for _ in range(2))
        assert first == second
        if first:
            ran += 1
            one, other = unpack_outcomes(first[0], Job("wasm").work, 2)
            assert one == other
    assert ran > 30


def test_an_image_with_false_sizes_or_paths_is_refused_or_stays_within_itself():
    names, taken = ["a", "a", "b", "etc", "hosts", "..", "", "tmp"], 0
    for seed in range(1000):
        draw, entries = Random(seed), [ImageEntry(path="a", kind="folder")]
        for _ in range(draw.randint(1, 2)):
            path, target = ("/".join(draw.choices(names, k=draw.randint(1, 2))) for _ in range(2))
            kind = draw.choice(["folder", "file", "program", "link", "alias"])
            target *= kind in ("link", "alias")
            entries.append(
                ImageEntry(path=path, kind=kind, size=draw.choice([0, 0, 3]), target=target)
            )
        blob = pack_files(entries, [b"xyz"[: entry.size] for entry in entries])
        try:
            write_tar(draw.choice([blob, blob, reframed(blob, draw)]), packed := io.BytesIO())
        except TaskError:
            continue
        taken += 1
        with tarfile.open(fileobj=io.BytesIO(packed.getvalue())) as tar:
            folders = {"."} | {member.name for member in tar if member.isdir()}
            assert len(tar.getnames()) == len(set(tar.getnames()))
            for member in tar:
                path = PurePosixPath(member.name)
                assert str(path.parent) in folders
                assert not {"..", "/"} & set(path.parts)
                assert path.parts[0] not in MOUNTED
                if member.isreg() and member.name != "etc/hosts":
                    assert tar.extractfile(member).read() == b"xyz"[: member.size]
    assert taken > 30
