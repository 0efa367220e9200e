import json
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch.nn import functional as F

from market.base.errors import InputError
from market.settings.jobfile import JobFile
from market.settings.reading import load_settings
from node.poster.models import prepare
from node.poster.models.architectures.resnet import resnet50

EXAMPLES = Path(__file__).parents[3] / "examples"
X = np.random.default_rng(0).normal(50, 10, (200, 4)).astype(np.float32)
Y = X[:, :3].argmax(1)
FACTORY = {"factory": "model.py:build"}


def model_source(forward="self.linear(x)", layer="nn.Linear(4, 3)", before=""):
    return f"""import torch
from torch import nn
{before}
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = {layer}
    def forward(self, x):
        return {forward}
def build():
    return Model()
"""


@pytest.fixture
def file_job(tmp_path, settings_job):
    def make(model=FACTORY, source=None, x=X, y=Y, data=None, **train):
        (tmp_path / "model.py").write_text(source or model_source())
        np.savez(tmp_path / "data.npz", x=x, y=y)
        data = {"path": "data.npz", **(data or {})}
        train = {"steps": 60, "batch_size": 10, **train}
        return settings_job(tmp_path, model=model, data=data, train=train)

    return make


def plain_output(files, folder, x):
    """The exported model's output, using nothing but the exported files."""
    for name, content in files.items():
        (folder / name).write_bytes(content)
    module = runpy.run_path(str(folder / "model.py"))["build"]().eval()
    module.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    x = torch.tensor(x).float()
    if scaling := json.loads(files["preprocessing.json"])["normalization"]:
        x = (x - torch.tensor(scaling["mean"])) / torch.tensor(scaling["std"])
    return module(x).detach()


IMAGES = np.random.default_rng(0).integers(256, size=(200, 9, 7, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("model", "x", "normalize"),
    [
        ({"name": "mlp"}, X, None),
        pytest.param({"name": "cnn"}, IMAGES, None, marks=pytest.mark.slow),
        (FACTORY, X.astype(np.uint8), None),
        (FACTORY, X, True),
    ],
)
def test_the_exported_model_gives_the_reported_score(file_job, tmp_path, model, x, normalize):
    np.savez(tmp_path / "eval.npz", x=x[:93], y=Y[:93])
    job = file_job(model, x=x, data={"eval": "eval.npz", "normalize": normalize})
    checkpoint = job.train()
    files = job.export(checkpoint)
    output, labels = plain_output(files, tmp_path, x[:93]), torch.tensor(Y[:93])
    score = job.score(checkpoint)
    assert {key: score[key] for key in ("loss", "accuracy")} == pytest.approx(
        {
            "loss": F.cross_entropy(output, labels).item(),
            "accuracy": (output.argmax(1) == labels).float().mean().item(),
        },
        rel=1e-4,
    )
    is_scaled = json.loads(files["preprocessing.json"])["normalization"] is not None
    assert is_scaled == bool(normalize or "name" in model)


def test_a_builtin_learns_labels_of_any_size(file_job, tmp_path):
    prices = 1e6 + 1000 * X[:, 0]
    job = file_job({"name": "mlp", "loss": "mse"}, y=prices, steps=200)
    checkpoint = job.train()
    assert job.score(checkpoint).keys() == {"loss", "mae", "baseline_mae"}
    error = plain_output(job.export(checkpoint), tmp_path, X)[:, 0].numpy() - prices
    assert np.abs(error).mean() < 0.1 * prices.std()


@pytest.mark.slow
def test_the_builtin_gpt_is_causal_and_loads_without_tensorbid(settings_job, tmp_path):
    (tmp_path / "story.txt").write_text("to be or not to be, " * 20)
    data = {"path": "story.txt", "context": 8}
    job = settings_job(tmp_path, model={"name": "gpt"}, data=data, train={"steps": 1})
    for name, content in job.export(job.first).items():
        (tmp_path / name).write_bytes(content)
    module = runpy.run_path(str(tmp_path / "model.py"))["build"]()
    module.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    first, second = module(torch.tensor([list(b"to be"), list(b"to bx")]))
    assert torch.isclose(first, second).all(1).tolist() == [True] * 4 + [False]


def test_resnet50_has_the_standard_size_and_names():
    with torch.device("meta"):
        module = resnet50((3, 224, 224), 1000, False)
    assert sum(weight.numel() for weight in module.parameters()) == 25_557_032
    assert module.state_dict()["layer4.0.downsample.1.running_var"].shape == (2048,)


def test_starting_weights_are_loaded_and_frozen_ones_stay(file_job, tmp_path):
    start = {"linear.weight": torch.full((3, 4), 0.01), "linear.bias": torch.zeros(3)}
    torch.save(start, tmp_path / "start.pt")
    job = file_job(FACTORY | {"weights": "start.pt", "freeze": "*.weight"})
    state = safetensors.torch.load(job.export(job.train())["model.safetensors"])
    assert [torch.equal(state[key], start[key]) for key in start] == [True, False]
    assert job.prepared.parameters == 3


def test_bce_on_named_classes(file_job):
    job = file_job({"name": "mlp", "loss": "bce"}, y=np.where(X[:, 0] > 50, "yes", "no"))
    checkpoint = job.train()
    assert job.score(checkpoint)["accuracy"] > 0.9
    assert json.loads(job.export(checkpoint)["preprocessing.json"])["classes"] == ["no", "yes"]


@pytest.mark.parametrize(
    ("y", "labels", "dtype"),
    [(Y, None, "int64"), (Y + 7.0, None, "float32"), (Y, "numbers", "float32")],
)
def test_the_users_own_loss(file_job, y, labels, dtype):
    source = model_source(before="def loss(output, y): return (output[:, 0] * 0 + y).abs().mean()")
    job = file_job({**FACTORY, "loss": "model.py:loss", "labels": labels}, source, y=y)
    assert job.training.columns[-1].dtype == dtype
    assert job.score(job.first)["loss"] == pytest.approx(y.mean(), abs=0.3)


def test_rows_are_shuffled_and_each_goes_to_one_place(file_job):
    x = np.repeat(np.arange(200, dtype=np.float32)[:, None], 4, 1)
    job = file_job(x=x, y=np.sort(Y), shards=3)
    held_out = json.loads(job.blobs[job.prepared.holdout])["parts"][0]["chunks"][0]["digest"]
    digests = [held_out, *(shard[0].digest for shard in job.training.chunks)]
    chunks = [safetensors.numpy.load(job.blobs[digest]) for digest in digests]
    assert sorted(np.concatenate([chunk["x"][:, 0] for chunk in chunks])) == list(range(200))
    assert [len(chunk["y"]) for chunk in chunks] == [40, 54, 53, 53]
    assert all(set(chunk["y"]) == {0, 1, 2} for chunk in chunks)
    assert job.prepared.examples == 200


def test_the_seed_fixes_every_blob(file_job):
    first, again, other = (file_job(seed=seed) for seed in (1, 1, 2))
    assert first.blobs == again.blobs
    assert first.first != other.first


def test_siblings_are_imported_and_then_forgotten(file_job, tmp_path, capsys):
    source = model_source(layer="nn.Linear(4, WIDTH)", before="from sizes import WIDTH; print(1)")
    for width in (3, 30):
        (tmp_path / "sizes.py").write_text(f"WIDTH = {width}")
        assert file_job(source=source).prepared.parameters == 5 * width
    assert str(tmp_path) not in sys.path
    assert capsys.readouterr().out == ""


REVERSED_GRADIENT = """
class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)
"""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build(:", r"model\.py, line 1: SyntaxError"),
        ("import missing_thing", r"model\.py, line 1: ModuleNotFoundError"),
        ("def build():\n    raise SystemExit(3)", r"model\.py, line 2: SystemExit"),
        ("def make(): pass", "has no function 'build'"),
        ("def build(size): pass", "must take no arguments"),
        ("def build(): pass", "returned NoneType"),
        (model_source(layer="nn.Linear(5, 3)"), r"shape \(10, 4\) failed at .*model\.py, line 9"),
        (model_source(layer="nn.Linear(4, 2)"), r"labels 0 to 2 needs \(10, 3\)"),
        (model_source("self.linear(x), x"), "returns a tuple"),
        (model_source("self.linear(x) / 0"), "not finite before any training"),
        (model_source("self.linear(x.atan().log10())"), r"aten\.atan\.default, aten\.log10"),
        (model_source("self.linear(x if x.sum() > 0 else -x)"), "Exporting .* line 9.*branches"),
        (model_source("self.linear(x[:, x[0] > 0])"), "miners do not run"),
        (model_source(layer="nn.Linear(4, 3).requires_grad_(False)"), "Unfreeze"),
        (model_source("self.linear(x.double())", "nn.Linear(4, 3).double()"), "not float32"),
        (
            model_source("Reverse.apply(self.linear(x))", before=REVERSED_GRADIENT),
            "does not train like the module: the gradient",
        ),
    ],
    ids=range(16),
)
def test_a_model_that_cannot_run_fails_in_one_line(file_job, capfd, source, message):
    with pytest.raises(InputError, match=message) as caught:
        file_job(source=source)
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shards": 161}, r"Lower \[train\] shards"),
        ({"model": {"name": "gpt"}}, "learns to continue text"),
        ({"flip": True}, "are for images"),
        ({"epochs": 2}, "either steps or epochs"),
        ({"model": {"name": "cnn"}}, "A cnn takes images"),
        ({"model": {"name": "mlp", "loss": "bce"}}, "bce needs two classes"),
        ({"model": {**FACTORY, "loss": "mse"}}, r"mse on these labels needs \(10,\)"),
        ({"model": {"factory": "absent.py:build"}}, "There is no file"),
        ({"model": {"name": "mlp", "labels": "numbers"}}, "a loss of your own"),
    ],
)
def test_settings_that_do_not_fit_the_data_name_the_fix(file_job, settings, message):
    with pytest.raises(InputError, match=message):
        file_job(**settings)


def test_one_token_outside_the_embedding_is_found_before_training(file_job):
    tokens = np.ones((200, 4), np.int64)
    tokens[123, 2] = 10
    with pytest.raises(InputError, match="index out of range"):
        file_job(source=model_source("self.linear(x).sum(1)", "nn.Embedding(10, 3)"), x=tokens)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_digits_example_reaches_its_target(local_job, seed):
    settings = load_settings(EXAMPLES / "digits" / "job.toml", JobFile)
    train = settings.train.model_copy(update={"seed": seed})
    job = local_job(partial(prepare, settings.model_copy(update={"train": train})))
    assert len(job.training.rounds) <= 60
    assert job.score(job.train())["accuracy"] >= 0.96


@pytest.mark.slow
def test_the_fashion_example_scores_the_same_without_tensorbid(local_job, tmp_path):
    folder = EXAMPLES / "fashion-mnist"
    settings = load_settings(folder / "job.toml", JobFile)
    train = settings.train.model_copy(update={"steps": 40})
    job = local_job(partial(prepare, settings.model_copy(update={"train": train})))
    assert sum(chunk.rows for shard in job.training.chunks for chunk in shard) == 60_000
    assert len(job.training.task(0, 0, job.first, None).inputs) == 2
    checkpoint = job.train()
    (model := tmp_path / "model.safetensors").write_bytes(job.export(checkpoint)[model.name])
    printed = subprocess.check_output([sys.executable, folder / "score.py", tmp_path], text=True)
    accuracy = job.score(checkpoint)["accuracy"]
    assert json.loads(printed)["accuracy"] == pytest.approx(accuracy, abs=3e-4)
    assert accuracy > 0.7
