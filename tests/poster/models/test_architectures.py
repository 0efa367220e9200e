"""A job on one shard with no compression must train exactly as eager PyTorch does."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

from market.compute.training.optimizers import learning_rate

CLASSES = 5


class Forward(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8))
        self.skip = nn.Conv2d(4, 8, 1, 2)

    def forward(self, x):
        out = self.main(x)
        out += self.skip(x)
        return F.relu(out, inplace=True)


class TiedLanguageModel(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.embed = nn.Embedding(CLASSES, 8)
        self.recurrent = recurrent(8, 8, 2, batch_first=True, dropout=0.2)
        self.head = nn.Linear(8, CLASSES)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.recurrent(self.embed(x))[0])


class HandWrittenAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(CLASSES, 8), nn.Embedding(6, 8)
        self.norm, self.project = nn.RMSNorm(8), nn.Linear(8, 24)
        self.head, self.unused = nn.Linear(8, CLASSES), nn.Linear(2, 2)
        self.register_buffer("mask", torch.ones(6, 6).tril().bool())
        self.register_buffer("level", torch.zeros(()), persistent=False)

    def forward(self, x):
        hidden = self.embed(x) + self.place(torch.arange(6, device=x.device))
        if self.training:
            with torch.no_grad():
                self.level.mul_(0.5).add_(hidden.abs().mean())
        query, key, value = self.project(self.norm(hidden)).chunk(3, -1)
        scores = torch.einsum("...qd,...kd->...qk", query, key) * torch.tensor(0.3)
        weights = scores.masked_fill(~self.mask, float("-inf")).softmax(-1)
        return self.head(hidden + weights @ value)


def head(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(CLASSES))


def activations():
    kinds = (nn.CELU, nn.ELU, nn.GELU, nn.GLU, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh)
    kinds += (nn.LeakyReLU, nn.LogSigmoid, nn.Mish, nn.PReLU, nn.ReLU6, nn.SELU, nn.Sigmoid)
    kinds += (nn.SiLU, nn.Softplus, nn.Softsign, nn.Tanh, nn.AlphaDropout)

    def side_by_side(x, first, *rest):
        return torch.cat([layer(first(x)) for layer in rest], 1)

    return head(Forward(side_by_side, nn.Linear(6, 6), *(kind() for kind in kinds)))


def transformer():
    def forward(x, core):
        mask = nn.Transformer.generate_square_subsequent_mask(6)
        return core(x, x.flip(1), tgt_mask=mask, tgt_is_causal=True).mean(1)

    return head(Forward(forward, nn.Transformer(8, 2, 1, 1, 16, batch_first=True)))


def padded_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)

    def forward(x, embed, encoder):
        padding = (x == 0) & (torch.arange(6) > 0)
        return encoder(embed(x), src_key_padding_mask=padding)

    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Forward(
        lambda x, body, last: last(body(x)),
        Forward(forward, nn.Embedding(CLASSES, 8, padding_idx=0), encoder),
        nn.Linear(8, CLASSES),
    )


def viewed(x):
    return x.view(len(x), -1).view_as(x)


def written_through_a_view(x):
    x = x + 1
    x.flatten(1).mul_(2)
    return x


def noisy(x):
    return x + torch.randn_like(x)


TABLE, SEQUENCE, IMAGE, TOKENS = (6,), (6, 8), (4, 8, 8), None
ARCHITECTURES = {
    "mlp": (TABLE, lambda: head(nn.Linear(6, 9), nn.LayerNorm(9), nn.ReLU(), nn.Dropout())),
    "activations": (TABLE, activations),
    "cnn": (
        IMAGE,
        lambda: head(
            nn.Conv2d(4, 4, 3, padding="same"),
            nn.GroupNorm(2, 4),
            nn.MaxPool2d(2),
            nn.Dropout2d(),
            nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"),
            nn.AvgPool2d(2),
        ),
    ),
    "viewed images": (IMAGE, lambda: head(nn.Conv2d(4, 3, 3), nn.Dropout(), Forward(viewed))),
    "written view": (IMAGE, lambda: head(nn.Conv2d(4, 3, 3), Forward(written_through_a_view))),
    "noisy images": (IMAGE, lambda: head(nn.Conv2d(4, 3, 3), Forward(noisy))),
    "resnet": (IMAGE, lambda: head(Residual(), nn.AdaptiveAvgPool2d(1))),
    "decoder": (
        IMAGE,
        lambda: head(
            nn.ConvTranspose2d(4, 2, 2, 2),
            nn.InstanceNorm2d(2, track_running_stats=True),
            nn.Upsample(scale_factor=2),
            nn.AdaptiveMaxPool2d(3),
        ),
    ),
    "conv1d": (SEQUENCE, lambda: head(nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2))),
    "lstm": (TOKENS, lambda: TiedLanguageModel(nn.LSTM)),
    "gru": (TOKENS, lambda: TiedLanguageModel(nn.GRU)),
    "bidirectional": (
        SEQUENCE,
        lambda: head(
            Forward(
                lambda x, rnn: rnn(x.transpose(0, 1))[1][0][-1], nn.LSTM(8, 4, bidirectional=True)
            )
        ),
    ),
    "cell": (
        SEQUENCE,
        lambda: head(Forward(lambda x, cell: cell(x[:, 1], cell(x[:, 0])), nn.GRUCell(8, 4))),
    ),
    "attention weights": (
        SEQUENCE,
        lambda: head(
            Forward(lambda x, att: att(x, x, x)[0], nn.MultiheadAttention(8, 2, batch_first=True))
        ),
    ),
    "hand-written attention": (TOKENS, HandWrittenAttention),
    "transformer": (SEQUENCE, transformer),
    "padded encoder": (TOKENS, padded_encoder),
}
QUICK = ("mlp", "resnet", "lstm", "hand-written attention")


def examples(shape):
    generator = np.random.default_rng(0)
    if shape is TOKENS:
        return generator.integers(CLASSES, size=(2, 40, 6))
    return generator.standard_normal((40, *shape), np.float32), np.arange(40) % CLASSES


def train_eagerly(module, job, optimizer):
    training = job.training
    module.train()
    for step, rows in job.batches():
        optimizer.param_groups[0]["lr"] = learning_rate(training, step)
        optimizer.zero_grad()
        with job.drawing(step):
            output, y = module(torch.tensor(rows["x"])), torch.tensor(rows["y"])
        F.cross_entropy(output.reshape(-1, CLASSES), y.reshape(-1)).backward()
        if training.optimizer.clip:
            nn.utils.clip_grad_norm_(module.parameters(), training.optimizer.clip)
        optimizer.step()


def trained_state(job):
    return safetensors.torch.load(job.export(job.train())["model.safetensors"])


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in ARCHITECTURES],
)
def test_shipped_steps_equal_eager_steps(module_job, name):
    shape, build = ARCHITECTURES[name]
    torch.manual_seed(0)
    module = build()
    settings = {"optimizer": "sgd", "lr": 0.1, "clip": 0, "steps": 5, "round_steps": 2}
    job = module_job(module, *examples(shape), shards=1, density=1, **settings)
    before = copy.deepcopy(module.state_dict())
    train_eagerly(module, job, torch.optim.SGD(module.parameters(), momentum=0.9))
    state = trained_state(job)
    torch.testing.assert_close(state, dict(module.state_dict()), rtol=1e-3, atol=1e-4)
    assert max((state[key].float() - before[key].float()).abs().max() for key in state) > 1e-3


def two_large_terms():
    """Both weights have the same value of the program as their gradient."""
    terms = (nn.Linear(6, 11_000, bias=False) for _ in range(2))
    added = Forward(lambda x, a, b: F.linear(x, a.weight + b.weight), *terms)
    return head(added, Forward(lambda x: x.unflatten(1, (-1, 1000)).mean(-1)))


@pytest.mark.parametrize("build", [lambda: head(nn.Linear(6, 9), nn.Tanh()), two_large_terms])
@pytest.mark.usefixtures("wide_products")
def test_adamw_with_clipping_decay_and_a_schedule_equals_torch_optim(module_job, build):
    torch.manual_seed(0)
    module = build()
    settings = {"lr": 0.05, "clip": 0.5, "weight_decay": 0.3, "schedule": "cosine", "steps": 30}
    job = module_job(module, *examples(TABLE), shards=1, density=1, **settings)
    train_eagerly(module, job, torch.optim.AdamW(module.parameters(), weight_decay=0.3))
    torch.testing.assert_close(trained_state(job), dict(module.state_dict()), rtol=1e-4, atol=1e-5)


def test_tied_weights_are_sent_once_and_exported_under_both_keys(module_job):
    module = TiedLanguageModel(nn.GRU)
    job = module_job(module, *examples(TOKENS), steps=4)
    assert job.prepared.parameters == sum(weight.numel() for weight in module.parameters())
    state = trained_state(job)
    assert torch.equal(state["head.weight"], state["embed.weight"])
    assert not torch.equal(state["head.weight"], module.head.weight)


def test_only_tensors_that_change_are_in_a_checkpoint(module_job):
    layout = module_job(HandWrittenAttention(), *examples(TOKENS)).training.layout
    assert [spec.name for spec in layout.buffers] == ["model.level"]
    assert not [spec for spec in layout.weights if "unused" in spec.name]
