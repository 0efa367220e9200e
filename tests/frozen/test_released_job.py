"""The training job that the first release paused goes on, with programs made from its graphs."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from torch.nn import functional as F

from market.base.errors import InputError, PeerError, TaskError
from market.compute.program.tensors import unpack
from market.compute.training.checkpoint import merge
from market.compute.training.holdout import Holdout
from market.compute.training.plan import UPGRADE, Training, UpgradedPlan, merge_step
from market.compute.training.trainer import Trainer
from market.protocol.screens import MAX_HARM
from node.blobs.store import BlobStore
from node.poster.models.released import upgrade_job
from node.poster.output.replay import replay_output
from node.poster.records.folder import JobFolder
from node.poster.training.run import TrainingPlan
from node.system.home import Home
from tests.frozen.record import STORED


class Paused:
    def __init__(self, place):
        shutil.unpack_archive(STORED / "1.tar.xz", place)
        folders = JobFolder.all(Home(place / "chain"))
        (folder,) = (each for each in folders if not each.progress().state.is_over)
        self.place, self.spec, self.rounds = place, folder.record().spec, folder.rounds()
        self.store, self.released = BlobStore(folder.blobs), folder.plan(TrainingPlan).prepared
        self.training = Training.decode(self.store.read(self.spec.work))
        self.upgrade = self.upgraded()
        self.plan = UpgradedPlan(self.training, self.upgrade.pieces)
        self.trainer = Trainer(self.store.read(self.spec.work), self.store.read, "cpu")

    def upgraded(self):
        store = self.store
        return upgrade_job(self.released, self.spec.max_blob_bytes, store.read, store.write)

    def task(self, index, shard, checkpoint):
        return self.plan.task(index, shard, checkpoint, None, self.plan.rounds[index])


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    return Paused(tmp_path_factory.mktemp("released"))


def test_its_program_computes_what_its_graph_did(paused):
    for shard, contribution in enumerate(paused.rounds[0].contributions):
        update, _ = paused.trainer.run(paused.task(0, shard, paused.released.checkpoint), None)
        assert paused.trainer.distance(update, paused.store.read(contribution.output)) < 1e-3


def test_it_goes_on_within_its_signed_limits_and_then_scores_and_exports(paused):
    store, trainer, states = paused.store, paused.trainer, [None, None]
    checkpoint = paused_at = paused.rounds[-1].recipe.target
    for index in range(len(paused.rounds), len(paused.rounds) + 40):
        tasks = [paused.task(index, shard, checkpoint) for shard in (0, 1)]
        updates, states = zip(*map(trainer.run, tasks, states), strict=True)
        blobs = (*map(store.read, tasks[0].inputs), *updates, *states)
        assert max(map(len, blobs)) <= paused.spec.max_blob_bytes
        step = merge_step(index, list(map(store.write, updates)), [1, 1])
        checkpoint = store.write(
            merge(paused.training, store.read(checkpoint), step, store.read)[1]
        )
    holdout = store.read(paused.upgrade.prepared.holdout)
    before, after = (trainer.score(store.read(each), holdout) for each in (paused_at, checkpoint))
    files = trainer.export(store.read(checkpoint), holdout)
    assert files.keys() == {"model.safetensors", "preprocessing.json"}
    kept = Holdout.decode(holdout)
    rows = unpack("held-out chunk", store.read(kept.parts[0].chunks[0].digest), None)
    output = F.linear(torch.tensor(rows["x"]), **safetensors.torch.load(files["model.safetensors"]))
    expected = F.cross_entropy(output, torch.tensor(rows["y"])).item()
    assert before["loss"] > after["loss"] == pytest.approx(expected, rel=1e-5)
    assert (kept.ignored_label, set(kept.blobs) - set(paused.upgrade.prepared.private)) == (
        -100,
        set(),
    )


def test_every_resume_gives_the_same_programs(paused):
    assert paused.upgraded() == paused.upgrade


def test_its_signed_probe_passes_and_no_update_is_trusted_untried(paused):
    trainer, spec = paused.trainer, paused.spec
    assert trainer.run(spec.probe, None) == trainer.run(spec.probe, None)
    assert (trainer.effort(spec.probe) <= spec.effort, trainer.split(spec.probe)) == (True, None)
    task = paused.task(0, 0, paused.released.checkpoint)
    assert trainer.harm(task, trainer.run(task, None)[0]) > MAX_HARM


@pytest.mark.parametrize(
    ("count", "message"),
    [(0, "must upgrade it"), (-1, "must upgrade it"), ((1,), "must upgrade"), (999, "not JSON")],
)
def test_a_task_that_does_not_bring_a_program_is_refused(paused, count, message):
    task = paused.task(0, 0, paused.released.checkpoint)
    task = task.model_copy(update={"parameters": task.parameters | {UPGRADE: count}})
    with pytest.raises(TaskError, match=message):
        paused.trainer.run(task, None)


def test_a_newer_job_cannot_swap_its_program(paused):
    work = paused.training.model_copy(update={"version": 2}).encode()
    task = paused.task(0, 0, paused.released.checkpoint)
    with pytest.raises(TaskError, match="does not name"):
        Trainer(work, paused.store.read, "cpu").run(task, None)


def test_a_holdout_of_a_later_version_is_named(paused):
    stored = json.loads(paused.store.read(paused.upgrade.prepared.holdout))
    with pytest.raises(PeerError, match="version 3 and this Tensorbid reads up to 2"):
        Holdout.decode(json.dumps(stored | {"version": 3}))


def test_the_first_releases_own_results_are_not_replayed(paused):
    with pytest.raises(InputError, match="the first release computed them"):
        replay_output(paused.place / "training" / "out", paused.place / "training")
