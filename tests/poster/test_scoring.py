"""Test which rounds are scored, and which checkpoint their scores choose."""

from itertools import pairwise
from types import SimpleNamespace as Fields

import numpy as np
import pytest
import torch
from safetensors.numpy import load
from torch import nn

from market.base.errors import TaskError
from market.compute.program.tensors import pack
from market.compute.training.plan import merge_step
from market.compute.training.rounds import Rounds, even_phases
from market.protocol.task import Recipe
from node.blobs.store import BlobStore
from node.poster.records.folder import Progress
from node.poster.records.tracker import Tracker
from node.poster.training.losses import read_trained
from node.poster.training.scoring import Scores, least_gap, scored_rounds
from tests.compute.training.conftest import prepare_arrays


@pytest.fixture(scope="module")
def job():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(100, 3)).astype(np.float32), random.integers(2, size=100)
    settings = {"shards": 3, "steps": 8, "round_steps": 2, "accumulate": 2, "batch_size": 4}
    return prepare_arrays(nn.Linear(3, 2), x, y, lr=1e-4, **settings)


@pytest.fixture
def store(job, tmp_path):
    store = BlobStore(tmp_path)
    store.write(job.blobs[job.first])
    return store


@pytest.fixture
def rounds(job, store):
    """The store has every update, and no checkpoint but the first."""
    rounds, base = [], job.first
    for index in range(4):
        updates = [job.run(job.training.task(index, shard, base))[0] for shard in range(3)]
        step = merge_step(index, list(map(store.write, updates)), [1] * 3)
        recipe = Recipe(target=job.merge(index, base, updates), base=base, step=step)
        contributions = [Fields(output=part) for part in step.parts]
        rounds.append(Fields(recipe=recipe, contributions=contributions, seconds=index))
        base = recipe.target
    return rounds


def scores_of(job, store, rounds, glances, wholes):
    checkpoints = [job.first, *(each.recipe.target for each in rounds)]
    tracker = object.__new__(Tracker)
    tracker.progress = Progress()

    async def score(action, checkpoint):
        loss = (glances if action == "glance" else wholes)[checkpoints.index(checkpoint)]
        if loss is None:
            raise TaskError("Training diverged.")
        return {"loss": loss}

    return Scores(job.training, job.first, store, tracker, score), tracker


@pytest.mark.parametrize(
    ("glances", "wholes", "kept"),
    [
        ((0, 3, 1, 2, 4), {2: 7, 4: 8}, 2),
        ((0, 3, 1, 2, 4), {2: 8, 4: 7}, 4),
        ((0, 3, 1, 2, 1), {4: 7}, 4),
        ((0, 3, 2, None, None), {2: 7, 4: None}, 2),
    ],
    ids=["overfitted", "the first rows misled", "a tie", "diverged"],
)
async def test_the_best_on_the_first_rows_must_beat_the_last_on_all(
    job, store, rounds, glances, wholes, kept
):
    scores, tracker = scores_of(job, store, rounds, glances, {0: 9} | wholes)
    assert await scores.choose(rounds, range(4)) == kept
    (marked,) = (each for each in tracker.progress.curve if each.is_kept)
    assert (marked.round, marked.metrics) == (kept, {"loss": 7})
    assert kept == 4 or rounds[kept - 1].recipe.target in store


async def test_the_last_is_kept_if_the_best_cannot_be_made_again(job, store, rounds, caplog):
    store.discard(rounds[0].contributions[0].output)
    scores, _ = scores_of(job, store, rounds, (0, 3, 1, 2, 4), (9, 0, 0, 0, 4))
    assert await scores.choose(rounds, range(4)) == 4
    assert "Round 2 scored best" in caplog.text


async def test_a_score_of_work_that_was_taken_back_counts_for_nothing(job, store, rounds):
    false = [rounds[0], rounds[3], rounds[2]]
    scores, tracker = scores_of(job, store, rounds, (9, 3, 5, 2, 0), (9, 3, 5, 2, 0))
    assert [await scores.glance(false, number) for number in range(4)] == [9, 3, 0, 2]
    scores.keep_only(rounds[:2])
    assert [each.round for each in tracker.progress.curve] == [0, 1]
    assert await scores.choose(rounds[:2], range(4)) == 1


@pytest.mark.parametrize(
    ("steps", "epoch", "scored_steps", "count"),
    [(600, 200, 16, 8), (60, 500, 16, 1), (100, 2, 16, 10), (10**6, 10**5, 16, 126)],
    ids=["three epochs", "no row twice", "little data", "long"],
)
def test_scores_are_few_but_for_a_job_that_may_overfit(steps, epoch, scored_steps, count):
    training = Fields(steps=steps, step_rows=1, chunks=[[Fields(rows=epoch)]])
    gap = least_gap(training, scored_steps)
    scored = scored_rounds(Rounds(even_phases(steps, 2)), gap)
    assert (scored[0], len(scored)) == (0, count)
    assert all(2 * (b - a) >= gap for a, b in pairwise(scored))


def test_an_update_states_the_mean_loss_of_its_batches(job, store, rounds):
    module, (first, second, *_) = nn.Linear(3, 2), job.batches()
    tensors = load(job.export(job.first)["model.safetensors"])
    module.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
    x, y = (torch.tensor(np.concatenate([first[1][k], second[1][k]])) for k in "xy")
    alone = Fields(contributions=rounds[0].contributions[:1], seconds=0)
    (trained,) = read_trained(job.training, [alone], 0, store)
    expected = nn.functional.cross_entropy(module(x), y).item()
    assert (trained.step, trained.loss) == (2, pytest.approx(expected, rel=1e-3))


@pytest.mark.parametrize("lie", [np.nan, -np.inf, 1e300, 1e20])
def test_a_false_loss_changes_neither_the_merge_nor_the_others_loss(job, store, rounds, lie):
    true, *others = rounds[0].contributions
    arrays = {k: v for k, v in load(store.read(true.output)).items() if k != ".format"}
    false = pack("update", arrays | {".loss": np.array([lie])}, 2)
    merged = job.merge(0, job.first, [false, *(store.read(each.output) for each in others)])
    assert merged == rounds[0].recipe.target
    lying = Fields(contributions=[Fields(output=store.write(false)), *others], seconds=0)
    honest = [load(store.read(each.output))[".loss"].item() for each in others]
    assert min(honest) <= read_trained(job.training, [lying], 0, store)[0].loss <= max(honest)
