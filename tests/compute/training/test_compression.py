import numpy as np
import pytest
import safetensors.numpy
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from market.base.errors import TaskError
from market.compute.program.tensors import TensorSpec, vector, write_safetensors
from market.compute.training import rice
from market.compute.training.compression import SparseCodec
from market.compute.training.plan import Coding, WeightLayout
from market.compute.training.pooling import Mean
from tests.compute.training.test_merge import training
from tests.gpu.models import noise

MATRIX = TensorSpec(name="matrix", dtype="float32", shape=(130, 50, 3))
LAYOUT = WeightLayout(weights=(MATRIX, vector("small", 5), vector("long", 3000)), buffers=())
SIZE, STAMP = LAYOUT.parameters, bytes(32)
CODEC = SparseCodec(LAYOUT, Coding())


def sent_and_left(change, codec=CODEC):
    left = change.astype(np.float32)
    blob = codec.encode(left, {}, STAMP)
    return codec.decode(blob).dense(len(change)), left, blob


def with_matrix(matrix):
    return np.concatenate([matrix.reshape(-1), np.zeros(SIZE - MATRIX.size)]).astype(np.float32)


@given(st.lists(st.lists(st.integers(0, 40) | st.integers(0, 2**30 - 1), max_size=40), max_size=5))
def test_rice_codes_give_their_numbers_back(sequences):
    packed = rice.encode([np.array(each, np.int64) for each in sequences])
    assert [each.tolist() for each in rice.decode(packed, list(map(len, sequences)))] == sequences


@pytest.mark.parametrize("density", [0.3, 0.03, 0.003])
def test_the_gaps_between_entries_take_little_more_than_their_entropy(density):
    gaps = np.random.default_rng(0).geometric(density, 20_000) - 1
    entropy = -np.log2(density) - (1 - density) / density * np.log2(1 - density)
    assert 8 * len(rice.encode([gaps])) / len(gaps) < entropy + 0.2


@pytest.mark.parametrize("scale", [1e-12, 1, 1e7])
def test_what_is_sent_and_what_is_held_back_add_up(scale):
    change = (noise((SIZE,), 1) * scale).astype(np.float32)
    sent, left, blob = sent_and_left(change)
    np.testing.assert_allclose(sent + left, change, atol=scale * 1e-6)
    assert np.array_equal(sent[MATRIX.size :][:5], change[MATRIX.size :][:5])
    assert np.linalg.norm(left) < 0.7 * np.linalg.norm(change)
    assert len(blob) - 500 == pytest.approx(Coding().usual_bytes(LAYOUT), rel=0.25)


def test_the_bytes_are_pinned():
    assert blake3(sent_and_left(noise((SIZE,), 1))[2]).hexdigest(length=8) == "eba67cfea091aa48"


@pytest.mark.parametrize(
    "matrix",
    [
        noise((130, 8), 1) @ noise((8, 150), 2),
        np.ones((130, 150)),
        np.eye(130)[:, :1] * noise((1, 150), 1),
        np.eye(130, 150)[:, :150] * (np.arange(150) < 3),
    ],
    ids=["rank 8", "equal entries", "one row", "three entries"],
)
def test_a_matrix_of_low_rank_is_sent_nearly_whole(matrix):
    assert np.linalg.norm(sent_and_left(with_matrix(matrix))[1]) < 0.2 * np.linalg.norm(matrix)


@pytest.mark.parametrize("value", [0, 1e-30, 1e-42])
def test_nothing_or_next_to_nothing_is_sent_as_nothing(value):
    sent, _, _ = sent_and_left(with_matrix(np.full(MATRIX.size, value)))
    assert not sent.any()


@pytest.mark.parametrize("coding", [Coding(), Coding(density=0.1)])
def test_a_residual_is_sent_in_the_end(coding):
    codec, left, total = SparseCodec(LAYOUT, coding), noise((SIZE,), 1), 0
    for _ in range(40):
        sent, left, _ = sent_and_left(left, codec)
        total += sent
    np.testing.assert_allclose(total, noise((SIZE,), 1), atol=1e-2)


def test_a_large_matrix_takes_a_third_of_a_bit_for_each_weight():
    spec = TensorSpec(name="large", dtype="float32", shape=(768, 1568))
    codec = SparseCodec(WeightLayout(weights=(spec,), buffers=()), Coding())
    change = np.random.default_rng(0).standard_normal(spec.size)
    assert 8 * len(sent_and_left(change, codec)[2]) < spec.size / 3


@pytest.mark.parametrize(
    ("name", "value"),
    [(".exact", np.nan), (".scales", np.nan), (".scales", 0), (".counts", -1), (".codes", 255)],
)
def test_unusable_updates_are_refused(name, value):
    arrays = safetensors.numpy.load(sent_and_left(noise((SIZE,), 1))[2])
    arrays[name][:] = value
    with pytest.raises(TaskError, match="the update"):
        CODEC.decode(write_safetensors(arrays))


def test_a_damaged_update_fails_only_with_a_task_error():
    update, refused = sent_and_left(noise((SIZE,), 1))[2], 0
    for position in [*range(600), *range(600, len(update), 13)]:
        damaged = bytearray(update)
        damaged[position] ^= 1 << position % 8
        try:
            assert np.isfinite(CODEC.decode(bytes(damaged)).dense(SIZE)).all()
        except TaskError:
            refused += 1
    assert refused > 300


def test_a_pooled_mean_is_close_to_the_updates_and_smaller():
    work = training().model_copy(update={"version": 2, "layout": LAYOUT, "compression": Coding()})
    updates = [sent_and_left(noise((SIZE,), seed))[2] for seed in range(16)]
    exact = Mean.of(work, updates, [1] * 16)
    got = Mean.decode(work, blob := exact.encode(work))
    assert np.linalg.norm(got.change - exact.change) < 0.25 * np.linalg.norm(exact.change)
    assert len(blob) < sum(map(len, updates)) / 5
