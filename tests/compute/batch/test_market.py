"""The market's rules for batch jobs."""

import math
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest

from ledger.books import Books
from market.base.errors import PeerError, TaskError
from market.compute.batch.groups import (
    Outcome,
    pack_inputs,
    pack_outcomes,
    unpack_inputs,
    unpack_outcomes,
)
from market.compute.batch.runners import ContainerRunner
from market.compute.batch.work import ContainerWork, WasmWork
from market.protocol.arithmetic import EXACT, class_digest
from market.protocol.kinds import program_class
from market.protocol.lease import Worklog
from market.protocol.listings import Catalogue, Supply
from market.protocol.messages import FRESH_STATE
from market.protocol.wire import ACKNOWLEDGE, CLASSES, Classes, Greeting, Probed, Traffic
from node.system.waiting import ungrouped
from node.verifier.lease import VerifierLeaseDriver
from node.verifier.replayer import WorkerReplayer
from tests.miner.stage import staged
from tests.parties import (
    DOMAIN,
    MINER,
    NETWORK,
    VERIFIER,
    answer,
    make_lease,
    make_spec,
    named,
    next_order,
)
from tests.poster.test_quote import NOW, listed
from tests.verifier.audits import Audit, FakeReplayer, restore

WORK = WasmWork(module=named("module"), output=8)
WASM = program_class("wasm")
GIB = 1 << 30
OUTCOMES = [Outcome(0, b"out", b"", fuel=9), Outcome(2, b"", b"err"), Outcome(None, stop="fuel")]


def test_blobs_come_back_as_they_were_packed():
    assert unpack_inputs(pack_inputs([b"", b"\0\xff"]), 2) == [b"", b"\0\xff"]
    assert unpack_outcomes(pack_outcomes(OUTCOMES), WORK, 3) == OUTCOMES
    with pytest.raises(TaskError, match="pays for 1"):
        unpack_inputs(pack_inputs([b"", b""]), 1)


def test_the_largest_output_is_within_the_stated_size():
    largest = Outcome(2**32 - 1, bytes(8), bytes(4096), fuel=WORK.fuel)
    for units in (1, 1024):
        assert len(pack_outcomes([largest] * units)) <= WORK.largest_output(units)


async def test_a_verifier_screens_outputs_of_any_size_without_a_worker(store):
    spec = make_spec(kind="wasm", work=store.write(WORK.encode()))
    blobs = Mock(spec=["spec", "store", "posting", "fetch_inputs"])
    blobs.spec, blobs.store, blobs.fetch_inputs = spec, store, AsyncMock()
    replayer = WorkerReplayer(
        Mock(committee=lambda _: []), Mock(blobs=blobs), make_lease(), MagicMock(), lambda: None
    )

    def delivery(blob, units):
        order = next_order(Worklog(make_lease(), spec, DOMAIN), units)
        return answer(order, output=store.write(blob))

    sound = pack_outcomes(OUTCOMES)
    assert not await replayer.looks_odd(delivery(sound, 3))
    assert not await replayer.looks_odd(delivery(pack_outcomes([Outcome(0)]), 1))
    oversized = pack_outcomes([Outcome(0, bytes(9))])
    for blob, units in ((sound, 4), (sound + b"x", 3), (sound[:-1], 3), (b"", 1), (oversized, 1)):
        with pytest.raises(TaskError):
            await replayer.looks_odd(delivery(blob, units))


def test_containers_are_compared_by_stdout_and_exit_code():
    runner = ContainerRunner(ContainerWork(files=named(1), command=("a",)).encode(), None, "cpu")
    reference = pack_outcomes([Outcome(0, b"out", b"at noon")])
    others = (Outcome(0, b"out", b"at one"), Outcome(1, b"out"), Outcome(0, b"other"))
    assert [runner.distance(pack_outcomes([each]), reference) for each in others] == [0, 1, 1]


async def test_a_false_container_output_ends_the_pay_at_the_first_and_never_convicts(tmp_path):
    worklog = Worklog(make_lease(), make_spec(kind="container", coverage=1), DOMAIN)
    for number in range(40):
        lies = {"output": named("far")} if number >= 30 else {}
        worklog = worklog.extended(answer(next_order(worklog, state=FRESH_STATE), **lies))
    auditor = Audit(worklog, Books(tmp_path / "b.sqlite"), FakeReplayer())
    auditor.insist(39)
    await auditor.advance()
    final = (await auditor.final_voucher()).message
    assert (final.earned, final.judged) == (300, 400)
    assert await auditor.judge(worklog.deliveries) is None


@pytest.mark.parametrize(
    ("spec", "kinds", "classes", "chosen"),
    [
        ({"kind": "wasm"}, ("wasm",), ("exact 0", WASM), WASM),
        ({"kind": "wasm"}, ("wasm",), (EXACT, "wasm 1, wasmtime 1.0.0"), None),
        ({"kind": "wasm"}, ("training",), (EXACT, WASM), None),
        ({"kind": "container"}, ("container",), (EXACT, "container"), None),
        ({"kind": "wasm", "replay_memory": GIB}, ("wasm",), (WASM,), WASM),
        ({"kind": "wasm", "replay_memory": GIB + 1}, ("wasm",), (WASM,), None),
        ({"kind": "wasm", "task_seconds": 7200}, ("wasm",), (WASM,), WASM),
        ({"kind": "wasm", "task_seconds": 7201}, ("wasm",), (WASM,), None),
        ({}, ("training", "wasm"), ("exact 0", WASM), None),
        ({}, ("training",), (EXACT,), EXACT),
        ({"needs": ("other",)}, ("training", "other"), (EXACT,), None),
    ],
)
async def test_a_miner_bids_only_on_what_it_and_the_committee_run(spec, kinds, classes, chosen):
    async with staged() as stage:
        usual = stage.node.peers.call

        async def call(contact, method, request, seconds=None):
            if method is CLASSES:
                return Classes(names=classes, kinds=kinds, memory=GIB)
            return await usual(contact, method, request, seconds)

        stage.node.peers.call = call
        bid = await stage.offer(spec=spec)
    assert (bid and bid.arithmetic) == (chosen and class_digest(chosen))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [({"replay_memory": 2 * GIB}, "need 2 GiB"), ({"task_seconds": 7201}, "allows 7,200")],
)
async def test_a_verifier_acknowledges_no_lease_that_it_cannot_see_through(
    tmp_path, monkeypatch, changes, complaint
):
    replayer = AsyncMock(**{"probe.return_value": Probed(output=named(1), state=named(2))})
    monkeypatch.setattr("node.verifier.lease.WorkerReplayer", lambda *_: replayer)
    monkeypatch.setattr("node.verifier.lease.Contact", Mock())
    node = Mock(key=VERIFIER, network=NETWORK, peers=Mock(verifiers={}))
    node.workers = Mock(kinds=("stage",), memory=GIB)

    async def greet(**spec):
        worklog = Worklog(make_lease(), make_spec(kind="stage", **spec), DOMAIN)
        state = restore(Books(tmp_path / "b.sqlite"), worklog, posting=Mock(), since=math.inf)
        driver = VerifierLeaseDriver(node, Mock(blobs=Mock(traffic=Traffic())), state, set())
        async with driver.running():
            return await driver.answer(MINER, ACKNOWLEDGE, Greeting.model_construct(voucher=None))

    assert await greet(replay_memory=GIB, task_seconds=7200)
    with pytest.raises(PeerError, match=complaint), ungrouped():
        await greet(**changes)


@pytest.mark.parametrize(
    ("memory", "replay_memory", "advice"),
    [
        (8, 8, "change task.memory."),
        (8, 1, "change miners.memory."),
        (3, 3, "the verifiers have 2 GiB. Lower task.memory"),
        (3, 2, None),
    ],
)
def test_a_poster_learns_who_lacks_its_memory(memory, replay_memory, advice):
    runs = {"kinds": ("wasm",), "classes": (WASM,)}
    miner = listed(memory=4 * GIB, **runs)
    catalogues = [Catalogue(resources=(miner,), memory=n * GIB, **runs) for n in (9, 1, 2)]
    supply = Supply.of(catalogues, DOMAIN, NOW)
    spec = make_spec(kind="wasm", memory=memory * GIB, replay_memory=replay_memory * GIB)
    assert bool(supply.prospects(spec, 0, 2)) == (advice is None)
    assert advice in supply.lack(spec) if advice else supply.lack(spec) is None


def test_a_poster_learns_who_lacks_its_kind():
    spec = make_spec(kind="container", needs=("amd64",))
    plain = {"kinds": ("training",), "classes": (EXACT,)}
    opted = {"kinds": ("container", "amd64"), "classes": (EXACT, "container")}

    def supply(miner, verifier):
        return Supply.of([Catalogue(resources=(listed(**miner),), **verifier)], DOMAIN, NOW)

    assert len(supply(opted, opted).prospects(spec, 0, 1)) == 1
    assert supply(opted, opted).lack(spec) is None
    for miner, verifier, cause in [
        (plain, opted, "No miner online can take this job, which needs containers"),
        (opted | {"kinds": ("container", "arm64")}, opted, "needs amd64"),
        (opted, plain, "Too few verifiers"),
    ]:
        assert not supply(miner, verifier).prospects(spec, 0, 1)
        assert cause in supply(miner, verifier).lack(spec)
