"""Times a whole batch job against local pools with as many workers: `python -m benchmarks.batch`.

Each input is a slice of the Bible, in which a WebAssembly program takes about a second to find the
repeated passages. The job is timed from the start of `tensorbid job submit` to its exit, so it
includes the trial, the auction, the audits and the refund. All parties share this machine.
By default nothing confirms the outputs, so that the job and the pools do the same work.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import get_args

import psutil
import wasmtime

from market.base.blobs import digest_of
from market.compute.batch.wasm.program import WasmProgram
from market.compute.batch.work import WasmWork
from market.protocol.confirming import Confirm
from node.system.home import HOME_VARIABLE

SOURCE = Path(__file__).parent / "workloads" / "repeats.c"
TENSORBID = (sys.executable, "-m", "cli")


@cache
def metered(module: Path) -> WasmProgram:
    code = module.read_bytes()
    return WasmProgram(WasmWork(module=digest_of(code), fuel=10**12), code)


def run_metered(module: Path, file: Path, out: Path) -> None:
    """As a miner does."""
    (out / file.name).write_bytes(metered(module).run(file.read_bytes()).stdout)


@cache
def bare(module: Path) -> tuple[wasmtime.Engine, wasmtime.Linker, wasmtime.Module]:
    engine = wasmtime.Engine()
    linker = wasmtime.Linker(engine)
    linker.define_wasi()
    return engine, linker, wasmtime.Module.from_file(engine, module)


def run_bare(module: Path, file: Path, out: Path) -> None:
    """With wasmtime's defaults: no fuel and no limits."""
    engine, linker, compiled = bare(module)
    with wasmtime.Store(engine) as store:
        wasi = wasmtime.WasiConfig()
        wasi.stdin_file, wasi.stdout_file = file, out / file.name
        store.set_wasi(wasi)
        start = linker.instantiate(store, compiled).exports(store)["_start"]
        assert isinstance(start, wasmtime.Func)
        start(store)


def time_pool(run: Callable[[Path, Path, Path], None], folder: Path, workers: int) -> float:
    """Its processes are forked with their libraries loaded."""
    out = folder / run.__name__
    out.mkdir()
    calls = [(folder / "repeats.wasm", file, out) for file in sorted((folder / "in").iterdir())]
    start = time.perf_counter()
    with get_context("fork").Pool(workers) as pool:
        pool.starmap(run, calls, chunksize=1)
    return time.perf_counter() - start


def tensorbid(*arguments: object) -> dict:  # type: ignore[type-arg]
    command = [*TENSORBID, *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3600, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return dict(json.loads(done.stdout))


def time_job(folder: Path, workers: int, confirm: str) -> float:
    os.environ[HOME_VARIABLE] = str(folder / "home")
    try:
        nodes = tensorbid("testnet", "up", "--miners", workers)["nodes"]
        before, start = processor_seconds(nodes), time.perf_counter()
        job = tensorbid(
            *("job", "submit", "--wasm", folder / "repeats.wasm", "--inputs", folder / "in"),
            *("--shards", workers, "--confirm", confirm, "--out", folder / "out", "--yes"),
        )
        seconds, after = time.perf_counter() - start, processor_seconds(nodes)
    finally:
        tensorbid("testnet", "down")
    tasks, audited = (sum(miner[key] for miner in job["miners"]) for key in ("tasks", "audited"))
    print(f"job: {seconds:.1f} s, {job['train_seconds']:.1f} s of it from first task to last")
    print(f"  {audited} of {tasks} tasks were replayed")
    print("  processor seconds:", *(f"{part} {after[part] - before[part]:.1f}," for part in after))
    return seconds


def processor_seconds(nodes: list[dict]) -> dict[str, float]:  # type: ignore[type-arg]
    own = os.times()
    parts = {"poster": own.children_user + own.children_system}
    for node in nodes:
        process, role = psutil.Process(node["pid"]), node["role"]
        for part, members in ((f"{role}s", [process]), (f"{role}s' workers", process.children())):
            parts[part] = parts.get(part, 0) + sum(sum(each.cpu_times()[:2]) for each in members)
    return parts


def write_workload(folder: Path, inputs: int, size: int) -> None:
    clang = ["clang-14", "--target=wasm32-wasi", "-O2", "-s", "-o", folder / "repeats.wasm", SOURCE]
    subprocess.run(list(map(str, clang)), check=True, timeout=60)
    text = subprocess.check_output(["bible", "-l200", "gen1:1-rev22:21"], timeout=60)
    (folder / "in").mkdir()
    for number in range(inputs):
        start = number * (len(text) - size) // inputs
        (folder / "in" / f"{number:04}.txt").write_bytes(text[start : start + size])


def contents(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.glob("*.txt")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=120)
    parser.add_argument("--bytes", type=int, default=29_000, help="of each input")
    parser.add_argument("--workers", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--confirm", choices=get_args(Confirm), default="sample")
    parser.add_argument("--skip", choices=("bare", "pools"))
    options = parser.parse_args()
    runs = {None: (run_metered, run_bare), "bare": (run_metered,), "pools": ()}[options.skip]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_workload(folder, options.inputs, options.bytes)
        job = time_job(folder, options.workers, options.confirm)
        for run in runs:
            pool = time_pool(run, folder, options.workers)
            assert contents(folder / run.__name__) == contents(folder / "out") != {}
            each = pool * options.workers / options.inputs
            name = run.__name__.removeprefix("run_")
            print(f"{name} pool: {pool:.1f} s, {each:.2f} s an input; job / pool {job / pool:.2f}")


if __name__ == "__main__":
    main()
