"""A job from Python takes what a training loop has: groups, a collate_fn, metrics, adapters."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from market.base.errors import InputError
from node.poster.models import prepare_objects
from tensorbid.job import Result
from tensorbid.options import settings_from
from tests.pretrained import save_pretrained

pytestmark = pytest.mark.slow
DRAW = torch.Generator().manual_seed(0)
X = torch.randn(24, 4, generator=DRAW)
Y = X[:, :3].argmax(1)
TEXTS = [(torch.randint(1, 9, (2 + n % 5,), generator=DRAW), n % 3) for n in range(24)]
PLAIN = {"steps": 4, "batch_size": 4, "shards": 1, "density": 1, "balance": False}


@pytest.fixture
def job_of(local_job):
    def prepare(module, items, loss=None, collate=None, metrics=None, **options):
        train = settings_from("1", PLAIN | options, module).train
        objects = module, items, items, loss, train
        return local_job(partial(prepare_objects, *objects, collate=collate, metrics=metrics))

    return prepare


def trained(job, module):
    checkpoint, module = job.train(), copy.deepcopy(module)
    module.load_state_dict(safetensors.torch.load(job.export(checkpoint)["model.safetensors"]))
    return module.requires_grad_(False), job.score(checkpoint)


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


@pytest.mark.usefixtures("wide_products")
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adafactor"])
def test_an_optimisers_groups_train_as_they_do_in_torch(job_of, name):
    def optimizer_of(module):
        groups = [
            {"params": module[0].parameters(), "lr": 0.002},
            {"params": [module[2].weight], "weight_decay": 0},
            {"params": module[2].bias, "weight_decay": 2},
        ]
        return getattr(torch.optim, name)(groups, lr=0.05, weight_decay=0.5)

    module = two_layers()
    plain = {"schedule": "constant", "warmup_steps": 0, "clip": 0}
    job = job_of(module, list(zip(X, Y, strict=True)), optimizer=optimizer_of(module), **plain)
    ours, optimizer = trained(job, module)[0], optimizer_of(module)
    for _, batch in job.batches():
        optimizer.zero_grad()
        F.cross_entropy(module(torch.tensor(batch["x"])), torch.tensor(batch["y"])).backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), module.state_dict(), rtol=1e-3, atol=1e-5)


def test_a_group_may_name_patterns_and_the_first_one_wins(job_of):
    groups = [{"params": "*.bias", "weight_decay": 0}, {"params": ["0"], "lr": 0.01}]
    items = list(zip(X, Y, strict=True))
    job = job_of(two_layers(), items, groups=groups, lr=0.04, weight_decay=0.1)
    optimizer = job.training.optimizer
    assert (optimizer.rates, optimizer.decays) == ((0.25, 1, 1, 1), (1, 0, 1, 0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: torch.optim.SGD(m[0].parameters()), "lacks the module's '2.weight'"),
        (lambda m: torch.optim.SGD(m.parameters(), dampening=0.5), "no setting dampening"),
        (lambda m: torch.optim.lr_scheduler.StepLR(torch.optim.SGD(m.parameters()), 1).optimizer,
         "has a scheduler"),
        (lambda m: torch.optim.Adam([{"params": m[0].parameters(), "eps": 0.1},
                                     {"params": m[2].parameters()}]), "Give all one eps"),
    ],
)  # fmt: skip
def test_an_optimiser_that_a_job_cannot_follow_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        settings_from("1", {"optimizer": make(module := two_layers())}, module)


class Bag(nn.Module):
    def __init__(self, reads_padding=False):
        super().__init__()
        self.words, self.reads_padding = nn.Embedding(9, 3), reads_padding

    def forward(self, tokens):
        is_read = tokens > (-1 if self.reads_padding else 0)
        return (self.words(tokens) * is_read[..., None]).sum(1)


def pad(items, batch_first=True):
    texts, labels = zip(*items, strict=True)
    return pad_sequence(texts, batch_first), torch.tensor(labels)


def mix_up(items):
    texts, labels = pad(items)
    return texts.maximum(texts[torch.randperm(len(items))]), labels


def test_a_collate_fn_pads_examples_of_varying_length(job_of):
    module, scores = trained(job_of(Bag(), TEXTS, collate=pad), Bag())
    losses = [F.cross_entropy(module(text[None]), torch.tensor([y])) for text, y in TEXTS]
    assert scores["loss"] == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.parametrize(
    ("module", "collate", "message"),
    [
        (Bag(), None, "pass a collate_fn"),
        (Bag(), partial(pad, batch_first=False), "batch_first=True"),
        (Bag(), mix_up, "depends on the other items"),
        (Bag(reads_padding=True), pad, "Mask the padding"),
    ],
)
def test_batches_that_a_job_cannot_make_are_refused(job_of, module, collate, message):
    with pytest.raises(InputError, match=message):
        job_of(module, TEXTS, collate=collate)


class OwnLoss(nn.Linear):
    def forward(self, x):
        return (super().forward(x) - x).square().mean()


@pytest.mark.parametrize(
    ("kind", "items", "loss", "expected"),
    [
        (nn.Linear, X, nn.L1Loss(), lambda output: F.l1_loss(output, X)),
        (nn.Linear, [(x,) for x in X], "mse", lambda output: F.mse_loss(output, X)),
        (nn.Linear, X, lambda output: output.square().mean(), lambda out: out.square().mean()),
        (OwnLoss, X, None, lambda output: output),
    ],
)
def test_a_loss_needs_no_label(job_of, kind, items, loss, expected):
    module, scores = trained(job_of(kind(4, 4), items, loss), kind(4, 4))
    assert scores["loss"] == pytest.approx(expected(module(X)).item(), rel=1e-3)


def test_the_metrics_of_a_classifier_and_the_users_own(job_of):
    def top_two(output, labels):
        return (output > output.gather(1, labels[:, None])).sum(1) < 2

    job = job_of(two_layers(), list(zip(X, Y, strict=True)), metrics={"top2": top_two})
    module, scores = trained(job, two_layers())
    chances, found = module(X).softmax(1), module(X).argmax(1)
    f1s = [
        2 * ((found == c) & (c == Y)).sum() / ((found == c).sum() + (c == Y).sum())
        for c in range(3)
    ]
    aucs = [(chances[c == Y, c, None] > chances[c != Y, c]).float().mean() for c in range(3)]
    commonest = Y.bincount().max().item()
    expected = {
        "top2": top_two(module(X), Y).float().mean().item(),
        "f1": np.mean(f1s),
        "baseline_f1": 2 * commonest / (commonest + len(Y)) / 3,
        "auc": np.mean(aucs),
        "baseline_auc": 0.5,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_a_regression_has_a_mean_absolute_error(job_of):
    items = list(zip(X, X[:, :3], strict=True))
    module, scores = trained(job_of(two_layers(), items), two_layers())
    errors = (module(X) - X[:, :3], X[:, :3] - X[:, :3].quantile(0.5, 0))
    expected = [each.abs().mean().item() for each in errors]
    assert [scores["mae"], scores["baseline_mae"]] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [({"loss": F.cross_entropy}, "cannot be named"), ({"x": lambda *_: 1.0}, "returns a float")],
)
def test_a_metric_that_cannot_be_scored_is_refused(job_of, metrics, message):
    with pytest.raises(InputError, match=message):
        job_of(two_layers(), list(zip(X, Y, strict=True)), metrics=metrics)


@pytest.mark.parametrize(("stated", "weights"), [("balanced", [2, 2 / 3]), ({"No": 3}, [3, 1])])
def test_class_weights_weigh_the_loss(settings_job, tmp_path, stated, weights):
    labels = (torch.arange(24) % 4 > 0).long()
    rows = [f"{x[0]},{x[1]},{['no', 'yes'][y]}\n" for x, y in zip(X.tolist(), labels, strict=True)]
    (tmp_path / "t.csv").write_text("".join(["a,b,left\n", *rows]))
    (tmp_path / "m.py").write_text("import torch\ndef build(): return torch.nn.Linear(2, 2)")
    model = {"factory": "m.py:build", "class_weights": stated}
    data = {"path": "t.csv", "eval": "t.csv", "label": "left"}
    module, scores = trained(
        settings_job(tmp_path, model=model, data=data, train=PLAIN), nn.Linear(2, 2)
    )
    expected = F.cross_entropy(module(X[:, :2]), labels, torch.tensor(weights).float())
    assert scores["loss"] == pytest.approx(expected.item(), rel=1e-3)


def test_a_peft_model_gives_a_folder_of_adapters(job_of, tmp_path):
    base, out = save_pretrained("llama", tmp_path / "base"), tmp_path / "out"
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    module = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        base, pad_token="<end>", padding_side="right"
    )
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    items = [{"input_ids": text.tolist(), "labels": text.tolist()} for text, _ in TEXTS]
    job = job_of(module, items, collate=collate, lr=0.02)
    scores = job.write_output(out)
    assert all(
        ".lora_" in key for key in safetensors.torch.load_file(out / "adapter_model.safetensors")
    )
    loss = peft.AutoPeftModelForCausalLM.from_pretrained(out)(**collate(items)).loss.item()
    assert loss == pytest.approx(scores["loss"], rel=1e-3)
    assert loss < job.score(job.first)["loss"]

    alone = Result(out / "adapter_model.safetensors", scores, None)
    assert alone.state_dict().keys() < module.state_dict().keys()
    module.load_state_dict(replace(alone, _frozen=module.state_dict()).state_dict())
    assert module(**collate(items)).loss.item() == pytest.approx(loss)
