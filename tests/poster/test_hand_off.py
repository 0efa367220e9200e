"""A hand-off before any money moves, and what each side makes of the other's files."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from market.base.errors import InputError, PeerError
from market.protocol.coordinator_wire import Handover
from market.protocol.messages import HandOff, new_salt
from market.settings.request import Request
from node.blobs.store import BlobStore
from node.coordinator.held_job import HeldJob, Taken
from node.coordinator.runner import file_held_job
from node.poster.batch.plan import BatchPlan
from node.poster.handoff.claims import believable
from node.poster.handoff.giving import validate_network
from node.poster.hiring.quote import Durations
from node.poster.records.custody import job_key
from node.poster.records.folder import Failure, Glance, JobState, Progress, Score, Trained
from node.poster.submit.draft import draft_job, file_job
from node.system.home import Home
from tests.batches import write_batch
from tests.miner.stage import configured, staged
from tests.parties import NETWORK, POSTER, STRANGER, VERIFIER
from tests.poster.test_quote import listed, quote


@pytest.fixture(scope="module")
def filed(tmp_path_factory):
    """A handed-off batch job's folder, and its costs with and without a coordinator."""
    root = tmp_path_factory.mktemp("hand-off")
    home, path = Home(root / "home"), write_batch(root, {"a": b"a", "b": b"b", "c": b"c"})
    view = SimpleNamespace(chain=SimpleNamespace(now=lambda: int(time.time())))
    wallet = SimpleNamespace(network=NETWORK, key=POSTER, view=view)
    with draft_job(home, Request.load(path).job) as draft:
        handed = replace(draft, hands_off=True)
        own, costs = draft.terms(NETWORK, POSTER.address, 0), draft.costs(NETWORK)
        extra = handed.costs(NETWORK).fees - costs.fees
        folder = file_job(home, handed, wallet, "test", coordinator=VERIFIER.address)
    return SimpleNamespace(folder=folder, record=folder.record(), own=own, extra=extra)


def test_a_key_for_the_job_alone_posts_it_and_no_more_than_its_max_cost_is_escrowed(filed):
    record, terms = filed.record, filed.record.terms
    assert terms.poster == job_key(POSTER, terms.salt).address == filed.folder.custody.key().address
    assert terms.poster not in (POSTER.address, job_key(POSTER, new_salt()).address)
    assert (record.payer, record.hand_off.fee) == (POSTER.address, filed.extra)
    assert (terms.fee, terms.budget) == (filed.own.fee, record.max_cost)
    assert terms.budget < filed.own.budget
    assert filed.folder.current_progress().state is JobState.PAUSED


def test_a_coordinator_writes_its_own_record_and_refuses_a_plan_that_does_not_fit(filed, tmp_path):
    def file(plan, units=filed.record.units):
        held, record = HeldJob(tmp_path / filed.record.id), filed.record
        stated = BlobStore(held.folder.blobs).write(plan.encode())
        blobs = {"key": stated, "plan": stated, "blobs": stated, "disk": 1, "units": units}
        request = Handover(terms=record.terms, spec=record.spec, **blobs)
        file_held_job(held, Taken(request=request, agreed=record.hand_off), NETWORK)
        return held.folder

    plan = filed.folder.plan(BatchPlan)
    stored = file(plan)
    assert stored.plan(BatchPlan).names == ("0", "1", "2")
    assert stored.record().out == str(stored.path / "out")
    with pytest.raises(PeerError, match="does not fit"):
        file(plan.model_copy(update={"groups": plan.groups[1:]}))
    with pytest.raises(PeerError, match="does not fit"):
        file(plan, units=100 * filed.record.units)


def test_a_coordinators_progress_brings_no_path_and_no_control_character(filed):
    failures = (
        Failure(input=i, exit_code=1, reason="\x1b[2J", stderr="") for i in ("1", "7", "..")
    )
    scores = ({"loss": 1.0}, {"loss": 1e300}, {"\x1b": 1.0, "loss": 1.0}, {})
    own = {"glance": Glance(checkpoint=new_salt(), loss=0), "is_kept": True}
    told = Progress(
        trained=Trained(step=1, loss=1e300, lr=1, seconds=1),
        error="\x1b[2J",
        model="/elsewhere",
        inputs_done=99,
        gas={"any": 1},
        failures=tuple(failures),
        curve=tuple(Score(round=0, step=0, metrics=metrics, **own) for metrics in scores),
    )
    kept = believable(told.encode().decode(), filed.folder)
    assert (kept.error, kept.model, kept.inputs_done, kept.gas) == (" [2J", None, 3, {})
    assert [(each.input, each.reason) for each in kept.failures] == [("b", " [2J")]
    assert (kept.curve, kept.trained) == ((Score(round=0, step=0, metrics={"loss": 1.0}),), None)
    assert believable("{", filed.folder) == Progress()


def test_the_quote_suggests_it_for_a_long_job_where_it_can_be_had():
    def suggests(quoted):
        return any("With --hand-off a verifier runs it" in note for note in quoted.notes())

    short, private = quote(listed()), NETWORK.model_copy(update={"members": [POSTER.address]})
    long = replace(short, durations=Durations(shard=3600, overhead=5, local=10**6))
    assert suggests(long)
    assert not any(
        map(suggests, (short, replace(long, hands_off=True), replace(long, tariff=private)))
    )
    with pytest.raises(InputError, match="members"):
        validate_network(private)


def test_only_a_verifier_offers_it():
    offer = configured(role="verifier", wallet=None, coordinator={"keep": "2d", "disk": "1GiB"})
    assert (offer.coordinator.keep, offer.coordinator.disk) == (2 * 86_400, 1 << 30)
    with pytest.raises(InputError, match="only a verifier"):
        configured(coordinator={})


async def test_a_jobs_own_key_does_not_get_a_blocked_poster_past_a_miner():
    async with staged(blocked_posters=STRANGER.address) as stage:
        for sponsor, is_taken in ((POSTER.address, True), (STRANGER.address, False)):
            job = new_salt()
            stage.hand_offs[job] = HandOff(job=job, sponsor=sponsor, coordinator=sponsor, fee=1)
            assert bool(await stage.offer(job)) == is_taken
