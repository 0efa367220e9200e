"""Blobs whose format has changed open in each version that they were ever stored in."""

import json

import pytest

from market.base.errors import PeerError
from market.compute.stages.work import Holding, StageWork


def test_stages_of_version_1_may_change_their_buffers():
    work = StageWork(training=False, fixed_buffers=True, stages=(Holding(parameters=(), blobs=()),))
    stored = json.loads(work.encode())
    assert (stored["version"], stored.pop("fixed_buffers")) == (2, True)
    assert not StageWork.decode(json.dumps(stored | {"version": 1})).fixed_buffers
    with pytest.raises(PeerError, match="version 3"):
        StageWork.decode(json.dumps(stored | {"version": 3}))
