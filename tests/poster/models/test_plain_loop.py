"""Over many steps, a job trains what its module trains in a plain PyTorch loop."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from market.base.errors import InputError
from tests.compute.training.plain import assert_trains_plainly, job_of

WIDTH = 8
X = torch.randn(60, 5, WIDTH, generator=torch.Generator().manual_seed(0))
ROWS = list(zip(X[:, 0], X[:, 0, :3].argmax(1), strict=True))
SEQUENCES = list(zip(X, X[:, 0, :3].argmax(1), strict=True))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def normed():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2))


def test_a_frozen_block_in_eval_mode_keeps_its_statistics():
    module = nn.Sequential(normed().requires_grad_(False).eval(), normed(), nn.Linear(WIDTH, 3))
    state = assert_trains_plainly(module, ROWS, F.cross_entropy, steps=20)
    assert not state["0.1.running_mean"].any()
    assert (state["0.1.num_batches_tracked"], state["1.1.num_batches_tracked"]) == (0, 20)


class Pretrained(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(normed()).eval()


def with_a_new_head():
    module = nn.Sequential(normed(), nn.Linear(WIDTH, 2)).eval()
    module[1] = nn.Linear(WIDTH, 3)
    return module


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(normed(), nn.Linear(WIDTH, 3)).eval(),
        with_a_new_head,
        lambda: nn.Sequential(Pretrained.from_pretrained(), nn.Linear(WIDTH, 3)),
    ],
    ids=["whole", "new head", "wrapped"],
)
def test_a_module_in_the_mode_that_loading_left_it_in_still_trains(build):
    assert_trains_plainly(build(), ROWS, F.cross_entropy, nn.Module.train)


class KeepsItsNormsFixed(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0][1].eval()
        return self


def test_a_modules_own_train_method_is_obeyed():
    module = KeepsItsNormsFixed(normed(), nn.Linear(WIDTH, 3))
    assert_trains_plainly(module, ROWS, F.cross_entropy, KeepsItsNormsFixed.train)


def test_a_backbone_that_is_taken_out_of_eval_mode_is_named_and_both_remedies_work(caplog):
    def warnings_of(module):
        caplog.clear()
        job_of(module, ROWS)
        return caplog.messages

    class KeepsItsBackbone(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    layers = (Pretrained.from_pretrained(), nn.Linear(WIDTH, 3))
    (warning,) = warnings_of(nn.Sequential(*layers))
    assert warning.startswith("'0' is in eval()")
    assert not warnings_of(KeepsItsBackbone(*layers))
    assert_trains_plainly(KeepsItsBackbone(*layers), ROWS, F.cross_entropy)
    assert not warnings_of(nn.Sequential(*layers).train())


class Masked(nn.Module):
    def __init__(self, call, core):
        super().__init__()
        self.call, self.core, self.head = call, core, nn.Linear(WIDTH, 3)

    def forward(self, x):
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.head(self.call(self.core, x, causal)[:, 1])


def encoder(**options):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 1, **options)


def padding(x):
    return (x[:, :1, 0] > 0) & (torch.arange(x.shape[1]) > 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "core"),
    [
        (lambda core, x, causal: core(x, mask=causal), encoder),
        (
            lambda core, x, causal: core(x, x.flip(1), tgt_mask=causal),
            lambda: nn.Transformer(WIDTH, 2, 1, 1, 8, batch_first=True),
        ),
    ],
    ids=["encoder", "transformer"],
)
def test_torchs_transformers_train_with_a_mask_and_no_hint(call, core):
    assert_trains_plainly(Masked(call, core()), SEQUENCES, F.cross_entropy, steps=10)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_frozen_encoder_whose_padding_is_read_must_not_skip_it():
    def build(**options):
        core = encoder(**options).requires_grad_(False).eval()
        return Masked(lambda core, x, _: core(x, src_key_padding_mask=padding(x)).flip(1), core)

    with pytest.raises(InputError, match="enable_nested_tensor=False"):
        job_of(build(), SEQUENCES)
    assert_trains_plainly(build(enable_nested_tensor=False), SEQUENCES, F.cross_entropy)


class LateSwitch(nn.Linear):
    """This module counts its calls in a buffer, in either mode."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        return x + torch.where(self.calls > 15, super().forward(x), 0)


class LayerDrop(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return torch.where(torch.rand(()) < 0.3, x, super().forward(x))


class Logged(nn.Linear):
    """This module writes Python values that never affect its output, and fills a cache once."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.calls, self.shapes, self.scale = 0, [], None

    def forward(self, x):
        self.calls += 1
        self.shapes.append(x.shape)
        self.scale = self.scale or WIDTH**-0.5
        self.latest = super().forward(x)
        return self.latest * self.scale


class Taught(nn.Module):
    """Its teacher requires a gradient and never gets one, so it must not decay."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        with torch.no_grad():
            self.teacher.bias.lerp_(self.student.bias, 0.1)
            target = self.teacher(x)
        return self.student(x) - target


def tied():
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def hooked():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
    layer.register_forward_hook(lambda own, _, output: output * own.bias.cos())
    layer.weight.register_hook(lambda gradient: None)
    return layer


def half_frozen():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight.requires_grad_(False)
    return layer


BLOCKS = (
    *(normed, LateSwitch, LayerDrop, Logged, Taught, tied, hooked, half_frozen),
    lambda: normed().eval(),
    lambda: normed().requires_grad_(False),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout().eval(), nn.LayerNorm(WIDTH)),
)
LOSSES = (
    F.cross_entropy,
    nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]), label_smoothing=0.1),
    lambda output, y: F.nll_loss(output.log_softmax(1), y) + 0.1 * output.square().mean(),
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_random_stack_of_blocks_trains_as_in_a_plain_loop(seed):
    generator = random.Random(seed)
    blocks = [*BLOCKS[2 * seed : 2 * seed + 2], *generator.sample(BLOCKS, 2)]
    generator.shuffle(blocks)
    layers = [layer for build in blocks for layer in (build(), nn.Tanh())]
    module = nn.Sequential(*layers, nn.Linear(WIDTH, 3))
    settings = {"steps": 40, "batch_size": 16, "lr": 0.02, "weight_decay": 0.05, "seed": seed}
    assert_trains_plainly(module, ROWS, LOSSES[seed % len(LOSSES)], **settings)


def test_a_sparse_embedding_trains():
    module = nn.Sequential(nn.Embedding(3, WIDTH, sparse=True), nn.Linear(WIDTH, 3))
    assert_trains_plainly(module, [(y, y) for _, y in ROWS], F.cross_entropy)


class Penalised(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, output, y):
        return F.cross_entropy(output, y) + self.model.weight.square().sum()


def test_a_loss_that_holds_the_model_sees_the_weights_that_are_trained():
    module = nn.Linear(WIDTH, 3)
    assert_trains_plainly(module, ROWS, Penalised(module), steps=20)


def test_a_large_model_is_tried_for_two_steps_only():
    calls = []
    module = nn.Sequential(nn.Linear(WIDTH, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 3))
    module[0].weight.register_hook(lambda _: calls.append(1))
    job_of(module, ROWS, batch_size=256, steps=1)
    assert 2 <= len(calls) <= 4
