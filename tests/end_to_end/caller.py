"""A program that never closes its model: `python -m tests.end_to_end.caller HOME exit|hang`."""

import sys
import time

import torch

from node.poster.stages import live_lease
from tensorbid.distributed import DistributedModel
from tests.compute.stages.models import rows, skip
from tests.end_to_end.stages import counted

if __name__ == "__main__":
    live_lease.RUN_SECONDS = 3600
    with counted() as answered, torch.no_grad():
        model = DistributedModel(skip(), stages=2, budget="0.1", home=sys.argv[1])
        for seed in range(3):
            model(rows(seed=seed)[0])
    print(model.job, sum(answered.values()), flush=True)
    while sys.argv[2] == "hang":
        time.sleep(1)
