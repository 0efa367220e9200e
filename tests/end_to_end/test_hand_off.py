"""A verifier runs a job for a poster that is away, and may vanish or lie."""

import json
import shutil
from contextlib import contextmanager

import pytest
import tomli_w

from ledger.keys import load_key, new_key
from market.base.errors import PeerError
from market.protocol.coordinator_wire import HAND_OVER, STOP, Handover, HeldResults, JobName
from market.protocol.lease import Contribution, Delivery, LeaseState
from market.protocol.signing import sign
from market.protocol.training_rounds import Round
from market.settings.reading import read_settings
from node.blobs.store import BlobStore
from node.coordinator.held_job import HeldJob
from node.net.overlay import open_visit
from node.operator.config import NodeFiles
from node.poster.batch.plan import Finished
from node.poster.handoff.checking import JournalChecker
from node.poster.output.verify import verify_any
from node.poster.records.folder import JobFolder
from node.system.waiting import run_trio
from node.testnet.genesis import Size
from tensorbid import Client
from tests.batches import ECHO, outputs_in, write_batch
from tests.commands import processes_under
from tests.end_to_end.overfitting import write_overfitting
from tests.markets import QUICK, SHORT_TASK_SECONDS, open_market, write_job
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
COORDINATOR = "verifier-3"
MINERS = ("miner-1", "miner-2")
ENDLESS = 3000


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Only the third verifier has the disk for a job."""
    settings = {f"verifier-{n}": {"coordinator": {"disk": 1}} for n in (1, 2)}
    timing = QUICK.model_copy(update={"task": SHORT_TASK_SECONDS})
    root = tmp_path_factory.mktemp("hand-off")
    with open_market(root, Size(miners=2, verifiers=3), timing, settings=settings) as market:
        yield market


@pytest.fixture
def market(network):
    for member in network.testnet.files.read().members:
        network.start(member.name)
    network.testnet.wait_until_ready()
    return network


def files_of(market, name):
    return NodeFiles.load(market.testnet.files.config(name))


def miner_key(market, address):
    name = next(name for name in MINERS if market.member(name).address == address)
    return load_key(files_of(market, name).keystore)


def held_job(market, job):
    return HeldJob(files_of(market, COORDINATOR).data / "coordinator" / "jobs" / job)


def hand_off(market, path):
    """Return the poster's folder and the coordinator's."""
    out = path.parent / "out"
    summary = market.terminal.json("job", "submit", path, "--yes", "--hand-off", "--out", out)
    assert summary["coordinator"] == market.member(COORDINATOR).address
    return JobFolder.find(market.home, summary["job"]), held_job(market, summary["job"])


def assert_settled(market, funds, summary):
    budget, paid, fees, refunded = (int(summary[k]) for k in ("budget", "paid", "fees", "refunded"))
    assert budget == paid + fees + refunded
    assert market.funds == funds - paid - fees
    assert market.view.escrow(summary["job"]) == 0


def forged(market, held, contribution, output):
    """Return a result that its miner has signed, and has shown to no verifier."""
    result, domain = contribution.delivery.result, market.poster.network.domain
    message = result.message.model_copy(update={"output": BlobStore(held.outputs).write(output)})
    signed = sign(message, miner_key(market, result.signer(domain)), domain)
    delivery = contribution.delivery.model_copy(update={"result": signed})
    return contribution.model_copy(update={"delivery": delivery})


def check_poisoned(market, folder, merged):
    """Check a round whose miner honestly carried on from a state that is outside the journal."""
    (lease,), domain = market.leases(folder), market.poster.network.domain
    (true,) = merged.contributions
    order = true.delivery.order
    assignment = order.assignment.message.model_copy(update={"state": true.output})
    order = order.model_copy(update={"assignment": sign(assignment, folder.custody.key(), domain)})
    result = true.delivery.result.message.model_copy(
        update={"assignment": assignment.digest(domain)}
    )
    delivery = Delivery(
        order=order, result=sign(result, miner_key(market, lease.bid.miner), domain)
    )
    line = merged.model_copy(update={"contributions": (Contribution(delivery=delivery, units=1),)})
    others = {lease.id: [HeldResults(units={result.digest(domain): 1})]}
    return JournalChecker(folder, {lease.id: lease}, others).check([line])


@contextmanager
def stopped_after(held, rounds):
    """Keep the job from ending while the test acts."""
    wait_for(lambda: held.folder.journal_text().count(b"\n") >= rounds)
    runner = next(p for p in processes_under(held.path) if "node.coordinator.runner" in p.cmdline())
    runner.suspend()
    try:
        yield
    finally:
        runner.resume()


def ask(market, key, method, request):
    async def call():
        async with open_visit(key, market.poster.network) as overlay:
            contact = overlay.peers.verifiers[market.member(COORDINATOR).address]
            return await overlay.peers.call(contact, method, request)

    return run_trio(call)


@contextmanager
def lying(held, kind, change):
    true = held.folder.journal(kind)
    held.folder.write_journal(change(list(true)))
    yield
    held.folder.write_journal(true)


def test_a_job_loses_a_miner_and_its_coordinator_restarts_while_its_poster_is_away(
    market, tmp_path
):
    funds, tensorbid, steps = market.funds, market.terminal, 24
    path = write_job(tmp_path, steps=steps)
    quote = tensorbid.json("job", "check", path, "--hand-off")
    folder, held = hand_off(market, path)
    job, record = folder.path.name, folder.record()
    assert record.terms.budget == record.max_cost == funds - market.funds
    assert int(quote["coordinator_fee"]) == 2 * steps * record.hand_off.fee > 0
    assert not processes_under(folder.path)
    assert not processes_under(tmp_path)

    with stopped_after(held, 2):
        market.kill(lost := next(name for name in MINERS if market.leases(folder, name)))
    with stopped_after(held, len(held.folder.rounds()) + 3):
        market.kill(COORDINATOR)
    wait_for(lambda: not held.folder.is_running())
    assert not held.folder.progress().state.is_over
    market.start(COORDINATOR)
    wait_for(lambda: held.taken().kept_until, 120)

    status = tensorbid.run("job", "watch", job, "--json")
    assert (json.loads(status.stdout)["rounds_done"], "job fetch" in status.stderr) == (steps, True)
    assert not (tmp_path / "out").exists()
    summary = tensorbid.json("job", "fetch", job)
    assert (summary["state"], summary["metrics"]["accuracy"] > 0.5) == ("done", True)
    verified = tensorbid.json("job", "verify", tmp_path / "out")
    assert (verified["rounds"], market.member(lost).address in verified["updates"]) == (steps, True)
    assert_settled(market, funds, summary)

    receipt, leases = tensorbid.json("job", "receipt", job), market.leases(folder)
    fee, coordinator = record.hand_off.fee, record.hand_off.coordinator
    assert {lease.state for lease in leases} == {LeaseState.FINISHED}
    assert receipt["poster"] == market.poster.key.address
    fees = {
        (p["lease"], int(p["amount"])) for p in receipt["payments"] if p["account"] == coordinator
    }
    assert {(lease.id, lease.sound * fee) for lease in leases if lease.sound} <= fees
    assert not held.path.exists()
    assert tensorbid.json("job", "fetch", job)["model"] == summary["model"]


def test_a_false_record_is_refused_and_the_money_comes_back(market, tmp_path):
    funds, tensorbid = market.funds, market.terminal
    folder, held = hand_off(market, write_job(tmp_path, shards=1, steps=3))
    wait_for(lambda: held.taken().kept_until)

    def other_weights(rounds):
        recipe = rounds[-1].recipe.model_copy(update={"target": rounds[0].recipe.target})
        return [*rounds[:-1], rounds[-1].model_copy(update={"recipe": recipe})]

    def other_update(rounds):
        update = BlobStore(held.outputs).read(rounds[0].contributions[0].output)
        false = forged(market, held, rounds[1].contributions[0], update)
        return [rounds[0], rounds[1].model_copy(update={"contributions": (false,)}), rounds[2]]

    for change, fault in (
        (other_weights, "line 3 of its journal, merging the updates gives other weights"),
        (other_update, "line 2 of its journal, the other verifiers never received"),
    ):
        with lying(held, Round, change):
            assert fault in tensorbid.error("job", "fetch", folder.path.name, code=1)
        assert not (tmp_path / "out").exists()
    status = tensorbid.json("job", "status", folder.path.name)
    assert status["state"] == "paused"
    assert "no earlier round left" in check_poisoned(market, folder, held.folder.rounds()[0]).fault
    assert_settled(market, funds, status)
    assert tensorbid.json("job", "fetch", folder.path.name)["state"] == "done"


def test_a_job_stops_early_and_its_poster_chooses_the_checkpoint_by_its_own_scores(
    market, tmp_path
):
    funds, tensorbid = market.funds, market.terminal
    folder, held = hand_off(market, write_overfitting(tmp_path, shards=1, patience=2))
    wait_for(lambda: held.taken().kept_until)
    told = held.folder.progress()
    best = min(told.curve[1:], key=lambda score: score.glance.loss)
    flattered = told.curve[-1].model_copy(update={"metrics": {"loss": 0}, "is_kept": True})
    held.folder.write_progress(told.model_copy(update={"curve": (*told.curve[:-1], flattered)}))
    assert tensorbid.json("job", "status", folder.path.name)["train_loss"] == told.trained.loss

    summary = tensorbid.json("job", "fetch", folder.path.name)
    assert (summary["state"], summary["error"]) == ("done", None)
    assert best.round == summary["kept_round"] < summary["rounds_done"] < summary["rounds"]
    assert summary["metrics"]["loss"] == best.glance.loss
    assert verify_any(tmp_path / "out").kept_round == best.round
    assert_settled(market, funds, summary)


def test_a_coordinator_cannot_call_a_job_done_by_stopping_for_no_reason(market, tmp_path):
    folder, held = hand_off(market, write_job(tmp_path, shards=1, steps=3, patience=2))
    wait_for(lambda: held.taken().kept_until)
    held.folder.write_journal(held.folder.rounds()[:2])
    held.folder.write_progress(held.folder.progress().model_copy(update={"rounds_done": 2}))
    fetched = market.terminal.run("job", "fetch", folder.path.name, "--json", code=1)
    summary = json.loads(fetched.stdout)
    assert (summary["state"], "have not borne out" in summary["error"]) == ("failed", True)


def test_a_batch_job_keeps_its_names_and_a_false_output_is_refused(market, tmp_path):
    (tmp_path / "echo.wat").write_text(ECHO)
    good = {f"secret/{number}": b"x" * number for number in range(6)}
    client, funds, out = Client(home=market.home.root), market.funds, tmp_path / "out"
    with pytest.warns(UserWarning, match="failed"):
        job = client.map(
            tmp_path / "echo.wat", good | {"bad": b"!no"}, budget=1, out=out, hand_off=True
        )
    held = held_job(market, job.id)
    wait_for(lambda: held.taken().kept_until)
    assert not any(b"secret/" in p.read_bytes() for p in held.path.rglob("*") if p.is_file())

    def swapped(lines):
        return [line.model_copy(update={"group": (line.group + 1) % 2}) for line in lines]

    def invented(lines):
        other = next(line for line in lines if line.group != lines[-1].group)
        output = BlobStore(held.outputs).read(other.contribution.output)
        false = forged(market, held, lines[-1].contribution, output)
        return [*lines[:-1], lines[-1].model_copy(update={"contribution": false})]

    def unfinished(lines):
        return [line for line in lines if line.group]

    lies = {swapped: "another input's", invented: "never received", unfinished: "bears out only"}
    for change, fault in lies.items():
        with lying(held, Finished, change):
            assert fault in market.terminal.error("job", "fetch", job.id, code=1)
        assert not out.exists()
    market.terminal.run("job", "fetch", job.id)
    outputs = job.wait(timeout=60)
    assert (outputs_in(out), outputs.failures["bad"].exit_code) == (good, 3)
    assert verify_any(out).inputs_done == 7
    assert_settled(market, funds, market.terminal.json("job", "status", job.id))


def test_a_job_resumes_from_its_last_checkpoint_when_its_coordinator_vanishes(market, tmp_path):
    funds, tensorbid, steps = market.funds, market.terminal, 20
    folder, held = hand_off(market, write_job(tmp_path, shards=1, steps=steps))
    job = Client(home=market.home.root).job(folder.path.name)
    with stopped_after(held, 2):
        assert job.status().state in ("open", "running")
    copied = folder.custody.journal().count(b"\n")
    with stopped_after(held, copied + 3):
        market.kill(COORDINATOR)
    wait_for(lambda: not held.folder.is_running())
    done = held.folder.rounds()
    assert 2 <= copied < len(done) - 2 < steps - 2

    status = tensorbid.run("job", "status", job.id, "--json")
    assert json.loads(status.stdout)["state"] == "paused"
    assert "does not answer" in status.stderr
    summary = tensorbid.json("job", "resume", job.id)
    assert (summary["state"], verify_any(tmp_path / "out").rounds) == ("done", steps)
    # The other verifiers had what was not copied. Only the round in hand and the last are redone.
    kept = [merged.contributions for merged in done[:-1]]
    assert [merged.contributions for merged in folder.rounds()[: len(kept)]] == kept
    assert sum(lease.sound for lease in market.leases(folder)) <= steps + 2
    assert not market.view.is_coordinated(job.id)
    assert_settled(market, funds, summary)

    market.start(COORDINATOR)
    assert "taken the job back" in wait_for(lambda: held.taken().trouble)


def test_a_running_job_is_left_alone_until_it_is_cancelled(market, tmp_path):
    funds, tensorbid = market.funds, market.terminal
    folder, held = hand_off(market, write_job(tmp_path, shards=1, steps=ENDLESS))
    job = Client(home=market.home.root).job(folder.path.name)
    wait_for(held.folder.rounds)
    assert "still running" in tensorbid.error("job", "fetch", job.id, code=1)
    assert "--take-over" in tensorbid.error("job", "resume", job.id, code=2)
    record, stranger = folder.record(), new_key()
    with pytest.raises(PeerError):
        ask(market, stranger, STOP, JobName(job=job.id))
    terms = record.terms.model_copy(update={"poster": stranger.address})
    blobs = {"plan": job.id, "blobs": job.id, "disk": 1, "units": 1}
    unfunded = Handover(terms=terms, spec=record.spec, key=stranger.key.to_0x_hex(), **blobs)
    with pytest.raises(PeerError, match="the chain does not show"):
        ask(market, stranger, HAND_OVER, unfunded)
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.1)
    status = job.cancel()
    assert (status.state, verify_any(tmp_path / "out").rounds) == ("cancelled", status.rounds_done)
    assert not held.path.exists()
    assert_settled(market, funds, tensorbid.json("job", "status", job.id))


def test_the_wallet_alone_takes_the_money_back_from_a_coordinator_that_is_gone(market, tmp_path):
    funds, tensorbid = market.funds, market.terminal
    folder, held = hand_off(market, write_job(tmp_path, shards=1, steps=ENDLESS))
    wait_for(held.folder.rounds)
    market.kill(COORDINATOR)
    shutil.rmtree(folder.path)
    listed = {each["job"]: each["name"] for each in tensorbid.json("job", "list")}
    assert listed[folder.path.name] == "(no record)"
    summary = tensorbid.json("job", "cancel", folder.path.name)
    assert (summary["state"], int(summary["refunded"]) > 0) == ("cancelled", True)

    path = write_batch(tmp_path / "batch", {"a": b"a"})
    refusal = tensorbid.error("job", "submit", path, "--yes", "--hand-off", code=1)
    assert (refusal.count("of disk"), refusal.count("does not answer")) == (2, 1)

    config = market.testnet.files.config(COORDINATOR)
    config.write_text(tomli_w.dumps(read_settings(config) | {"coordinator": {"keep": "1s"}}))
    market.start(COORDINATOR)
    wait_for(lambda: not held.path.exists())
    market.kill(COORDINATOR)
    config.write_text(tomli_w.dumps(read_settings(config) | {"coordinator": {}}))
    assert_settled(market, funds, summary)
