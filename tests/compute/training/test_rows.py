"""Test which rows a step trains on, as they are shuffled, augmented and accumulated."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

from market.base.errors import InputError
from market.compute.training.augmentation import Augmentation
from market.compute.training.batches import joined, permutation
from node.poster.data import examples
from node.poster.models import dataset
from tests.compute.training.conftest import examples_of

X = np.random.default_rng(0).standard_normal((37, 4), np.float32)
Y = X[:, :3].argmax(1)


def test_a_shuffle_through_files_equals_one_in_memory(tmp_path, monkeypatch):
    for module in (examples, dataset):
        monkeypatch.setattr(module, "BLOCK_BYTES", 100)
    blocks = list(dataset.shuffled(examples_of(x=X, y=Y), 7, tmp_path))
    order = permutation(len(X), 7, "split")
    np.testing.assert_equal(joined(blocks), {"x": X[order], "y": Y[order]})
    assert len(blocks) > 5
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("shape", "axis"), [((5, 6), 0), ((5, 6, 3), 0), ((3, 5, 6), 1)])
def test_crop_and_flip_give_every_padded_window_and_nothing_else(shape, axis):
    image = np.arange(1, np.prod(shape) + 1, dtype=np.uint8).reshape(shape)
    padded = np.pad(image, [(1, 1) if n in (axis, axis + 1) else (0, 0) for n in range(len(shape))])
    windows = [
        padded.take(range(y, y + 5), axis).take(range(x, x + 6), axis + 1)
        for y in range(3)
        for x in range(3)
    ]
    wanted = {each.tobytes() for w in windows for each in (w, np.flip(w, axis + 1))}
    apply = Augmentation(crop=1, flip=True, height_axis=axis).apply
    rows = {"x": np.stack([image] * 300)}
    assert {each.tobytes() for each in apply(rows, 0)["x"]} == wanted
    assert apply(rows, 0)["x"].tobytes() == apply(rows, 0)["x"].tobytes()
    assert apply(rows, 0)["x"].tobytes() != apply(rows, 1)["x"].tobytes()


def test_augmentation_reaches_training_and_not_scoring(module_job):
    module = nn.Sequential(nn.Flatten(), nn.Linear(4, 3))
    plain, flipped = (module_job(module, X.reshape(-1, 2, 2), Y, flip=on) for on in (False, True))
    assert plain.score(plain.first) == flipped.score(flipped.first)
    assert plain.train() != flipped.train()


def test_labels_that_are_images_too_are_not_left_behind(module_job):
    images = X.reshape(-1, 2, 2)
    with pytest.raises(InputError, match="would not move these labels"):
        module_job(nn.Linear(2, 2), images, images, "mse", flip=True)


@pytest.mark.usefixtures("wide_products")
def test_accumulation_across_an_epochs_end_equals_one_process(module_job):
    """30 rows are trained on, 12 a step, so the third step takes 6 from each of two epochs."""
    module = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3))
    settings = {"optimizer": "sgd", "lr": 0.1, "schedule": "constant", "clip": 0, "density": 1}
    sizes = {"shards": 1, "steps": None, "epochs": 2, "batch_size": 4, "accumulate": 3}
    job = module_job(copy.deepcopy(module), X, Y, round_steps=2, **settings, **sizes)
    seen = joined([batch for _, batch in job.batches()])["x"][:, 0]
    assert len(seen) == 60
    assert sorted(seen[:30]) == sorted(seen[30:]) == sorted(set(seen))

    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    for step, batch in job.batches():
        optimizer.zero_grad()
        parts = zip(*(torch.tensor(batch[name]).split(4) for name in "xy"), strict=True)
        for part, (x, y) in enumerate(parts):
            with job.drawing(step, part):
                (F.cross_entropy(module(x), y) / 3).backward()
        optimizer.step()
    state = safetensors.torch.load(job.export(job.train())["model.safetensors"])
    torch.testing.assert_close(state, dict(module.state_dict()))
    single = module_job(module, X, Y, batch_size=4, **settings)
    assert job.prepared.effort == 3 * single.prepared.effort
