"""Make a job from Python objects, and run the plain PyTorch loop that it must equal."""

import copy
from functools import partial

import safetensors.torch
import torch

from market.compute.training.optimizers import learning_rate
from market.settings.jobfile import TrainSection
from node.poster.models import prepare_objects
from tests.compute.training.conftest import LocalJob

EXACT = {"shards": 1, "density": 1, "optimizer": "sgd", "lr": 0.05, "clip": 0, "batch_size": 4}


class Backwards:
    """This stands for ranks, each of which computes its part without seeing the others."""

    def add_up(self, part, count, size):
        first, *later = reversed([part(number) for number in reversed(range(count))])
        return sum(later, first)


def job_of(module, items, loss=None, held_out=None, **train):
    settings = TrainSection(**{"steps": 4, **EXACT, **train})
    return LocalJob(partial(prepare_objects, module, items, held_out, loss, settings))


def trained_state(job):
    return safetensors.torch.load(job.export(job.train())["model.safetensors"])


def train_plainly(module, loss, job):
    """Take the job's steps with torch.optim.SGD, each as one batch, in the module's own modes."""
    training = job.training
    decay = training.optimizer.weight_decay
    optimizer = torch.optim.SGD(module.parameters(), momentum=0.9, weight_decay=decay)
    for step, rows in job.batches():
        optimizer.param_groups[0]["lr"] = learning_rate(training, step)
        optimizer.zero_grad()
        with job.drawing(step):
            loss(module(torch.tensor(rows["x"])), torch.tensor(rows["y"])).backward()
        optimizer.step()


def assert_trains_plainly(module, items, loss, prepare_loop=lambda module: None, **train):
    """Return the job's weights. `prepare_loop` does what a plain script does before its loop."""
    before = copy.deepcopy(module.state_dict())
    job = job_of(module, items, loss, **train)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    prepare_loop(module)
    train_plainly(module, loss, job)
    state = trained_state(job)
    torch.testing.assert_close(state, dict(module.state_dict()), rtol=1e-3, atol=1e-4)
    assert max((state[key].float() - before[key].float()).abs().max() for key in state) > 1e-3
    return state
