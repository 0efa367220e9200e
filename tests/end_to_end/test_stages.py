"""A model's stages on real miners: what they are paid, and what their faults change."""

import subprocess
import sys

import pytest
import torch

from market.base.errors import InputError, TaskError
from market.protocol.lease import LeaseState
from node.poster.stages import live_lease, shard_queue
from node.poster.stages.interface import BudgetSpentError
from tensorbid.distributed import FalseWorkError
from tests.commands import ROOT, processes_under
from tests.compute.stages.models import (
    assert_same_weights,
    language_model,
    rows,
    skip,
)
from tests.end_to_end.hired_stages import (
    assert_all_paid,
    distributing,
    leases,
    settle,
    train_both,
    trainer,
    unhired,
)
from tests.end_to_end.stages import counted
from tests.scripted import TURN
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
MINERS = [f"miner-{number}" for number in range(1, 5)]


@pytest.fixture
def answered():
    with counted() as units:
        yield units


@pytest.fixture
def distribute(market, monkeypatch):
    with distributing(market, monkeypatch, MINERS[:3]) as distribute:
        yield distribute


def working(market, model):
    return [
        name for name in MINERS if any(each.is_open for each in leases(market, model.job, name))
    ]


def test_training_outlives_a_worker_and_a_miner_and_pays_for_every_call(
    market, distribute, answered, monkeypatch
):
    def kill_worker():
        for worker in market.member(working(market, model)[0]).process.find().children():
            worker.kill()

    def kill_miner():
        market.kill(victim := working(market, model)[0])
        restarts.append(victim)

    local, restarts = unhired(skip(), training=True, micro_batches=2), []
    model = distribute(skip(), training=True, micro_batches=2, budget="1")
    ours, theirs = trainer(model), trainer(local)
    monkeypatch.setattr(live_lease, "SNAPSHOT_SECONDS", 0)
    for seed in range(12):
        # One step's tensors are too large for a message.
        count = 40_000 if seed == 8 else 8
        ours(seed, {3: kill_worker, 9: kill_miner}.get(seed, lambda: None), count)
        theirs(seed, count=count)
        if seed == 5:
            monkeypatch.setattr(live_lease, "RUN_SECONDS", 3600)
            with pytest.raises(TaskError, match="of another format"):
                model._passes.client.pipeline.call(0, b"junk", 1).result()
        if restarts:
            market.start(restarts.pop())
    assert_same_weights(model, local, 0)
    closed = settle(market, model)
    assert (len(closed), model.false_calls, model.summary.state) == (3, [], "done")
    assert_all_paid(market, closed, answered, model.summary)


def test_generation_outlives_a_miner_and_goes_on_with_both_stages_on_the_other(market, distribute):
    def kill_midway(ids, scores):
        if ids.shape[1] == 10:
            market.kill(working(market, model)[0])
        return scores

    local, prompt = language_model().eval(), torch.tensor([[5, 9, 2]])
    model, options = distribute(local, MINERS[:2]), {"min_new_tokens": 16, "max_new_tokens": 16}
    found = model.generate(prompt, logits_processor=[kill_midway], **options)
    assert found.tolist() == local.generate(prompt, **options).tolist()
    for name in MINERS:
        market.start(name)
    closed = settle(market, model).values()
    assert [(each.state, each.sound > 0) for each in closed] == [(LeaseState.FINISHED, True)] * 3
    assert not model.false_calls


def test_a_stage_that_only_returns_noise_is_slashed_before_anyone_sees_it(market, distribute):
    model, (x, _) = distribute(skip(), script="noise"), rows()
    assert torch.equal(model(x), unhired(skip())(x))
    settle(market, model)
    assert [each.state for each in leases(market, model.job, "cheater-1")] == [LeaseState.SLASHED]
    assert not model.false_calls


def test_later_noise_is_slashed_and_the_caller_is_told_which_calls_had_it(
    market, distribute, monkeypatch
):
    def call():
        try:
            is_true.append(torch.equal(model(x), expected))
        except FalseWorkError as error:
            return error.found

    monkeypatch.setattr(live_lease, "MAX_RUN_CALLS", 1)
    monkeypatch.setattr(live_lease, "SNAPSHOT_SECONDS", 0)
    (x, _), is_true = rows(), []
    model, expected = distribute(skip(), script="late", coverage=1), unhired(skip())(x)
    (found,) = wait_for(call)
    assert found.miner == market.member("cheater-1").address
    false = tuple(f"forward {number}" for number, each in enumerate(is_true, 1) if not each)
    assert (found.calls, false[0]) == (false, f"forward {TURN + 1}")
    assert torch.equal(model(x), expected)
    settle(market, model)
    (lease,) = leases(market, model.job, "cheater-1")
    assert (lease.state, lease.sound > 0) == (LeaseState.SLASHED, True)


def test_leases_are_renewed_unseen_and_end_while_the_caller_is_idle(
    market, distribute, answered, monkeypatch
):
    def files(name):
        return len(list(market.testnet.files.config(name).parent.glob(f"*/*/{model.job}/*")))

    monkeypatch.setattr(live_lease, "LEASE_BYTES", 8 * 4096)
    monkeypatch.setattr(live_lease, "MAX_RUN_CALLS", 1)
    local = unhired(skip(), training=True)
    model = distribute(skip(), miners=MINERS[:2], training=True)
    ours, theirs = trainer(model), trainer(local)
    for seed in range(12):
        ours(seed)
    # Each task is two files at its miner, and one or more at the verifier.
    assert len(leases(market, model.job)) >= 8
    wait_for(lambda: files("miner-1") < 35 and files("verifier-1") < 60)
    with monkeypatch.context() as idling:
        idling.setattr(shard_queue, "IDLE_TASKS", 0.02)
        ours(12)
        wait_for(lambda: not working(market, model))
    wait_for(lambda: not files("miner-1") and not files("verifier-1"))
    ours(13)
    for seed in range(14):
        theirs(seed)
    assert_same_weights(model, local, 0)
    assert_all_paid(market, settle(market, model), answered, model.summary)


def test_a_spent_budget_is_a_named_error_and_the_trained_weights_are_kept(
    market, distribute, answered
):
    poor = distribute(skip(), stages=1, training=True, budget="0.004")
    with pytest.raises(InputError, match="too small"):  # It could not reserve a lease's rent.
        train_both(poor, unhired(skip(), stages=1, training=True), [0])
    model = distribute(skip(), stages=1, training=True, budget="0.012")
    with pytest.raises(BudgetSpentError, match=r"budget of 0\.012 TBID"):
        train_both(model, local := unhired(skip(), stages=1, training=True), range(1000))
    assert_same_weights(model, local, 0)
    assert_all_paid(market, settle(market, model), answered, model.summary)
    # Another lease would reserve its closing fee and eight hours' rent, of as much each.
    assert model.summary.refunded < 10 * market.poster.network.closing_cost


@pytest.mark.parametrize(("ending", "state"), [("exit", "done"), ("hang", "cancelled")])
def test_a_caller_that_never_closes_pays_for_its_calls_and_gets_the_rest_back(
    market, ending, state
):
    def status():
        return market.terminal.json("job", "status", job)

    funds = market.funds
    command = [sys.executable, "-P", "-m", "tests.end_to_end.caller", market.home.root, ending]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as caller:
        try:
            job, units = caller.stdout.readline().split()
            if ending == "hang":
                assert status()["state"] == "running"
            else:
                assert caller.wait(60) == 0
        finally:
            caller.kill()
    wait_for(lambda: not processes_under(market.home.jobs / job))
    summary = status()
    assert (summary["state"], sum(each.sound for each in leases(market, job))) == (
        state,
        int(units),
    )
    assert funds - market.funds == int(summary["paid"]) + int(summary["fees"])
