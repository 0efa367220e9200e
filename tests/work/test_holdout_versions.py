"""The poster's held-out data opens in each version that it was ever stored in."""

import json

import pytest
import torch
from torch import nn

from market.errors import PeerError
from market.work.holdout import Holdout
from tests.work.plain import job_of


def test_version_1_skips_the_usual_label_and_a_later_version_is_named():
    rows = [(torch.ones(4), n % 3) for n in range(20)]
    job = job_of(nn.Linear(4, 3), rows, nn.CrossEntropyLoss(ignore_index=0))
    stored = json.loads(job.blobs[job.prepared.holdout])
    assert (stored["version"], stored.pop("ignored_label")) == (2, 0)
    assert Holdout.decode(json.dumps(stored | {"version": 1})).ignored_label == -100
    with pytest.raises(PeerError, match="version 3 and this Tensorbid reads up to 2"):
        Holdout.decode(json.dumps(stored | {"version": 3}))
