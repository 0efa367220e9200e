import numpy as np
import pytest

from market.compute.program.building import layers, products, randomness
from market.compute.program.building.builder import Builder
from market.compute.program.building.tensor import finish, placeholder
from market.compute.program.conformance import EDGES
from tests.compute.program.layer_cases import CASES, FUNCTIONS, PRODUCTS, prepared
from tests.compute.program.running import (
    differing,
    every_machine,
    on_machine,
    on_reference,
    run,
)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_gradient_are_as_close_as_float32(name):
    program, inputs, expected = prepared(name)
    found = run(program, inputs)
    for key, array in expected.items():
        np.testing.assert_allclose(found[key], array, rtol=4e-6, atol=1.5e-6, err_msg=key)


@pytest.mark.parametrize(("is_wide", "tolerance"), [(False, 1e-3), (True, 2e-6)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_its_gradients_are_as_close_as_its_digits(name, is_wide, tolerance):
    program, inputs, expected = prepared(name, is_wide=is_wide)
    found = run(program, inputs)
    for key, array in expected.items():
        assert found[key].shape == array.shape
        assert np.linalg.norm(found[key] - array) <= tolerance * np.linalg.norm(array), key


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_machine_gives_the_reference_s_bits_on_plain_and_edge_inputs(name):
    program, inputs, _ = prepared(name)
    rng = np.random.default_rng(1)
    edged = {
        key: np.where(rng.random(x.shape) < 0.2, rng.choice(EDGES[x.dtype.name], x.shape), x)
        for key, x in inputs.items()
    }
    for arrays in (inputs, edged):
        expected = on_reference(program, arrays)
        for machine in every_machine():
            assert not differing(on_machine(machine, program, arrays), expected), machine.name


def computed(function, *arrays):
    builder, inputs = Builder(), {str(n): array for n, array in enumerate(arrays)}
    tensors = [placeholder(builder, n, a.dtype.name, a.shape) for n, a in inputs.items()]
    return run(finish({"": function(*tensors)}), inputs)[""]


def test_a_token_depends_neither_on_its_batch_nor_on_the_tokens_after_it():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(3, 20, 24)) * 10 ** rng.normal(size=(3, 20, 1))).astype(np.float32)
    weight = rng.normal(size=(24, 24)).astype(np.float32)

    def block(x, weight):
        length, value = x.shape[1], products.matmul(x, weight)
        query = products.linear(layers.standardize(x, -1, 1e-5).result, weight)
        return layers.attention(query, query, value, layers.causal_mask(x.builder, length, length))

    assert (
        computed(block, x[1:2, :7], weight).tobytes() == computed(block, x, weight)[1, :7].tobytes()
    )


def test_draws_are_even_and_differ_between_seeds_and_calls():
    builder = Builder()
    draws = {str(n): randomness.uniform(builder, (200, 100)) for n in range(2)}
    program = finish(draws | {"normal": randomness.normal(builder, (20_000,))})
    runs = [run(program, {randomness.SEED: np.array(seed)}) for seed in (5, 6)]
    streams = np.stack([each[name].ravel() for each in runs for name in draws])
    assert np.histogram(streams, 10, (0, 1))[0] == pytest.approx(8000, rel=0.04)
    shifted = np.concatenate([streams[:, 1:], streams[:, :-1]])
    assert np.corrcoef(shifted) == pytest.approx(np.eye(8), abs=0.03)
    assert (runs[0]["normal"].mean(), runs[0]["normal"].std()) == pytest.approx((0, 1), abs=0.02)
