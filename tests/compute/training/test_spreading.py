"""The merge's push, which is spread over each matrix's singular directions."""

import numpy as np
import pytest
from blake3 import blake3

from market.compute.program.tensors import TensorSpec, vector
from market.compute.training.checkpoint import Checkpoint, derive
from market.compute.training.compression import codec_of
from market.compute.training.learning import Schedule
from market.compute.training.plan import Coding, Merge, WeightLayout, merge_step
from market.compute.training.rounds import Phase
from market.compute.training.spreading import spread
from tests.compute.training.optimizer_cases import small_training
from tests.gpu.models import noise


def lopsided(rows, columns):
    """Each row is a little smaller than the last, and all share one large direction."""
    sizes = np.float32(1) / np.arange(2, rows + 2, dtype=np.float32)[:, None]
    return noise((rows, columns), 1) * sizes + noise((1, columns), 2) / 4


def after_spreading(weight):
    spread(weight := weight.copy())
    return weight


@pytest.mark.parametrize("shape", [(4, 50), (24, 200), (200, 24), (24, 8, 5, 5)])
def test_the_directions_and_the_norm_stay_and_their_sizes_even_out(shape):
    short = min(shape[0], np.prod(shape) // shape[0])
    matrix = lopsided(short, np.prod(shape) // short)
    matrix = matrix if short == shape[0] else np.ascontiguousarray(matrix.T)
    result = after_spreading(matrix.reshape(shape)).reshape(matrix.shape)
    left, before, right = np.linalg.svd(matrix, full_matrices=False)
    after = left.T @ result @ right.T
    assert np.abs(after - np.diag(after.diagonal())).max() < 2e-3 * after.max()
    assert np.linalg.norm(result) == pytest.approx(np.linalg.norm(matrix), rel=1e-5)
    assert before.min() / before.max() < 0.45
    assert after.diagonal().min() / after.max() > 0.5


def test_the_order_of_addition_does_not_show():
    matrix, order = lopsided(100, 3000), np.random.default_rng(0).permutation(3000)
    assert (
        after_spreading(matrix[:, order]).tobytes() == after_spreading(matrix)[:, order].tobytes()
    )


def test_a_large_matrix_is_spread_in_bands():
    matrix = lopsided(200, 300)
    bands = [after_spreading(matrix[:100]), after_spreading(matrix[100:])]
    assert np.array_equal(after_spreading(matrix), np.concatenate(bands))


def test_what_has_not_moved_stays_at_rest():
    matrix = lopsided(16, 40)
    matrix[3] = matrix[:, 7] = 0
    result = after_spreading(matrix)
    assert result[3].tobytes() == bytes(4 * 40)
    assert result[:, 7].tobytes() == bytes(4 * 16)


def test_rounding_errors_are_not_taken_for_directions():
    matrix = noise((64, 1), 1) * noise((1, 90), 2)
    np.testing.assert_allclose(after_spreading(matrix), matrix, atol=1e-3 * np.abs(matrix).max())


@pytest.mark.parametrize(
    "weight",
    [
        *(noise(shape, 0) for shape in ((9,), (3, 50), (50, 1), (0, 8))),
        np.zeros((8, 8), np.float32),
        lopsided(8, 8) * np.float32(1e-19),
    ],
)
def test_vectors_thin_matrices_and_next_to_nothing_stay_as_they_are(weight):
    assert np.array_equal(after_spreading(weight), weight)


@pytest.mark.parametrize("scale", [2.0**-30, 2.0**98])
def test_the_scale_does_not_matter(scale):
    matrix, scale = lopsided(8, 30), np.float32(scale)
    assert np.array_equal(after_spreading(matrix * scale), after_spreading(matrix) * scale)


def test_a_merge_takes_the_mean_and_the_spread_push_and_its_bytes_are_pinned():
    matrix = TensorSpec(name="matrix", dtype="float32", shape=(12, 30))
    layout = WeightLayout(weights=(matrix, vector("bias", 12)), buffers=())
    changes = {"layout": layout, "compression": Coding(density=1)}
    changes["merge"] = Merge(momentum=0.8, push=0.5)
    changes["phases"] = (Phase(rounds=2, steps=2),)
    changes["schedule"] = Schedule(name="constant", warmup_steps=0)
    work = small_training(4).model_copy(update=changes)
    weights, before, mean = (noise((372,), key) for key in range(3))
    update = codec_of(work).encode(mean.copy(), {}, bytes(32))
    base, step = Checkpoint(weights, before, {}).encode(), merge_step(1, ["0x" + "0" * 64], [1])
    blob = derive(work, base, [step], lambda _: update)

    merged, momentum = Checkpoint.decode(layout, blob), 0.8 * before + mean
    push = np.concatenate([after_spreading(momentum[:360].reshape(12, 30)).ravel(), momentum[360:]])
    np.testing.assert_allclose(merged.momentum, momentum, atol=1e-6)
    np.testing.assert_allclose(merged.weights, weights + mean + 0.4 * push, atol=1e-5)
    assert blake3(blob).hexdigest(length=8) == "fc73905772229a86"
