"""A node joins a network, and stays reachable in it."""

import socket
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest
import trio
from libp2p.relay.circuit_v2.protocol import CircuitV2Protocol
from libp2p.tools.anyio_service import background_trio_service

from market.base.errors import InputError, PeerError
from market.protocol.wire import RefusedError
from market.settings.network import Verifier
from node.net import circuits, overlay
from node.net.host import Contact, dial, open_host, peer_id
from node.net.memory import Memory
from node.net.pipe import Pipe
from node.net.places import LOOPBACK
from node.net.presence import Presence
from node.net.reachability import probe_reachability
from node.operator.survey import ask_verifiers
from node.runtime.context import NodeContext, node_peer
from node.runtime.relaying import follow_verifiers
from tests.net.overlays import ECHO, open_world, until
from tests.net.test_gossip import announcement, repeat_until_heard
from tests.parties import DOMAIN, MINER, POSTER, STRANGER, VERIFIER, make_lease

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_settling(monkeypatch):
    monkeypatch.setattr(overlay, "_SETTLING_SECONDS", 0)


def hear(nursery, node):
    heard, hearing = trio.open_memory_channel(1000)

    async def listen():
        async for each in node.gossip.listen():
            heard.send_nowait(each)

    nursery.start_soon(listen)
    return hearing


async def test_two_nodes_that_nobody_can_dial_talk_through_a_relay_that_cannot_read(monkeypatch):
    seen, send = [], Pipe.send

    async def eavesdrop(pipe, data):
        if pipe._meter is relay.host.meter:
            seen.append(data)
        await send(pipe, data)

    async with open_world() as world:
        relay = await world.bootstrap()
        monkeypatch.setattr(Pipe, "send", eavesdrop)
        with socket.create_server(("127.0.0.1", 0)) as mute:
            dead = f"/ip4/127.0.0.1/tcp/{mute.getsockname()[1]}"
            poster, miner = await world.start(POSTER, announce=(dead,)), await world.start(MINER)
            first_card = poster.contact
            await until(lambda: poster.overlay.relay_count)
            assert poster.contact.places == (dead, f"{world.network.bootstrap[0]}/p2p-circuit")
            text = "a secret" * 200_000
            assert await miner.ask(first_card, text) == text
        assert await poster.ask(miner.contact) == "hello"
        assert not miner.host.seen_at(poster.host.get_id())
        assert len(b"".join(seen)) > 2 * len(text)
        assert b"a secret" not in b"".join(seen)


async def test_a_request_outlives_the_bootstrap_relay_and_a_new_offer_is_heard():
    asked = []

    async def answer_second_time(_caller, _request):
        asked.append(True)
        if len(asked) == 1:
            await relay.host.close_all()
            await relay.stop()
        return b"done"

    async with open_world() as world, trio.open_nursery() as nursery:
        relay = await world.bootstrap()
        verifier = await world.start(VERIFIER, LOOPBACK, relay=True)
        miner, poster = await world.start(MINER), await world.start(POSTER)
        await until(lambda: miner.overlay.relay_count == poster.overlay.relay_count == 2)
        miner.peers.handle(ECHO, answer_second_time)
        assert await poster.ask(miner.contact) == "done"
        assert len(asked) == 2
        hear(nursery, verifier)
        assert await repeat_until_heard(poster.gossip, hear(nursery, miner)) == announcement()
        nursery.cancel_scope.cancel()


async def test_a_peer_whose_path_failed_is_waited_for_and_one_that_left_is_not():
    async with open_world() as world:
        relay = await world.bootstrap()
        miner, poster = await world.start(MINER), await world.start(POSTER)
        await until(lambda: miner.overlay.relay_count)
        await poster.ask(contact := miner.contact)
        for link, (peer, _) in list(relay.host._links.items()):
            if peer == contact.peer:
                await link.close(was_cut=True)
        await until(lambda: poster.host.may_return(contact.peer))
        assert await poster.ask(contact) == "hello"
        await miner.stop()
        await until(lambda: relay.host.peer_count == poster.host.peer_count == 1)
        with pytest.raises(PeerError, match=r"cannot reach .* no reservation"):
            await poster.ask(contact)


async def test_with_its_bootstrap_peer_down_a_node_uses_remembered_ones_and_keeps_trying(tmp_path):
    def remembers_verifier():
        return any(VERIFIER.address == e.card.signer(DOMAIN) for e in memory.recall())

    memory = Memory(tmp_path, DOMAIN)
    async with open_world() as world:
        relay = await world.bootstrap()
        await world.start(VERIFIER, LOOPBACK, relay=True)
        miner = await world.start(MINER, folder=tmp_path)
        await until(remembers_verifier)
        await miner.stop()
        await relay.stop()

        miner, newcomer = await world.start(MINER, folder=tmp_path), await world.start(POSTER)
        await until(lambda: miner.peers.connected_verifiers)
        assert not newcomer.host.peer_count
        await world.bootstrap()
        await until(lambda: miner.overlay.relay_count == newcomer.overlay.relay_count == 2)


async def test_a_peer_that_has_moved_is_found_from_its_old_card():
    async with open_world() as world:
        await world.bootstrap()
        poster, miner = await world.start(POSTER, LOOPBACK), await world.start(MINER)
        old = replace(poster.contact, places=poster.host.listening)
        await poster.stop()
        poster = await world.start(POSTER, LOOPBACK)
        await poster.overlay.dht.publish()
        assert await miner.ask(old) == "hello"
        assert miner.host.seen_at(old.peer)


async def test_a_relay_that_only_the_dht_knows_stands_in(monkeypatch):
    monkeypatch.setattr(overlay, "_TIDY_SECONDS", 0.1)
    async with open_world() as world:
        relay = await world.bootstrap()
        volunteer = await world.start(STRANGER, LOOPBACK, relay=True)
        await until(lambda: volunteer.overlay.relay_count)
        miner, poster = await world.start(MINER), await world.start(POSTER)
        await until(lambda: miner.overlay.relay_count == 2)
        await relay.stop()
        assert await poster.ask(miner.contact) == "hello"


async def test_a_private_network_takes_a_new_verifier_in_and_lets_the_old_one_finish(monkeypatch):
    async with open_world(members=[MINER.address]) as world, trio.open_nursery() as nursery:
        relay, miner = await world.bootstrap(), await world.start(MINER)
        old, (former,) = await world.start(VERIFIER), world.network.verifiers
        await until(lambda: miner.peers.connected_verifiers)
        entry = Verifier(address=STRANGER.address, peer=node_peer(STRANGER, "").rpartition("/")[2])
        changed = world.network.model_copy(update={"verifiers": [entry]})
        monkeypatch.setattr("node.runtime.relaying.current_network", lambda _: changed)
        nursery.start_soon(follow_verifiers, relay.overlay)
        miner.overlay.follow(changed, [former])
        assert not miner.peers.connected_verifiers
        await until(lambda: relay.peers.network is changed)

        new = await world.start(STRANGER, network=changed)
        await until(lambda: miner.peers.connected_verifiers)
        assert await new.ask(miner.contact) == await old.ask(miner.contact) == "hello"
        assert await miner.ask(miner.peers.verifiers[VERIFIER.address]) == "hello"
        assert old.host.get_id() in miner.overlay.named_peers
        miner.overlay.follow(changed)
        assert old.host.get_id() not in miner.overlay.named_peers
        nursery.cancel_scope.cancel()


async def test_only_members_get_requests_relays_records_and_offers():
    async with (
        open_world(members=[POSTER.address, MINER.address]) as world,
        trio.open_nursery() as nursery,
    ):
        with pytest.raises(InputError, match="not a member"):
            await world.start(STRANGER)
        relay = await world.bootstrap()
        verifier = await world.start(VERIFIER, LOOPBACK, relay=True)
        miner, poster = await world.start(MINER), await world.start(POSTER)
        own_file = world.network.model_copy(update={"members": []})
        stranger = await world.start(STRANGER, network=own_file)
        await until(lambda: stranger.overlay.trouble)
        assert f"{STRANGER.address} is not a member" in stranger.overlay.trouble
        with pytest.raises(RefusedError, match="not a member"):
            await stranger.ask(verifier.contact)
        with pytest.raises(PeerError, match="permission denied"):
            await circuits.reserve(stranger.host, relay.contact)
        with pytest.raises(PeerError, match="permission denied"):
            await circuits.connect(stranger.host, relay.contact, miner.host.get_id())
        assert await stranger.overlay.dht.find_peer(miner.host.get_id()) is None
        assert await ask_verifiers(world.network) is None

        hear(nursery, verifier)
        overheard = hear(nursery, stranger)
        assert await repeat_until_heard(poster.gossip, hear(nursery, miner)) == announcement()
        assert not stranger.gossip.has_listeners
        assert not overheard.statistics().current_buffer_used
        await until(lambda: miner.overlay.relay_count)
        assert await poster.ask(miner.contact) == "hello"
        nursery.cancel_scope.cancel()


async def test_the_doctor_says_how_a_node_is_reached():
    async with open_world() as world:

        async def probe(running=None):
            return await probe_reachability(world.network, MINER, LOOPBACK, Presence(), running)

        found = await probe()
        assert (found.kind, len(found.tried)) == ("isolated", 2)
        assert "connection refused" in found.tried[0]
        await world.bootstrap()
        assert (await probe()).kind == "direct"

        miner = await world.start(MINER, LOOPBACK)
        await until(lambda: miner.overlay.relay_count)
        links = miner.host.swarm.get_connections()
        assert (await probe(str(miner.host.get_addrs()[0]))).kind == "direct"
        assert miner.host.swarm.get_connections() == links

        found = await probe(f"{world.listen}/p2p/{miner.host.get_id()}")
        assert found.kind == "relayed"
        assert "only outbound connections" in found.summary
        assert f"cannot dial it at {world.listen}" in found.tried[0]


async def test_a_relay_limits_one_callers_circuits(monkeypatch):
    monkeypatch.setattr(circuits, "MAX_CIRCUITS_A_CALLER", 1)
    async with open_world() as world:
        relay = await world.bootstrap()
        miner, poster = await world.start(MINER), await world.start(POSTER)
        await until(lambda: miner.overlay.relay_count)
        await poster.ask(miner.contact)
        with pytest.raises(PeerError, match="resource limit"):
            await circuits.connect(poster.host, relay.contact, miner.host.get_id())
        assert await poster.ask(miner.contact) == "hello"


async def test_a_node_still_takes_callers_after_hundreds_have_come_and_gone():
    async with open_world() as world, open_host(bytes(32), None) as caller:
        hub, relay = Contact.from_hub(world.network.bootstrap[0]), await world.bootstrap()
        caller.roster.follow(world.network)
        for _ in range(260):
            await dial(caller, hub)
            (connection,) = caller.connections(hub.peer)
            await caller.close_all()
            await connection.event_closed.wait()
        await until(lambda: not relay.host.peer_count)


async def test_circuits_also_run_through_libp2ps_own_relay():
    async with open_world() as world, open_host(b"l" * 32, LOOPBACK) as host:
        theirs = CircuitV2Protocol(host, allow_hop=True)
        async with background_trio_service(theirs):
            await theirs.event_started.wait()
            relay = Contact.from_hub(str(host.get_addrs()[0]))
            miner, poster = await world.start(MINER), await world.start(POSTER)
            await circuits.reserve(miner.host, relay)
            contact = replace(miner.contact, places=(f"{relay.address}/p2p-circuit",))
            assert await poster.ask(contact) == "hello"


async def test_a_blob_whose_source_is_gone_comes_from_a_party_that_the_dht_names(tmp_path, nursery):
    async def join(key):
        peer = await world.start(key)
        connection = Mock(key=key, network=world.network)
        watch = Mock(open_leases={lease.id: lease}, refresh=AsyncMock())
        node = NodeContext(connection, watch, peer.overlay, peer.gossip, Mock(), nursery, None)
        await until(lambda: node.overlay.relay_count)
        return node, stack.enter_context(node.join_job(posting, tmp_path / key.address)).blobs

    lease, posting = make_lease(), announcement().posting
    gone = Contact(POSTER.address, peer_id(bytes(32)), ())
    async with open_world() as world:
        await world.bootstrap()
        with ExitStack() as stack:
            (node, verifier), (_, miner), (_, stranger) = [
                await join(key) for key in (VERIFIER, MINER, STRANGER)
            ]
            held, offered = miner.store.write(b"held"), stranger.store.write(b"offered")
            verifier.store.path(posting.spec.work).touch()
            while len(await node.overlay.dht.holders(lease.bid.job)) < 2:  # noqa: ASYNC110
                await trio.sleep(0.05)
            with pytest.raises(PeerError, match="cannot reach"):
                await verifier.fetch(held, [gone], "updates")
            await verifier.fetch_stage([held], None, [gone])
            assert verifier.store.read(held) == b"held"
            with pytest.raises(PeerError, match="not here"):
                await verifier.fetch_stage([offered], None, [gone])
