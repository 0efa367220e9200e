"""The training job that the first release paused goes on, with programs made from its graphs."""

import json
import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from torch.nn import functional as F

from market.base.errors import InputError, PeerError, TaskError
from market.compute.program.encoding import decode_program, encode_program
from market.compute.program.primitives import Node, Program, View
from market.compute.program.tensors import unpack
from market.compute.training.checkpoint import merge
from market.compute.training.holdout import Holdout
from market.compute.training.plan import Coding, Training, UpgradedPlan, merge_step
from market.compute.training.programs import LOSS
from market.compute.training.trainer import Trainer
from market.protocol.messages import FRESH_STATE
from market.protocol.screens import MAX_HARM
from market.protocol.task import UPGRADE
from node.blobs.job_blobs import JobBlobs
from node.blobs.store import BlobStore
from node.poster.models.released import upgrade_job
from node.poster.output.replay import replay_output
from node.poster.records.folder import JobFolder
from node.poster.training.run import TrainingPlan
from node.runtime.job_computer import JobComputer
from node.system.home import Home
from node.worker.client import open_worker
from tests.frozen.record import STORED
from tests.parties import named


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
        update, *_ = paused.trainer.run(paused.task(0, shard, paused.released.checkpoint), None)
        assert paused.trainer.distance(update, paused.store.read(contribution.output)) < 1e-3


def test_it_goes_on_within_its_signed_limits_and_then_scores_and_exports(paused):
    store, trainer, states = paused.store, paused.trainer, [None, None]
    checkpoint = paused_at = paused.rounds[-1].recipe.target
    for index in range(len(paused.rounds), len(paused.rounds) + 40):
        tasks = [paused.task(index, shard, checkpoint) for shard in (0, 1)]
        updates, states, _ = zip(*map(trainer.run, tasks, states), strict=True)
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


async def test_a_program_that_costs_far_more_than_the_signed_effort_is_refused(paused):
    posting = SimpleNamespace(spec=paused.spec, terms=SimpleNamespace(poster="poster"))
    task = paused.task(0, 0, paused.released.checkpoint)
    async with open_worker(paused.place / "worker") as worker:
        blobs = JobBlobs(named("job"), posting, paused.store, None, None, None)
        computer = JobComputer(blobs, worker)
        output, *_ = await computer.run(worker, task, FRESH_STATE, (), "data")
        assert paused.store.read(output) == paused.trainer.run(task, None)[0]
        program = decode_program(b"".join(map(paused.store.read, paused.upgrade.pieces)))
        weight = View(program.nodes.index(program.inputs["model.weight"]), (10**9,), (0,))
        nodes = (*program.nodes, Node("max", "float32", 1, (weight,), (0,)))
        costly = Program(nodes, program.outputs | {LOSS: View(len(program.nodes), (), ())})
        blob, size = encode_program(costly), paused.spec.max_blob_bytes
        pieces = [paused.store.write(blob[at : at + size]) for at in range(0, len(blob), size)]
        plan = UpgradedPlan(paused.training, tuple(pieces))
        task = plan.task(0, 0, paused.released.checkpoint, None, plan.rounds[0])
        with pytest.raises(TaskError, match=f"operations, not {paused.spec.effort}"):
            await computer.run(worker, task, FRESH_STATE, (), "data")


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
    work = paused.training.model_copy(update={"version": 2, "compression": Coding()}).encode()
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
