"""What earlier versions stored still opens whole. `tests/frozen/record.py` made the samples."""

import json
import shutil

import pytest

from ledger.chain.transaction import Journal
from ledger.keys import load_key, stated_address
from ledger.private.logbook import Logbook
from market.compute.training.checkpoint import Checkpoint
from market.compute.training.plan import Training
from market.protocol.lease import Worklog
from market.settings.request import Request
from node.blobs.store import BlobStore
from node.coordinator.held_job import HeldJob
from node.net.memory import Memory
from node.operator.config import NodeFiles, load_network
from node.poster.output.replay import replay_output
from node.poster.output.verify import verify_any
from node.poster.records.folder import JobFolder
from node.poster.records.history import job_summary
from node.runtime.connection import open_books
from node.system.home import Home
from node.testnet.layout import TestnetFiles
from tests.commands import Terminal
from tests.frozen.record import STORED


@pytest.fixture(params=sorted(STORED.glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


def test_keystores_and_settings(stored):
    keystores = [*stored.rglob("wallet.json"), *stored.rglob("*.key.json")]
    assert len(keystores) >= 5
    for path in keystores:
        assert load_key(path).address == stated_address(path)
    roles = {NodeFiles.load(path).config.role for path in stored.rglob("node.toml")}
    assert roles == {"miner", "verifier"}
    networks = [load_network(Home(stored / name)) for name in ("chain", "member")]
    assert [network.has_chain for network in networks] == [True, False]
    assert Request.load(stored / "training" / "job.toml").job.train.steps == 2
    assert Request.load(stored / "batch" / "job.toml").job.task.wasm.name == "count.wat"
    assert len(TestnetFiles(Home(stored / "chain")).read().members) == 3


def test_jobs_report_as_they_did(stored):
    for name, summaries in json.loads((stored / "jobs.json").read_text()).items():
        for then in summaries:
            home = Home(stored / name)
            now = job_summary(home, JobFolder.find(home, then["job"])).model_dump(mode="json")
            assert {key: now[key] for key in then} == then


@pytest.mark.parametrize("job", ["training", "batch", "free"])
def test_signed_records_verify(stored, job):
    assert verify_any(stored / job / "out").job in (stored / "jobs.json").read_text()


def test_exact_work_from_an_earlier_day_replays(tmp_path):
    shutil.unpack_archive(STORED / "2.tar.xz", tmp_path)
    assert replay_output(tmp_path / "training" / "out", tmp_path / "training").replayed == 4


@pytest.mark.slow
def test_a_handed_off_job_a_reason_to_pause_and_a_predictor(tmp_path):
    shutil.unpack_archive(STORED / "2.tar.xz", tmp_path)
    folders = JobFolder.all(Home(tmp_path / "chain"))
    (folder,) = (each for each in folders if each.is_held)
    (taken,) = tmp_path.rglob("taken.json")
    held = HeldJob(taken.parent)
    assert held.taken().request.terms == folder.record().terms
    assert folder.custody.key().address == folder.record().terms.poster
    assert len(held.folder.rounds()) == 2
    assert sum(each.stop() is not None for each in folders) == 1
    trained, out = tmp_path / "training", ("--out", tmp_path / "predictions.csv")
    arguments = "job", "predict", trained / "out", trained / "table.csv", *out
    assert Terminal(tmp_path / "chain").json(*arguments)["examples"] == 60


def test_a_paused_job_has_its_checkpoint_and_its_miner_its_results(stored):
    home = Home(stored / "chain")
    (folder,) = (f for f in JobFolder.all(home) if not (f.progress().state.is_over or f.is_held))
    record, store = folder.record(), BlobStore(folder.blobs)
    layout = Training.decode(store.read(record.spec.work)).layout
    checkpoint = Checkpoint.decode(layout, store.read(folder.rounds()[-1].recipe.target))
    assert sorted(each.shape for each in checkpoint.tensors(layout).values()) == [(2,), (2, 2)]

    data = NodeFiles.load(TestnetFiles(home).config("verifier-1")).data
    books = open_books(data, record.network)
    logs = [Worklog(each, record.spec, record.network.domain) for each in books.open_leases()]
    for number, log in enumerate(logs):
        for delivery in books.deliveries(log.lease.id):
            logs[number].validate_delivery(delivery)
            logs[number] = logs[number].extended(delivery)
    assert [len(log) > 0 for log in logs] == [True, True]


def test_a_transaction_in_flight_remembered_peers_and_a_keepers_log(stored):
    (flight,) = (stored / "chain" / "locks").glob("*.json")
    assert Journal.decode(flight.read_bytes()).hashes
    network = load_network(Home(stored / "member"))
    assert Memory(stored / "member" / "node.data", network.domain).recall()
    log = Logbook(stored / "keeper" / "node.data", network)
    pages = log.pages(0, log.head().number)
    assert [page.number for page in pages] == list(range(len(pages)))
    assert sum(len(page.facts) for page in pages) >= 6
