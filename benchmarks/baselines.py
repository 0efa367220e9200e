"""One worker of a method that Tensorbid is compared with. `benchmarks.race` starts them."""

import argparse
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import islice
from pathlib import Path
from urllib.request import urlopen

import torch
import torch.distributed as dist
import zstandard
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.memory import memory
from benchmarks.plain import Plain, load_job
from market.base.blobs import ReadBlob
from market.base.record import Digest

SNAPSHOT_STEPS = 50
_AVERAGING_SECONDS = 120
METHODS = ("silent", "ddp", "ddp-fp16", "post-local", "hivemind")


class Hivemind:
    """Local updates, with hivemind averaging the weights in fp16 while training goes on.

    That is what its `Optimizer` does with `use_local_updates`. Driving the averager by step count
    spares it the progress tracker and the wait for a group.
    """

    def __init__(self, plain: Plain, period: int, address: str) -> None:
        from hivemind import DHT
        from hivemind.averaging import DecentralizedAverager
        from hivemind.compression import Float16Compression

        options = {"start": True, "host_maddrs": [f"/ip4/{address}/tcp/0"]}
        options |= {"use_relay": False, "auto_nat": False, "nat_port_map": False}
        dht = None if dist.get_rank() else DHT(**options)
        first = [dht and [str(each) for each in dht.get_visible_maddrs()]]
        dist.broadcast_object_list(first)
        self._averager = DecentralizedAverager(
            [plain.vector().clone()],
            dht or DHT(initial_peers=first[0], **options),
            start=True,
            prefix="race",
            target_group_size=dist.get_world_size(),
            compression=Float16Compression(),
            allow_state_sharing=False,
        )
        self._plain, self._period, self._steps = plain, period, 0
        self._pending = self._sent = None

    @torch.no_grad()
    def after_step(self, *_: object) -> None:
        self._steps += 1
        is_due = self._steps % self._period == 0
        if self._pending and (is_due or self._pending.done()):
            self._pending.result(_AVERAGING_SECONDS)
            with self._averager.get_tensors() as (mean,):
                changes = (mean - self._sent).split([each.numel() for each in self._plain.weights])
            for weight, change in zip(self._plain.weights, changes, strict=True):
                weight += change.view(weight.shape)
            self._pending = None
        if is_due and self._steps < self._plain.steps:
            self._sent = self._plain.vector()
            with self._averager.get_tensors() as (shared,):
                shared.copy_(self._sent)
            self._pending = self._averager.step(wait=False, timeout=_AVERAGING_SECONDS)


def arrange(plain: Plain, method: str, period: int, address: str):
    module: nn.Module = plain.objective.train()
    optimizer = plain.optimizer()
    if method == "hivemind":
        optimizer.register_step_post_hook(Hivemind(plain, period, address).after_step)
    if method == "post-local":
        averager = PeriodicModelAverager(period, warmup_steps=period - 1)
        return module, PostLocalSGDOptimizer(optimizer, averager)
    if method.startswith("ddp"):
        module = DistributedDataParallel(module, gradient_as_bucket_view=True)
        if method == "ddp-fp16":
            module.register_comm_hook(None, fp16_compress_hook)
    return module, optimizer


def fetching(url: str, chunks: Iterable[Digest]) -> ReadBlob:
    """Fetch compressed chunks in the background, and wait only for the one needed."""

    def fetch(chunk: Digest) -> bytes:
        with urlopen(f"{url}/{chunk}", timeout=_AVERAGING_SECONDS) as response:
            return zstandard.decompress(response.read())

    pool = ThreadPoolExecutor(1)
    futures = {chunk: pool.submit(fetch, chunk) for chunk in chunks}
    return lambda chunk: futures[chunk].result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--address", required=True)
    parser.add_argument("--period", type=int, default=1, help="steps between averages")
    parser.add_argument("--steps", type=int, help="stop early, to time a step")
    parser.add_argument("--longer", type=int, help="train this many steps, in place of the job's")
    parser.add_argument("--data", help="fetch the rows from this URL while training")
    arguments = parser.parse_args()
    plain = Plain(
        load_job(arguments.job, **{"steps": arguments.longer} if arguments.longer else {})
    )
    dist.init_process_group("gloo", timeout=timedelta(minutes=10))
    module, optimizer = arrange(plain, arguments.method, arguments.period, arguments.address)
    snapshots, wanted = [], plain.chunks(dist.get_rank())
    dist.barrier()
    start = time.perf_counter()
    read = fetching(arguments.data, wanted) if arguments.data else None
    batches = islice(plain.batches([dist.get_rank()], read), arguments.steps)
    for number, rows in enumerate(batches):
        plain.step(module, optimizer, number, rows)
        if (number + 1) % SNAPSHOT_STEPS == 0 or number + 1 == arguments.steps:
            snapshots.append((number + 1, time.perf_counter() - start, plain.vector()))
    kept = sum(vector.nbytes for _, _, vector in snapshots)
    torch.save({"snapshots": snapshots, "peak": memory("VmHWM") - kept}, arguments.out)
    dist.barrier()
    os._exit(0)  # hivemind's own shutdown waits for peers that have left.


if __name__ == "__main__":
    main()
