"""Test which updates stand out in a round of a real job."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from market.compute.training.compression import codec_of
from market.compute.training.review import Review
from market.compute.training.updates import STAMP_BYTES
from market.protocol.bound import UNBOUNDED, Sizes
from tests.compute.training.conftest import LocalJob, prepare_arrays

pytestmark = pytest.mark.slow
ROUNDS, STEPS = 5, 24


@dataclass
class Round:
    job: LocalJob
    tasks: list
    updates: list[bytes]
    earlier: Sizes | None

    def review(self, change=lambda dense: dense, buffers=lambda each: each, **options):
        """Review the round, with the first shard's update changed."""
        job, training = self.job, self.job.training
        codec = codec_of(training)
        true = codec.decode(self.updates[0])
        dense = change(true.dense(training.layout.parameters)).astype(np.float32)
        sent = {n: buffers(b) if b.dtype.kind == "f" else b for n, b in true.buffers.items()}
        first = codec.encode(dense, sent, bytes(STAMP_BYTES))
        updates = list(map(job.write, [first, *self.updates[1:]]))
        job.visible = {*training.inputs, *updates, *(b for task in self.tasks for b in task.inputs)}
        return job.trainer.review(self.tasks, updates, self.earlier, **options)


def train(shards, steps=STEPS, units=None):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(40, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 8))
    x = np.random.default_rng(0).standard_normal((4000, 40), np.float32)
    settings = {"steps": ROUNDS * steps, "round_steps": steps, "batch_size": 32, "lr": 0.005}
    job = prepare_arrays(module, x, x[:, :8].argmax(1), shards=shards, **settings)
    checkpoint, states, rounds, earlier = job.first, [None] * shards, [], None
    for index in range(ROUNDS):
        own = [range(index * count, (index + 1) * count) for count in units or [steps] * shards]
        tasks = [job.training.task(index, s, checkpoint, None, own[s]) for s in range(shards)]
        updates, states, *_ = zip(*map(job.run, tasks, states), strict=True)
        rounds.append(Round(job, tasks, list(updates), earlier))
        earlier, checkpoint = rounds[-1].review().usual, job.merge(index, checkpoint, updates)
    return rounds


@pytest.fixture(scope="module", params=[1, 2, 7])
def rounds(request):
    return train(request.param)


def test_no_honest_update_stands_out(rounds):
    assert [each.review().bound for each in rounds] == [UNBOUNDED] * ROUNDS


def test_a_fast_miner_does_not_stand_out_beside_slow_ones():
    assert [each.review().bound for each in train(3, units=[30, 8, 8])] == [UNBOUNDED] * ROUNDS


@pytest.mark.parametrize("index", [0, 2, ROUNDS - 1])
def test_a_flipped_or_huge_update_stands_out_alone_in_any_round(rounds, index):
    assert rounds[index].review(np.negative).bound.dropped == (0,)
    assert rounds[index].review(lambda dense: dense * 1e6).bound.shards == [0]


def test_noise_of_the_usual_size_stands_out_in_the_last_round(rounds):
    signs = np.random.default_rng(0).choice((-1, 1), rounds[0].job.training.layout.parameters)
    assert rounds[-1].review(lambda dense: dense * signs).bound.dropped == (0,)


def test_a_heavy_update_whose_gain_shows_late_passes():
    last = train(1, steps=96)[-1]
    job, tried = last.job, []

    def losses(task, change):
        for number in range(task.units):
            tried.append(number)
            yield 1.0, 1.0 + 0.05 * (-1) ** number - 0.04 * (number >= 24)

    review = Review(
        job.training, job.blobs.__getitem__, losses, last.tasks, [job.write(last.updates[0])]
    )
    assert review.findings(last.earlier, is_strict=True).bound == UNBOUNDED
    assert 24 < len(tried) < 96


def test_a_large_update_is_clipped_to_about_its_true_size(rounds):
    bound = rounds[2].review(lambda dense: dense * 3).bound
    limits = np.array(bound.limits, np.int32).view(np.float32)
    true = rounds[2].job.trainer.screen(rounds[2].updates[0])[0]
    assert bound.clipped == (0,)
    assert np.linalg.norm(limits) == pytest.approx(true, rel=0.4)


def test_one_small_tensor_or_a_buffer_is_enough(rounds):
    def last_bias(dense):
        dense[-8:] *= 50
        return dense

    assert rounds[2].review(last_bias).bound.shards == [0]
    assert rounds[2].review(buffers=np.negative).bound.clipped == (0,)


def test_a_running_mean_that_hovers_at_zero_is_measured_by_its_deviation(rounds):
    now = rounds[2]
    buffers = codec_of(now.job.training).decode(now.updates[0]).buffers
    mean, deviation = buffers["model.1.running_mean"], np.sqrt(buffers["model.1.running_var"])
    assert np.linalg.norm(mean) < np.linalg.norm(deviation) / 5

    def shifted(share):
        return now.review(buffers=lambda b: b + share * deviation * np.array_equal(b, mean)).bound

    assert shifted(0.15) == UNBOUNDED
    assert shifted(0.3).clipped == (0,)


def test_in_a_short_round_the_peers_direction_has_an_update_tried():
    assert train(3, steps=6)[2].review(np.negative).bound.dropped == (0,)


def test_a_lenient_review_drops_nothing_and_still_clips(rounds):
    assert rounds[2].review(lambda dense: dense * -2, is_strict=False).bound == UNBOUNDED
    assert rounds[2].review(lambda dense: dense * -100, is_strict=False).bound.clipped == (0,)
