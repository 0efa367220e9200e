"""One worker of a method that Tensorbid is compared with. `benchmarks.race` starts them."""

import argparse
import os
import resource
import time
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.plain import Plain, load_job

SNAPSHOT_STEPS = 50
METHODS = ("silent", "ddp", "ddp-fp16", "post-local", "hivemind")


def join_hivemind(plain: Plain, period: int, address: str) -> torch.optim.Optimizer:
    """Local updates, averaged in fp16 in the background: its fastest setting."""
    import hivemind
    from hivemind.compression import Float16Compression

    quiet = {"use_relay": False, "auto_nat": False, "nat_port_map": False}
    first: list[list[str]] = [[]]
    options = {"start": True, "host_maddrs": [f"/ip4/{address}/tcp/0"], **quiet}
    if dist.get_rank() == 0:
        dht = hivemind.DHT(**options)
        first = [[str(each) for each in dht.get_visible_maddrs()]]
    dist.broadcast_object_list(first)
    if dist.get_rank():
        dht = hivemind.DHT(initial_peers=first[0], **options)
    return hivemind.Optimizer(
        dht=dht,
        run_id="race",
        optimizer=plain.optimizer(),
        use_local_updates=True,
        batch_size_per_step=plain.train.batch_size,
        target_batch_size=period * plain.train.batch_size * dist.get_world_size(),
        state_averaging_compression=Float16Compression(),
        matchmaking_time=1.0,
        averaging_timeout=30.0,
    )


def arrange(plain: Plain, method: str, period: int, address: str):
    module: nn.Module = plain.objective.train()
    if method == "hivemind":
        return module, join_hivemind(plain, period, address)
    optimizer = plain.optimizer()
    if method == "post-local":
        averager = PeriodicModelAverager(period, warmup_steps=period - 1)
        return module, PostLocalSGDOptimizer(optimizer, averager)
    if method.startswith("ddp"):
        module = DistributedDataParallel(module, gradient_as_bucket_view=True)
        if method == "ddp-fp16":
            module.register_comm_hook(None, fp16_compress_hook)
    return module, optimizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--address", required=True)
    parser.add_argument("--period", type=int, default=1, help="steps between averages")
    parser.add_argument("--steps", type=int, help="stop early, to time a step")
    arguments = parser.parse_args()
    plain = Plain(load_job(arguments.job))
    dist.init_process_group("gloo", timeout=timedelta(minutes=10))
    module, optimizer = arrange(plain, arguments.method, arguments.period, arguments.address)
    batches = islice(plain.batches([dist.get_rank()]), arguments.steps)
    snapshots = []
    dist.barrier()
    start = time.perf_counter()
    for number, rows in enumerate(batches):
        plain.step(module, optimizer, number, rows)
        if (number + 1) % SNAPSHOT_STEPS == 0 or number + 1 == arguments.steps:
            snapshots.append((number + 1, time.perf_counter() - start, plain.vector()))
    kept = sum(vector.nbytes for _, _, vector in snapshots)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - kept
    torch.save({"snapshots": snapshots, "peak": peak}, arguments.out)
    dist.barrier()
    os._exit(0)  # hivemind's own shutdown waits for peers that have left.


if __name__ == "__main__":
    main()
