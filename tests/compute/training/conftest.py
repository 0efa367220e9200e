from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from market.base.blobs import digest_of
from market.compute.program.building.randomness import SEED
from market.compute.program.tensors import TensorSpec, unpack
from market.compute.training.batches import count_rows, cut, with_rows
from market.compute.training.checkpoint import merge
from market.compute.training.plan import Training, merge_step
from market.compute.training.trainer import Trainer
from market.settings.jobfile import JobFile, TrainSection
from market.settings.reading import validate_settings
from node.poster.data.examples import Examples, rows_per_block
from node.poster.models import fidelity, prepare, shipping
from node.poster.models.dataset import write_dataset
from node.poster.models.model import Model
from node.poster.models.shipping import ship
from node.poster.training.output import write_model


class LocalJob:
    """This holds a prepared job and its blobs. A trainer sees only those of its current call."""

    def __init__(self, write_job):
        self.blobs, self.visible = {}, set()
        spy = mock.patch.object(shipping, "write_holdout", wraps=shipping.write_holdout)
        with TemporaryDirectory() as scratch, spy as write_holdout:
            self.prepared = write_job(self.write, Path(scratch))
        self.step = write_holdout.call_args.args[3] if write_holdout.called else None
        self.training = Training.decode(self.blobs[self.prepared.work])
        self.first = self.prepared.checkpoint
        self.trainer = self.new_trainer()

    def write(self, blob):
        self.blobs[digest_of(blob)] = blob
        return digest_of(blob)

    def read(self, digest):
        assert digest in self.visible
        return self.blobs[digest]

    def new_trainer(self, device="cpu", **changes):
        training = self.training.model_copy(update=changes)
        return Trainer(training.encode(), self.read, device)

    def run(self, task, state=None, trainer=None):
        """Give the update and the state."""
        return self.finish(task, state, trainer)[:2]

    def finish(self, task, state=None, trainer=None):
        trainer = trainer or self.trainer
        self.visible = {*trainer.training.inputs, *task.inputs}
        return trainer.run(task, state)

    def batches(self, shard=0):
        """Give each step's number and rows."""
        training, steps = self.training, range(self.training.steps)

        def load(chunk):
            return unpack(
                "chunk", self.blobs[chunk.digest], with_rows(training.columns, chunk.rows)
            )

        return list(zip(steps, training.stream(shard).batches(steps, load), strict=True))

    def drawing(self, step, part=0):
        """Have a module draw the random numbers that the first shard does in a step."""
        return self.step.drawing({SEED: np.array(self.training.stream(0).seed(step) + part)})

    def merge(self, index, checkpoint, updates):
        step = merge_step(index, [self.write(update) for update in updates], [1] * len(updates))
        self.visible = set(step.parts)
        return self.write(merge(self.training, self.blobs[checkpoint], step, self.read)[1])

    def train(self):
        checkpoint, states = self.first, [None] * self.training.shards
        for index in range(len(self.training.rounds)):
            tasks = [self.training.task(index, s, checkpoint, None) for s in range(len(states))]
            updates, states = zip(*map(self.run, tasks, states), strict=True)
            checkpoint = self.merge(index, checkpoint, updates)
        return checkpoint

    def score(self, checkpoint):
        self.visible = {*self.training.inputs, *self.prepared.private}
        return self.trainer.score(self.blobs[checkpoint], self.blobs[self.prepared.holdout])

    def export(self, checkpoint):
        self.visible = {*self.training.inputs, *self.prepared.private}
        return self.trainer.export(self.blobs[checkpoint], self.blobs[self.prepared.holdout])

    def write_output(self, out):
        """Train, write the output folder and give the held-out scores."""
        checkpoint = self.train()
        files = {name: self.write(content) for name, content in self.export(checkpoint).items()}
        write_model(out, files, self.blobs.__getitem__)
        return self.score(checkpoint)


def examples_of(**arrays):
    columns = tuple(TensorSpec.of(name, array[0]) for name, array in arrays.items())
    return Examples(count_rows(arrays), columns, partial(cut, arrays, rows_per_block(columns)))


def prepare_arrays(module, x, y, loss="cross_entropy", **train):
    """`x` may be a dict of inputs. The module itself is used, so lazy layers get their sizes."""
    settings = TrainSection(**{"steps": 20, "batch_size": 8, **train})
    inputs = {f"x.{name}": array for name, array in x.items()} if isinstance(x, dict) else {"x": x}

    def write_job(write, scratch):
        dataset = write_dataset(examples_of(**inputs, y=y), None, settings, write, scratch)
        return ship(Model(module, loss), dataset, settings, write)

    return LocalJob(write_job)


@pytest.fixture(scope="session", autouse=True)
def _one_torch_thread():
    torch.set_num_threads(1)


@pytest.fixture
def wide_products(monkeypatch):
    """Jobs are as fine as float32, so that a test can hold the rest of them to its rounding."""
    monkeypatch.setattr(fidelity, "needs_wide", lambda _: True)


@pytest.fixture(scope="session")
def local_job():
    return LocalJob


@pytest.fixture(scope="session")
def job_file():
    def read(folder, **tables):
        values = {"pay": {"budget": "1"}, **tables}
        return validate_settings(values, JobFile, source="job.toml", folder=folder)

    return read


@pytest.fixture(scope="session")
def settings_job(job_file):
    return lambda folder, **tables: LocalJob(partial(prepare, job_file(folder, **tables)))


@pytest.fixture(scope="session")
def module_job():
    return prepare_arrays


@pytest.fixture(scope="session")
def job(module_job):
    """The job has two shards, buffers, dropout, a frozen layer and a compressed weight."""
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Linear(6, 64).requires_grad_(False),
        nn.Linear(64, 64),
        nn.BatchNorm1d(64),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(64, 3),
    )
    x = np.random.default_rng(0).standard_normal((200, 6), np.float32)
    return module_job(module, x, x[:, :3].argmax(1), steps=60, lr=0.01)
