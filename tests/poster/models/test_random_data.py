"""A dataset with a random transform gets fresh draws for every epoch."""

import random
import re
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from market.base.errors import InputError
from node.poster.models import dataset
from tests.compute.training.plain import job_of


class Noisy:
    """An item is its own number, and a draw."""

    def __init__(self, draw, labels=(0, 1)):
        self.draw, self.labels = draw, labels

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.tensor([index, self.draw()], dtype=torch.float32), self.labels[index % 2]


def rows_of(job):
    shards = range(job.training.shards)
    return np.concatenate([rows["x"] for shard in shards for _, rows in job.batches(shard)])


def epochs_of(items, epochs, **train):
    return job_of(nn.Linear(2, 2), items, steps=None, epochs=epochs, **train)


@pytest.mark.parametrize(
    "items",
    [
        Noisy(lambda: torch.rand(())),
        Noisy(random.random, labels=("no", "yes")),
        Noisy(np.random.default_rng(0).random),
    ],
    ids=["torch", "python", "its own generator"],
)
def test_every_epoch_has_fresh_draws_and_no_held_out_item(items):
    job = epochs_of(items, 5, shards=2)
    rows = rows_of(job)
    assert (job.training.steps, job.prepared.examples) == (25, 50)
    assert len(np.unique(rows, axis=0)) == 200
    assert list(Counter(rows[:, 0]).values()) == [5] * 40
    once = rows_of(epochs_of(Noisy(lambda: 0), 1, shards=2))
    assert set(rows[:, 0]) == set(once[:, 0])


def test_the_seed_fixes_the_draws():
    module, items = nn.Linear(2, 2), Noisy(random.random)
    first, again = (job_of(module, items, steps=30) for _ in range(2))
    assert first.blobs == again.blobs


def test_a_dataset_that_draws_and_always_gives_the_same_is_sent_once():
    job = epochs_of(Noisy(lambda: 0 * random.random()), 5)
    assert sum(chunk.rows for chunk in job.training.chunks[0]) == 40


def test_too_many_draws_are_refused_with_fixes_that_work(monkeypatch):
    monkeypatch.setattr(dataset, "MOST_DRAWN_ROWS", 130)
    with pytest.raises(InputError, match=r"random transform.*crop=4") as caught:
        epochs_of(Noisy(random.random), 5)
    (most,) = re.findall(r"epochs=(\d+)", str(caught.value))
    assert epochs_of(Noisy(random.random), int(most), batch_size=7).training.steps == 18
