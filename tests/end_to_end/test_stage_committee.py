"""Several stages before two of three verifiers, with miners and callers that cheat."""

import math

import pytest
import torch

from market.protocol.lease import LeaseState
from node.blobs.call_log import log_path
from node.poster.stages import live_lease
from node.poster.stages.live_lease import LiveLease
from node.testnet.genesis import Size
from tensorbid.distributed import FalseWorkError
from tests import markets
from tests.compute.stages.models import assert_same_weights, rows, skip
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


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    def start_member(testnet, name):
        cheat = ["-m", "tests.end_to_end.stage_cheats", str(testnet.files.config(name))]
        testnet.start_member(name, cheat if name == "cheater-1" else None)

    size = Size(miners=2, verifiers=3, cheaters=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(markets, "start_member", start_member)
        with markets.open_market(tmp_path_factory.mktemp("stages"), size) as market:
            yield market


@pytest.fixture
def distribute(market, monkeypatch):
    monkeypatch.setattr(live_lease, "MAX_RUN_CALLS", 1)
    with distributing(market, monkeypatch, ["miner-1", "miner-2"]) as distribute:
        yield distribute


def cheats_lease(market, model):
    settle(market, model)
    return leases(market, model.job, "cheater-1")[0]


def test_honest_stages_are_paid_in_full_whatever_their_caller_shows_the_committee(
    market, distribute, monkeypatch
):
    async def keeping(live, pending, reply):
        if live.has_open_task:
            attested[live.lease], store = live._attested, live._context.blobs.store
            store.write(log_path(store, live.lease).read_bytes())
        return await accept(live, pending, reply)

    # It shows a true attestation for some calls of a task that was sealed with more.
    attested, accept = {}, LiveLease.accept
    monkeypatch.setattr(live_lease, "MAX_RUN_CALLS", 3)
    monkeypatch.setattr(live_lease, "_EARLY_TASKS", 1)
    monkeypatch.setattr(live_lease, "RUN_SECONDS", 60)
    monkeypatch.setattr(LiveLease, "accept", keeping)
    monkeypatch.setattr(LiveLease, "evidence", property(lambda live: (attested[live.lease],)))
    local = unhired(skip(), training=True, micro_batches=2)
    with counted() as answered:
        model = distribute(skip(), training=True, micro_batches=2)
        train_both(model, local, range(2))
        assert_same_weights(model, local, 0)
        assert_all_paid(market, settle(market, model), answered, model.summary)
    assert not model.false_calls
    for lease in leases(market, model.job):
        audits = [market.node(f"verifier-{n}").books.audits(lease.id) for n in (1, 2, 3)]
        heard = attested[lease.id].result.message.assignment
        assert sum(any(a.assignment == heard and a.agrees for a in each) for each in audits) >= 2


def test_a_stage_that_zeroes_its_weights_once_is_slashed_and_they_are_never_saved(
    market, distribute, tmp_path
):
    model = distribute(skip(), script="zeroes_its_weights", training=True)
    step = trainer(model)

    def train_and_save():
        for seed in range(2):
            step(seed)
        model.save_pretrained(tmp_path)

    with pytest.raises(FalseWorkError, match=market.member("cheater-1").address):
        train_and_save()
    assert not list(tmp_path.iterdir())
    assert cheats_lease(market, model).state == LeaseState.SLASHED


@pytest.mark.parametrize("script", ["seals_the_truth", "seals_the_truth_and_leaves"])
def test_false_replies_cost_the_bond_though_the_verifiers_got_the_true_ones(
    market, distribute, script
):
    local, (x, _) = unhired(skip()), rows()
    model = distribute(skip(), script=script)
    for _ in range(TURN):
        assert torch.equal(model(x), local(x))
    # A true reply is reported too, as unchecked, if the lease ends before its audit does.
    model._passes.client.pipeline.wait_for_audits()
    assert not torch.equal(model(x), local(x))
    lease = cheats_lease(market, model)
    assert (lease.state, lease.sound > 0) == (LeaseState.SLASHED, True)
    assert [found.calls for found in model.false_calls] == [(f"forward {TURN + 1}",)]


def test_a_cheat_that_has_its_lease_closed_before_its_caller_seals_is_slashed(
    market, distribute, monkeypatch
):
    def seal_at(live):
        return math.inf if len(live.driver.worklog) == TURN else usual(live)

    usual = LiveLease.seal_at.fget
    monkeypatch.setattr(LiveLease, "seal_at", property(seal_at))
    model, (x, _) = distribute(skip().eval(), script="leaves_first"), rows()
    for _ in range(TURN + 1):
        model(x)
    wait_for(lambda: not leases(market, model.job, "cheater-1")[0].is_open)
    assert cheats_lease(market, model).state == LeaseState.SLASHED


@pytest.mark.parametrize("script", ["attests_the_truth", "blames_the_call"])
def test_a_reply_or_a_refusal_on_a_miners_word_alone_never_reaches_the_caller(
    market, distribute, script
):
    local, (x, _) = unhired(skip()), rows()
    model = distribute(skip(), script=script)
    for _ in range(TURN + 1):
        assert torch.equal(model(x), local(x))
    assert len(settle(market, model)) == 3
    assert not model.false_calls
