"""One of the two ranks that `benchmarks.rig` starts. Its arguments are SECONDS MODEL..."""

import copy
import json
import random
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import tensorbid.hvd as hvd
from benchmarks.rig import WORKERS
from node.poster.models.architectures.gpt import gpt
from node.poster.models.architectures.resnet import resnet20
from node.rig.exchange import Exchange
from node.rig.horovod.world import current
from node.rig.planner import Link, Plan
from node.rig.reduction import Reduction
from node.rig.schedule import TIMED_STEPS

BUCKETS_MIB = (0.1, 0.25, 0.5, 1, 2)
_MIN_ROUNDS = 5
_DDP_WARM_STEPS = 2


def workload(name: str) -> tuple[nn.Module, Tensor, Tensor]:
    """The batches are random, since their values do not change what a step costs."""
    if name == "resnet20":
        return resnet20((3, 32, 32), 10, False), torch.randn(16, 3, 32, 32), torch.randint(10, [16])
    if name == "transformer":
        return gpt(256, 64), torch.randint(256, [16, 64]), torch.randint(256, [16, 64])
    blocks = (nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.ReLU()) for _ in range(24))
    return (
        nn.Sequential(*blocks, nn.Linear(256, 10)),
        torch.randn(512, 256),
        torch.randint(10, [512]),
    )


def each_alone(sizes: Sequence[int], _ready: Sequence[float], _link: Link) -> Plan:
    return tuple(range(1, len(sizes) + 1))


def all_in_one(sizes: Sequence[int], _ready: Sequence[float], _link: Link) -> Plan:
    return (len(sizes),)


def greedy(sizes: Sequence[int], ready: Sequence[float], link: Link) -> Plan:
    """The published rule: a message takes in the next tensor if that delays it by under alpha."""
    plan, free, size = [], 0.0, 0
    for end in range(1, len(sizes)):
        size += sizes[end - 1]
        start = max(free, ready[end - 1])
        if ready[end] - start >= link.transfer.alpha:
            plan.append(end)
            free, size = start + link.transfer.of(size), 0
    return (*plan, len(sizes))


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def silent(model: nn.Module):
    return model, sgd(model)


def planned(model: nn.Module):
    """As a user writes it, with no tuning."""
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    return model, hvd.DistributedOptimizer(sgd(model), model.named_parameters())


def grouped(planner: Callable, model: nn.Module):
    names = {parameter: name for name, parameter in model.named_parameters()}
    link = current().link(torch.device("cpu"))
    exchange = Exchange(names, current().peers, link, Reduction(), planner=planner)
    optimizer = sgd(model)
    optimizer.register_step_pre_hook(lambda *_: exchange.finish())
    return model, optimizer


def ddp(model: nn.Module, **options: object):
    return DistributedDataParallel(model, **options), sgd(model)


METHODS = {
    "silent": silent,
    "planned": planned,
    "each": partial(grouped, each_alone),
    "one": partial(grouped, all_in_one),
    "greedy": partial(grouped, greedy),
    "ddp": ddp,
    **{
        f"{size} MiB": partial(ddp, bucket_cap_mb=size, gradient_as_bucket_view=True)
        for size in BUCKETS_MIB
    },
}


def time_step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> float:
    """That of the slower rank."""
    dist.barrier()
    start = time.perf_counter()
    optimizer.zero_grad()
    functional.cross_entropy(model(x).flatten(0, -2), y.flatten()).backward()
    optimizer.step()
    taken = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return taken.item()


def measure(name: str, seconds: float) -> dict:
    torch.manual_seed(0)
    model = workload(name)[0]
    torch.manual_seed(1 + hvd.rank())
    _, *batch = workload(name)
    runs = {method: arrange(copy.deepcopy(model)) for method, arrange in METHODS.items()}
    for method, run in runs.items():
        is_ours = method in ("planned", "each", "one", "greedy")
        for _ in range(TIMED_STEPS + 2 if is_ours else _DDP_WARM_STEPS):
            time_step(*run, *batch)
    times = {method: [] for method in runs}
    chance = random.Random(0)
    while len(times["silent"]) < _MIN_ROUNDS or sum(map(sum, times.values())) < seconds:
        for method in chance.sample(list(runs), len(runs)):
            times[method].append(time_step(*runs[method], *batch))
    schedule = runs["planned"][1].schedule
    return {
        "rounds": len(times["silent"]),
        "steps": {method: median(each) for method, each in times.items()},
        "times": times,
        "messages": len(schedule.plan),
        "link": asdict(schedule.link),
        "added": {count: schedule.projected(count).added_seconds for count in (2, *WORKERS)},
    }


def main() -> None:
    hvd.init()
    found = {name: measure(name, float(sys.argv[1])) for name in sys.argv[2:]}
    if hvd.rank() == 0:
        print(json.dumps(found))


if __name__ == "__main__":
    main()
