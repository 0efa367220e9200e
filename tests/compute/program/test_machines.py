import gc

import numpy as np
import pytest

from market.compute.program.building import layers, products
from market.compute.program.building.builder import Builder
from market.compute.program.building.convolutions import Window, convolve
from market.compute.program.building.indexing import select_rows
from market.compute.program.building.tensor import finish, placeholder
from market.compute.program.machines.interface import Fixed
from market.compute.program.primitives import ProgramError
from tests.compute.program.running import differing, every_machine, on_machine, with_gradients


@pytest.fixture(params=[0, -2], ids=["kernels", "torch"])
def machine(request):
    return every_machine()[request.param]


def program_of(function, **shapes):
    builder = Builder()
    return finish(function(*(placeholder(builder, n, "float32", s) for n, s in shapes.items())))


def large_case(seed):
    """Return a program whose sizes cross the edges of tiles, blocks and tasks."""
    rng = np.random.default_rng(seed)

    def size(most):
        return int(rng.choice([1, 16, 48, 64, *rng.integers(1, most, 6)]))

    def floats(*shape):
        spread = rng.choice([-1, 1], shape) if seed % 3 == 0 else rng.normal(size=shape)
        return (spread * 1.999).astype(np.float32)

    rows, inner, columns = rng.permutation([size(9000), size(700), size(120)]).tolist()
    if seed % 2:
        window = Window((3, 2), (1 + seed % 4 // 2,) * 2, ((1, 1), (0, 1)), (1, 1))
        images = floats(size(9), size(40), size(30), size(30))
        arrays = [images, floats(size(40), images.shape[1], 3, 2)]
        shape = (len(images), len(arrays[1]), *window.counts(images.shape[2:]))

        def function(x, w):
            return layers.standardize(convolve(x, w, window), (0, 2, 3), 1e-5).result
    else:
        arrays = [floats(50, inner), rng.integers(0, 50, rows), floats(columns, inner)]
        shape = (rows, columns)

        def function(table, ids, w):
            return layers.softmax(
                products.linear(select_rows(table, 0, ids), w) * 0.1, seed % 4 // 2
            )

    return with_gradients(function, arrays, floats(*shape))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_large_programs_give_one_result_on_any_kernels_and_threads(seed):
    program, inputs = large_case(seed)
    *kernels, on_float64, on_int8 = every_machine()
    expected = on_machine(on_float64, program, inputs)
    assert not differing(on_machine(on_int8, program, inputs), expected)
    for machine, threads in [
        (kernels[0], 1),
        (kernels[0], 5),
        *zip(kernels, (2, 3, 1), strict=False),
    ]:
        machine.threads = threads
        fixed = ["1", "2"][seed % 2 == 0 :][: threads % 2]
        assert not differing(on_machine(machine, program, inputs, fixed), expected), machine.name


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: {"a": b, "b": a},
        lambda a, b: {"a": a * 2, "b": a + b},
        lambda a, b: {"a": a + a.transposed, "b": b - b.max()},
        lambda a, b: {"a": b * 3, "b": products.linear(b * 3, a)},
        lambda a, b: {"a": a.transposed, "b": b[:1].expand(b.shape) + 1},
    ],
)
def test_an_output_may_replace_the_input_of_its_name(machine, function):
    rng = np.random.default_rng(0)
    loaded = machine.load(program_of(function, a=(96, 96), b=(96, 96)))
    buffers = {name: machine.put(rng.normal(size=(96, 96))) for name in "ab"}
    expected = {name: machine.get(each) for name, each in loaded(buffers).items()}
    loaded(buffers, buffers)
    assert not differing({name: machine.get(each) for name, each in buffers.items()}, expected)


def test_a_chain_may_have_more_outputs_than_a_loop_has_registers(machine):
    def counting(x):
        return {str(number): (x := x + 1) for number in range(1, 100)}

    found = on_machine(machine, program_of(counting, x=(2,)), {"x": np.zeros(2)})
    assert [each.tolist() for each in found.values()] == [[n, n] for n in range(1, 100)]


def test_arrays_that_do_not_fit_are_refused(machine):
    loaded, x = machine.load(program_of(lambda x: {"y": x + 1}, x=(4,))), np.zeros(4)
    for inputs in ({}, {"x": x[:3]}, {"x": x.reshape(2, 2)}, {"x": x.astype(int)}):
        with pytest.raises(ProgramError, match="'x'"):
            loaded(inputs)
    with pytest.raises(ProgramError, match="does not fit its buffer"):
        loaded({"x": x}, {"y": machine.empty(3)})


def test_programs_share_what_follows_from_fixed_inputs_until_the_last_is_dropped(machine):
    fixed = Fixed({"w": np.ones((8, 8), np.float32)})

    def load(rows):
        return machine.load(
            program_of(lambda x, w: {"": products.linear(x, w)}, x=(rows, 8), w=(8, 8)), fixed
        )

    first = load(2)
    derived = dict(fixed.derived)
    second = load(3)
    assert derived
    assert all(derived.get(key) is each for key, each in fixed.derived.items())
    assert machine.get(second({"x": np.ones((3, 8))})[""]).tolist() == [[8] * 8] * 3
    del first, second, derived
    gc.collect()
    assert not fixed.derived
