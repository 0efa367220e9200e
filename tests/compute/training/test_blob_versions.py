"""Blobs whose format has changed open in each version that they were ever stored in."""

import json

import pytest
import torch
from torch import nn

from market.base.errors import PeerError
from market.compute.stages.work import Holding, StageWork
from market.compute.training.holdout import Holdout
from tests.compute.training.plain import job_of


def test_held_out_data_of_version_1_skips_the_usual_label_and_a_later_version_is_named():
    rows = [(torch.ones(4), n % 3) for n in range(20)]
    job = job_of(nn.Linear(4, 3), rows, nn.CrossEntropyLoss(ignore_index=0))
    stored = json.loads(job.blobs[job.prepared.holdout])
    assert (stored["version"], stored.pop("ignored_label")) == (2, 0)
    assert Holdout.decode(json.dumps(stored | {"version": 1})).ignored_label == -100
    with pytest.raises(PeerError, match="version 3 and this Tensorbid reads up to 2"):
        Holdout.decode(json.dumps(stored | {"version": 3}))


def test_stages_of_version_1_may_change_their_buffers():
    work = StageWork(training=False, fixed_buffers=True, stages=(Holding(parameters=(), blobs=()),))
    stored = json.loads(work.encode())
    assert (stored["version"], stored.pop("fixed_buffers")) == (2, True)
    assert not StageWork.decode(json.dumps(stored | {"version": 1})).fixed_buffers
    with pytest.raises(PeerError, match="version 3"):
        StageWork.decode(json.dumps(stored | {"version": 3}))
