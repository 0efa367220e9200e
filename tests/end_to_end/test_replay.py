"""A poster replays a paid job's tasks from its output folder, and finds a false one."""

import shutil

import pytest
from eth_account import Account

from market.base.errors import InputError, TensorbidError
from market.compute.training.plan import Training
from market.protocol.messages import new_salt
from market.protocol.signing import sign
from market.settings.request import Request
from node.blobs.store import BlobStore
from node.poster.output.replay import replay_output
from node.poster.output.verify import open_history, verify_output
from node.poster.records.folder import JobFolder
from node.poster.records.sealing import seal_history
from node.poster.submit.draft import file_job
from node.poster.training import output
from node.poster.training.run import TrainingDraft, TrainingPlan
from node.system.home import Home
from node.testnet.demo import JOB_FILE
from tests.frozen.record import STORED
from tests.markets import write_job

pytestmark = pytest.mark.slow

MODEL = """
import torch
from torch import nn

def build():
    frozen = nn.Linear(64, {width}).requires_grad_(False)
    nn.init.constant_(frozen.bias, {bias})
    return nn.Sequential(frozen, nn.Dropout(), nn.Linear({width}, 10))
"""


def with_a_false_last_state(history, poster):
    """Return the record in which a miner signed another state than its last task leaves."""
    *earlier, last = history.rounds
    *others, contribution = last.contributions
    result = contribution.delivery.result.message.model_copy(update={"state": new_salt()})
    signed = sign(result, Account.create(), history.domain)
    delivery = contribution.delivery.model_copy(update={"result": signed})
    contributions = (*others, contribution.model_copy(update={"delivery": delivery}))
    rounds = (*earlier, last.model_copy(update={"contributions": contributions}))
    return seal_history(history.model_copy(update={"rounds": rounds}), poster)


def test_a_job_replays_and_what_differs_is_named(market, tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_LARGEST_COPIED", 0)
    job, out = write_job(tmp_path, steps=6, round_steps=2), tmp_path / "out"
    (model := tmp_path / "model.py").write_text(MODEL.format(width=8, bias=0))
    assert market.run(market.file(job)).state == "done"
    found = market.terminal.json("job", "verify", out, "--replay", job)
    assert (found["rounds"], found["replayed"], found["unreplayable"]) == (3, 6, 0)
    assert "2 of its 6 tasks were replayed" in str(replay_output(out, job, 0.3))

    def refusal(path, content, error=InputError):
        before = path.read_bytes()
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with pytest.raises(error) as caught:
            replay_output(out, job)
        path.write_bytes(before)
        return str(caught.value)

    digits = JOB_FILE.with_name("digits.csv")
    (fewer := tmp_path / "fewer.csv").write_text("".join(digits.open().readlines()[:-1]))
    assert "data does not give" in refusal(job, job.read_text().replace(str(digits), str(fewer)))
    assert "shards = 2" in refusal(job, job.read_text().replace("shards = 2", "shards = 3"))
    assert "'2.weight' has the shape (10, 8)" in refusal(model, MODEL.format(width=16, bias=0))
    assert "frozen weights are not" in refusal(model, MODEL.format(width=8, bias=1.5))
    assert "'exact 99'" in refusal(out / output.ARITHMETIC_FILE, "exact 99")

    record, history = out / "record" / "record.json", open_history(out)
    record.write_bytes(with_a_false_last_state(history, market.poster.key))
    assert verify_output(out).rounds == 3
    with pytest.raises(TensorbidError, match="for round 3, shard 2 is false"):
        replay_output(out, job)


def test_a_job_of_the_first_release_runs_on_todays_miners_and_replays(market, tmp_path):
    """The stored sample has no chain, so its short job is posted here again from its own blobs."""
    shutil.unpack_archive(STORED / "1.tar.xz", tmp_path)
    folders = {each.record().rounds: each for each in JobFolder.all(Home(tmp_path / "chain"))}
    prepared, store = folders[2].plan(TrainingPlan).prepared, BlobStore(folders[400].blobs)
    store.write((tmp_path / "training" / "out" / "record" / "blobs" / prepared.work).read_bytes())
    job, out = Request.load(tmp_path / "training").job, tmp_path / "again"
    job = job.model_copy(update={"audit": job.audit.model_copy(update={"coverage": 1})})
    draft = TrainingDraft(job, store, prepared, Training.decode(store.read(prepared.work)))
    summary = market.run(file_job(market.home, draft, market.poster, "old", lambda _: out))
    assert (summary.state, summary.compensation, "accuracy" in summary.metrics) == ("done", 0, True)
    assert replay_output(out, tmp_path / "training").replayed == 4
