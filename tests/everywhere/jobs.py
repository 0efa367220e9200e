"""Prepare four small jobs, and store their blobs in a folder for other interpreters to train."""

import json

import numpy as np
import torch
from torch import nn

from market.compute.training.plan import Merge
from tests.compute.training.conftest import prepare_arrays

STEPS = 200


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(40, 12), nn.Linear(24, 3)
        self.lstm = nn.LSTM(12, 24, num_layers=2, dropout=0.1, batch_first=True)

    def forward(self, x):
        return self.head(self.lstm(self.table(x))[0][:, -1])


def mlp(rng):
    x = rng.standard_normal((400, 20), np.float32)
    return nn.Sequential(nn.Linear(20, 256), nn.GELU(), nn.Linear(256, 3)), x, x[:, :3].argmax(1)


def resnet(rng):
    def layer(*sizes):
        return nn.Conv2d(*sizes, padding=1, bias=False), nn.BatchNorm2d(sizes[1])

    x = rng.standard_normal((400, 3, 12, 12), np.float32)
    block = Residual(*layer(16, 16, 3), nn.ReLU(inplace=True), nn.Dropout(0.1), *layer(16, 16, 3))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 3)
    module = nn.Sequential(*layer(3, 16, 3), nn.ReLU(), block, *layer(16, 24, 3, 2), *head)
    return module, x, x.mean((2, 3)).argmax(1)


def lstm(rng):
    x = rng.integers(0, 40, (400, 6))
    return Recurrent(), x, x[:, 0] % 3


def llama(rng):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(**sizes, **heads, tie_word_embeddings=True))
    adapters = LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear")
    tokens = (rng.integers(0, 64, (400, 1)) + 5 * np.arange(13)) % 64
    return get_peft_model(base, adapters), tokens[:, :-1], tokens[:, 1:]


def write_jobs(folder):
    """Each step has two batches, so that a rig can share it. Every merge but the first pushes."""
    jobs = {}
    for build in (mlp, resnet, lstm, llama):
        torch.manual_seed(0)
        settings = {"steps": STEPS, "round_steps": 10, "shards": 1, "accumulate": 2}
        job = prepare_arrays(*build(np.random.default_rng(0)), **settings)
        pushing = job.training.model_copy(update={"merge": Merge(momentum=0.8, push=0.6)})
        jobs[build.__name__] = job.write(pushing.encode()), job.first
        for digest, blob in job.blobs.items():
            (folder / digest).write_bytes(blob)
    (folder / "jobs.json").write_text(json.dumps(jobs))
