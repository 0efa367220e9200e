"""The merge, with the updates of version 1. Its pinned bytes keep old records readable."""

import numpy as np
import pytest
import safetensors.numpy
from blake3 import blake3

from market.base.blobs import digest_of
from market.base.errors import TaskError
from market.compute.program.tensors import TensorSpec, vector, write_safetensors
from market.compute.training.batches import Chunk, random_words
from market.compute.training.checkpoint import Checkpoint, bound_of, derive, pool
from market.compute.training.checkpoint import merge as publish
from market.compute.training.learning import Optimizer, Schedule
from market.compute.training.masked import MaskCodec
from market.compute.training.plan import (
    MaskCoding,
    Merge,
    Training,
    WeightLayout,
    merge_step,
    pooled_step,
)
from market.compute.training.pooling import Mean
from market.compute.training.rounds import Phase
from market.protocol.bound import Bound
from market.protocol.task import Step

LAYOUT = WeightLayout(
    weights=(vector("large", 1001), vector("small", 5), vector("other", 99)),
    buffers=(vector("mean", 2), TensorSpec(name="count", dtype="int64", shape=())),
)
SIZE = LAYOUT.parameters
STAMP = bytes(32)


def codec(density=0.125, bits=2):
    return MaskCodec(LAYOUT, MaskCoding(density=density, bits=bits, exact_up_to=10))


def training(density=0.125):
    nothing = digest_of(b"")
    return Training(
        version=1,
        graph=nothing,
        frozen=(),
        layout=LAYOUT,
        columns=(TensorSpec(name="x", dtype="float32", shape=()),),
        chunks=((Chunk(digest=nothing, rows=1),),),
        batch_size=1,
        seed=0,
        phases=(Phase(rounds=5, steps=1),),
        optimizer=Optimizer(name="sgd", lr=1, weight_decay=0, clip=0),
        schedule=Schedule(name="constant", warmup_steps=0),
        compression=MaskCoding(density=density, bits=2, exact_up_to=10),
        merge=Merge(momentum=0.8, rises_from=1, rises_for=4),
    )


def noise(key):
    return ((random_words(SIZE, key) >> 40) / 2**23 - 1).astype(np.float32)


def buffers(mean=0.0, count=0):
    return {"mean": np.array([mean, 0.1], np.float32), "count": np.array(count)}


def dense(update):
    change = np.zeros(SIZE, np.float32)
    for place, entries, values in update.changes:
        change[place][entries] = values
    return change


def merge(work, base, *rounds):
    blobs = {digest_of(update): update for updates, _ in rounds for update in updates}
    steps = [
        Step(parts=tuple(map(digest_of, updates)), parameters={"round": 4, "weights": weights})
        for updates, weights in rounds
    ]
    return derive(work, base, steps, blobs.__getitem__)


BASE = Checkpoint(noise("weights"), noise("momentum"), buffers()).encode()


@pytest.mark.parametrize("bits", [2, 4])
def test_what_is_sent_and_what_is_held_back_add_up(bits):
    change = noise(1)
    residual = change.copy()
    sent = dense(codec(bits=bits).decode(codec(bits=bits).encode(residual, buffers(), STAMP)))
    assert np.array_equal(change - sent, residual)
    assert np.array_equal(sent[1001:1006], change[1001:1006])
    largest = np.argsort(-np.abs(change[:1001]))[:126]
    assert set(np.flatnonzero(sent[:1001])) == set(largest)
    assert np.abs(residual[largest]).max() < 0.2 / 2**bits


def test_a_residual_is_sent_in_the_end():
    residual, total = noise(1), np.zeros(SIZE, np.float32)
    for _ in range(40):
        total += dense(codec().decode(codec().encode(residual, buffers(), STAMP)))
    np.testing.assert_allclose(total, noise(1), atol=1e-3)


@pytest.mark.parametrize(("value", "entries"), [(0, 0), (1, 126 + 5 + 13)])
def test_ties_fit_and_zeros_are_not_sent(value, entries):
    update = codec().encode(np.full(SIZE, value, np.float32), buffers(), STAMP)
    assert np.count_nonzero(dense(codec().decode(update))) == entries


@pytest.mark.parametrize(
    ("name", "value"),
    [(".exact", np.nan), (".levels", np.inf), (".levels", 1e20), (".mask", 255), ("mean", np.nan)],
)
def test_unusable_updates_are_refused(name, value):
    arrays = safetensors.numpy.load(codec().encode(noise(1), buffers(), STAMP))
    arrays[name][:] = value
    with pytest.raises(TaskError, match="the update"):
        codec().decode(write_safetensors(arrays))


def test_a_damaged_update_fails_only_with_a_task_error():
    update = codec().encode(noise(1), buffers(), STAMP)
    for size in range(0, len(update), 7):
        with pytest.raises(TaskError):
            codec().decode(update[:size])
    refused = 0
    for position in range(len(update)):
        damaged = bytearray(update)
        damaged[position] ^= 1 << position % 8
        try:
            assert np.isfinite(dense(codec().decode(bytes(damaged)))).all()
        except TaskError:
            refused += 1
    assert refused > 300


def test_the_merge_is_a_nesterov_step_along_the_weighted_mean():
    updates = [
        codec(1).encode(noise(1), buffers(1.0, 10), STAMP),
        codec(1).encode(noise(2), buffers(5.0, 15), STAMP),
    ]
    merged = Checkpoint.decode(LAYOUT, merge(training(1), BASE, (updates, (3, 1))))
    mean = 0.75 * noise(1) + 0.25 * noise(2)
    momentum = 0.6 * noise("momentum") + mean
    np.testing.assert_allclose(merged.momentum, momentum, atol=1e-6)
    expected = noise("weights") + mean + 0.6 * momentum
    np.testing.assert_allclose(merged.weights, expected, atol=1e-6)
    assert merged.buffers["mean"].tolist() == [2.0, np.float32(0.1)]
    assert merged.buffers["count"].dtype == np.int64
    assert merged.buffers["count"] == 11


def test_the_bytes_of_a_merge_are_pinned_and_steps_compose():
    updates = [codec().encode(noise(n), buffers(n / 7, n), STAMP) for n in range(3)]
    first, second = (updates, (1, 1, 1)), (updates[:2], (2, 5))
    merged = merge(training(), BASE, first, second)
    assert merged == merge(training(), merge(training(), BASE, first), second)
    assert blake3(merged).hexdigest(length=8) == "9bcc238f86cb2dce"


def test_momentum_rises_late_and_falls_with_the_rounds_reach():
    phases = (Phase(rounds=3, steps=10), Phase(rounds=1, steps=2))
    merging = Merge(momentum=0.5, rises_from=5, rises_for=10)
    plan = training().model_copy(update={"phases": phases, "merge": merging})
    assert [plan.momentum(index) for index in range(4)] == [0, 0.25, 0.5, 0.1]


def test_momentum_never_becomes_subnormal():
    nothing = [codec().encode(np.zeros(SIZE, np.float32), buffers(), STAMP)]
    merged = merge(training(), BASE, *[(nothing, (1,))] * 100)
    assert not Checkpoint.decode(LAYOUT, merged).momentum.any()


@pytest.mark.parametrize("weights", [(), (1, 1), (0,), (-1,), (2**70,), 1])
def test_bad_merge_weights_are_refused(weights):
    with pytest.raises(TaskError, match="a merge needs"):
        merge(training(), BASE, ([codec().encode(noise(1), buffers(), STAMP)], weights))


def pooled(work, updates):
    blobs = {digest_of(update): update for update in updates}
    return pool(work, merge_step(4, list(blobs), [1] * len(blobs)), blobs.__getitem__)


def merge_pooled(work, mean):
    return derive(work, BASE, [pooled_step(4, digest_of(mean))], lambda _: mean)


def test_a_pooled_mean_is_within_a_rounding_of_the_updates_and_its_bytes_are_pinned():
    scale = np.where(np.arange(SIZE) < 1001, 1, 1e-4).astype(np.float32)
    updates = [codec().encode(noise(n) * scale, buffers(n / 7, n), STAMP) for n in range(16)]
    mean = pooled(training(), updates)
    got = Mean.decode(training(), mean)
    exact = Mean.of(training(), updates, [1] * 16)
    assert (np.abs(got.change - exact.change) <= scale / 254).all()
    assert np.array_equal(got.change[1001:1006], exact.change[1001:1006])
    assert {n: b.tolist() for n, b in got.buffers.items()} == {
        n: b.tolist() for n, b in exact.buffers.items()
    }
    assert len(mean) < sum(map(len, updates)) / 5
    assert blake3(merge_pooled(training(), mean)).hexdigest(length=8) == "966388926332914e"


def test_pooling_changes_nothing_without_compression():
    updates = [codec(1).encode(noise(n), buffers(n / 7, n), STAMP) for n in range(7)]
    work = training(1)
    assert merge_pooled(work, pooled(work, updates)) == merge(work, BASE, (updates, (1,) * 7))


@pytest.mark.parametrize("name", [".exact", ".scales", "mean"])
def test_an_unusable_mean_is_refused(name):
    arrays = safetensors.numpy.load(
        pooled(training(), [codec().encode(noise(1), buffers(), STAMP)])
    )
    arrays[name][:] = np.nan
    with pytest.raises(TaskError, match="the mean"):
        merge_pooled(training(), write_safetensors(arrays))


LIMITS = tuple(np.array([2, 100, 0.5], np.float32).view(np.int32).tolist())
THREE = [codec().encode(noise(n), buffers(n + 1.0, n), STAMP) for n in range(3)]


def bounded(work, updates, shares, bound):
    blobs = {digest_of(update): update for update in updates}
    return publish(work, BASE, merge_step(4, list(blobs), shares, bound), blobs.__getitem__)


def test_a_clipped_update_keeps_its_direction_within_each_limit_and_loses_its_buffers():
    sent = dense(codec().decode(THREE[0]))
    mean = Mean.of(training(), THREE[:2], (1, 3), Bound(limits=LIMITS, clipped=(0,)))
    clipped = 4 * mean.change - 3 * dense(codec().decode(THREE[1]))
    for (_, place), limit in zip(LAYOUT.places(), (2, 100, 0.5), strict=True):
        expected = sent[place] * min(1, limit / np.linalg.norm(sent[place]))
        np.testing.assert_allclose(clipped[place], expected, atol=1e-5)
    assert mean.buffers["mean"][0] == 2


def test_a_dropped_update_is_as_if_it_had_not_come():
    _, merged = bounded(training(), THREE, (2, 3, 5), Bound(dropped=(1,)))
    assert merged == merge(training(), BASE, (THREE[::2], (2, 5)))


def test_a_job_whose_only_update_is_dropped_keeps_its_weights_and_buffers():
    work = training().model_copy(update={"merge": Merge(momentum=0)})
    merged = Checkpoint.decode(LAYOUT, bounded(work, THREE[:1], (1,), Bound(dropped=(0,)))[1])
    assert np.array_equal(merged.weights, noise("weights"))
    assert merged.buffers["mean"].tolist() == buffers()["mean"].tolist()


@pytest.mark.parametrize(
    ("is_pooled", "pinned"), [(False, "f0cc702a5798edd3"), (True, "70be36693f258b91")]
)
def test_a_bounded_merge_is_pinned_and_its_published_step_holds_the_bound(is_pooled, pinned):
    work = training()
    changes = {"chunks": work.chunks * 3, "merge": Merge(momentum=0.8, is_pooled=is_pooled)}
    work, bound = work.model_copy(update=changes), Bound(limits=LIMITS, clipped=(2,), dropped=(0,))
    step, merged = bounded(work, THREE, (2, 3, 5), bound)
    assert bound_of(work, Step.decode(step.encode())) == bound
    assert len(step.parts) == (1 if is_pooled else 3)
    assert blake3(merged).hexdigest(length=8) == pinned


@pytest.mark.parametrize(
    "bound",
    [
        {"dropped": (1,)},
        {"dropped": (-1,)},
        {"dropped": (0, 0)},
        {"dropped": 0},
        {"clipped": (0,)},
        {"limits": LIMITS},
        {"clipped": (0,), "limits": LIMITS[:2]},
        {"clipped": (0,), "limits": (0, 0, 0x7FC00000)},
        {"clipped": (0,), "limits": (0, 0, -1)},
        {"clipped": (0,), "dropped": (0,), "limits": LIMITS},
    ],
)
def test_a_bad_bound_is_refused(bound):
    step = Step(parts=(digest_of(THREE[0]),), parameters={"round": 4, "weights": (1,), **bound})
    with pytest.raises(TaskError, match="a merge's bound"):
        derive(training(), BASE, [step], lambda _: THREE[0])
