import torch
from torch import nn

from tests.compute.training.conftest import prepare_arrays
from tests.poster.models.test_architectures import ARCHITECTURES, TABLE, examples, head

MODELS = ARCHITECTURES | {"wide": (TABLE, lambda: head(nn.Linear(6, 700), nn.GELU()))}
"""Only `wide` has weights large enough to be compressed."""


def architecture_job(name, **train):
    shape, build = MODELS[name]
    torch.manual_seed(0)
    module = build()
    defaults = {"shards": 2, "steps": 4, "round_steps": 2}
    return prepare_arrays(module, *examples(shape), **defaults | train)
