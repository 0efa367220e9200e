import json
import subprocess
import sys

import numpy as np
import pytest

from market.base.errors import PeerError
from market.compute.training.batches import Chunk, Stream, permutation
from market.compute.training.plan import Training, merge_step
from market.compute.training.rounds import (
    Rounds,
    even_phases,
    first_round_steps,
    growing_phases,
    momentum_ramp,
)
from market.protocol.task import Recipe, Task


def stream_of(sizes, batch_size, key="0"):
    chunks = tuple(Chunk(digest=f"0x{n:064x}", rows=rows) for n, rows in enumerate(sizes))
    return Stream(key, chunks, batch_size)


def read(stream, steps):
    """Return each batch's rows and the chunks loaded. Chunk n holds 100n, 100n + 1 and so on."""
    loaded = set()

    def load(chunk):
        loaded.add(chunk.digest)
        rows = np.arange(chunk.rows) + 100 * int(chunk.digest, 16)
        return {"x": rows, "y": -rows}

    batches = list(stream.batches(steps, load))
    assert all((batch["x"] == -batch["y"]).all() for batch in batches)
    return [batch["x"].tolist() for batch in batches], loaded


@pytest.mark.parametrize("steps", [1, 2, 9, 10, 11, 299, 300, 5000])
@pytest.mark.parametrize("round_steps", [None, 1, 7, 10_000])
def test_rounds_cover_every_step_once(steps, round_steps):
    rounds = Rounds(even_phases(steps, round_steps) if round_steps else growing_phases(steps, 3))
    assert [step for steps_ in rounds for step in steps_] == list(range(steps))
    assert rounds[-1].stop == steps
    if round_steps:
        assert {len(each) for each in rounds[:-1]} <= {round_steps}


@pytest.mark.parametrize("first", [2, 4, 17, 32])
def test_rounds_start_short_and_grow_in_few_phases(first):
    phases = growing_phases(10_000_000, first)
    lengths = [phase.steps for phase in phases if phase.rounds > 1]
    assert lengths == sorted(lengths)
    assert (lengths[0], lengths[-1]) == (first, min(16 * first, 256))
    assert len(phases) < 20


def test_the_first_round_is_longer_where_a_step_does_little_for_each_parameter():
    lengths = [first_round_steps(5000, 10**6, effort) for effort in (10**11, 6 * 10**9, 10**7)]
    assert lengths == [4, 15, 32]
    assert first_round_steps(60, 10**6, 10**7) == 2
    assert first_round_steps(60, 10**8, 10**9) == 7


def test_the_permutation_is_pinned():
    assert permutation(8, 0, "split").tolist() == [1, 7, 0, 3, 2, 5, 6, 4]


def test_each_epoch_reads_every_row_once_in_a_new_order():
    batches, _ = read(stream_of([5, 4, 4], batch_size=3), range(13))
    epochs = np.reshape(batches, (3, 13)).tolist()
    rows = [*range(5), *range(100, 104), *range(200, 204)]
    assert [sorted(epoch) for epoch in epochs] == [rows] * 3
    assert epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize("batch_size", [1, 3, 7, 40])
def test_a_task_names_just_the_chunks_it_reads_wherever_it_starts(batch_size):
    stream = stream_of([5, 4, 4, 4], batch_size)
    whole, _ = read(stream, range(30))
    for start in range(27):
        steps = range(start, start + 3)
        batches, loaded = read(stream, steps)
        assert batches == whole[start : start + 3]
        assert loaded == set(stream.digests(steps))


def test_tasks_survive_the_wire(job):
    step = merge_step(0, [job.first], [1])
    recipe = Recipe(target=job.first, base=job.first, step=step)
    task = job.training.task(3, 1, job.first, recipe)
    assert Task.decode(task.encode()) == task
    assert task.recipes == (recipe,)
    assert task.inputs == (job.first, job.training.chunks[1][0].digest)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3 .* up to 2"),
        ({"chunks": []}, "chunks"),
        ({"phases": [{"rounds": 10_000_000, "steps": 2}]}, "at most 10,000,000 steps"),
        ({"layout": {"weights": [], "buffers": []}}, "trained parameters"),
        ({"merge": {"lr": 1.0, "momentum": 1.0}}, "momentum"),
    ],
)
def test_work_outside_its_bounds_is_refused(job, change, message):
    with pytest.raises(PeerError, match=message):
        Training.decode(json.dumps(job.training.model_dump() | change))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "unwanted"), [("plan", "torch"), ("checkpoint", "torch"), ("trainer", "sympy")]
)
def test_heavy_imports_are_avoided(module, unwanted):
    code = f"import sys, market.compute.training.{module}; sys.exit({unwanted!r} in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("phases", "ramp"),
    [
        (growing_phases(2000, 32), range(50, 150)),
        (growing_phases(1000, 4), range(152, 373)),
        (growing_phases(100_000, 4), range(200, 741)),
        (even_phases(5000, 2), range(200, 800)),
        (growing_phases(120, 2), range(20, 48)),
    ],
)
def test_momentum_waits_for_rounds_that_are_long_enough(phases, ramp):
    assert momentum_ramp(phases) == ramp
