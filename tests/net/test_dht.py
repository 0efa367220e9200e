import pytest
import trio
from eth_account import Account
from libp2p.crypto.ed25519 import create_new_key_pair

from market.base.errors import PeerError
from market.protocol.messages import Card
from market.protocol.signing import Domain, sign
from market.protocol.wire import RefusedError
from node.net import kademlia
from node.net.dht import PUBLISH, Claim, Dht
from node.net.host import Contact, open_host, peer_id
from node.net.kademlia import (
    BUCKET_SIZE,
    PeerEntry,
    RecordStore,
    RoutingTable,
    author_of,
    distance,
    key_of,
)
from node.net.memory import Memory
from node.net.peers import Peers
from node.net.places import LOOPBACK, Place
from node.net.roster import Roster
from tests.parties import DOMAIN, MINER, NETWORK, STRANGER, named


def make_entry(secret=bytes(32), signer=None, domain=DOMAIN):
    card = sign(Card(peer=str(peer_id(secret)), addresses=(LOOPBACK,)), MINER, domain)
    key = create_new_key_pair(signer or secret).private_key
    return PeerEntry.issue(card, key, domain, serves=True)


def test_only_a_peer_can_say_where_it_is_and_only_for_one_network():
    entry = make_entry()
    assert author_of(entry, DOMAIN) == Contact(MINER.address, peer_id(bytes(32)), ())
    nameless = sign(Card(peer="1111", addresses=()), MINER, DOMAIN)
    for forged in (
        make_entry(signer=b"x" * 32),
        make_entry(domain=Domain(1, DOMAIN.market)),
        entry.model_copy(update={"issued": entry.issued + 1}),
        entry.model_copy(update={"signature": ""}),
        entry.model_copy(update={"card": nameless}),
    ):
        with pytest.raises(PeerError, match="not signed by its peer"):
            author_of(forged, DOMAIN)


def test_a_flood_of_servers_displaces_only_those_that_have_failed():
    own, entry = peer_id(bytes(32)), make_entry()
    peers = [peer_id(bytes([n]) * 32) for n in range(1, 100)]
    *far, late = [Contact("", p, ()) for p in peers if distance(p, key_of(own)) >> 255]
    table = RoutingTable(own)
    for server in (*far, late):
        table.add(server, entry)
    assert list(table.entries) == [server.peer for server in far[:BUCKET_SIZE]]
    table.note_failure(far[0].peer)
    table.add(late, entry)
    assert set(table.closest(named(0))) == {*far[1:BUCKET_SIZE], late}


@pytest.mark.parametrize("limit", ["MAX_RECORDS", "MAX_RECORDS_A_KEY", "MAX_RECORDS_A_PEER"])
def test_records_are_bounded_and_expire(monkeypatch, limit):
    monkeypatch.setattr(kademlia, limit, 1)
    records, entry, later = RecordStore(), make_entry(), kademlia.RECORD_SECONDS + 1
    second = ("other", "peer") if limit.endswith("PEER") else ("key", "other")
    for _ in range(2):
        records.put("key", "peer", entry, 0)
    with pytest.raises(PeerError, match="no more records"):
        records.put(*second, entry, 0)
    assert (records.get("key", 1), records.get("key", later)) == ([entry], [])
    records.put(*second, entry, later)


@pytest.mark.parametrize(
    ("own", "allowed"),
    [
        ("11.0.0.1", {"world"}),
        ("10.0.0.1", {"world", "lan"}),
        ("127.0.0.1", {"world", "lan", "own"}),
    ],
)
def test_a_stranger_cannot_aim_a_node_nearer_than_its_network_is(own, allowed):
    roster, peer = Roster(), f"/ip4/{own}/tcp/1/p2p/{peer_id(bytes(32))}"
    roster.follow(NETWORK.model_copy(update={"bootstrap": [peer], "verifiers": []}))
    for scope, ips in {
        "world": ["11.0.0.2", "2a00::1"],
        "lan": ["192.168.1.1", "100.64.0.1", "fd00::1", "::ffff:10.0.0.2"],
        "own": ["127.0.0.2", "::1", "::ffff:127.0.0.1"],
        "never": ["169.254.0.1", "fe80::1", "0.0.0.0", "224.0.0.1", "0x7f.1", "2130706433"],
    }.items():
        for ip in ips:
            assert roster.may_dial(str(Place.of_ip(ip, 80))) == (scope in allowed), ip


async def test_a_name_is_judged_by_what_it_resolves_to():
    roster, place = Roster(), Place.parse("/dns4/localhost/tcp/1")
    assert await roster.resolve(place) == []
    peer = f"{place}/p2p/{peer_id(bytes(32))}"
    roster.follow(NETWORK.model_copy(update={"bootstrap": [peer], "verifiers": []}))
    assert "127.0.0.1" in await roster.resolve(place)


@pytest.mark.parametrize("junk", [b"", b"\xff", b'{"version": 2}', b"[" * 10**5], ids=len)
async def test_a_damaged_list_of_peers_is_replaced(tmp_path, caplog, junk):
    memory, entry = Memory(tmp_path, DOMAIN), make_entry()
    memory.path.write_bytes(junk)
    assert memory.recall() == ()
    assert str(memory.path) in caplog.text
    await memory.save([entry])
    assert Memory(tmp_path, DOMAIN).recall() == (entry,)


@pytest.mark.slow
async def test_lookups_cross_servers_that_know_only_a_few_of_the_others(monkeypatch, nursery):
    async def run(key, seed, task_status):
        async with open_host(bytes(key.key), LOOPBACK) as host:
            peers = Peers(host, key, NETWORK)
            task_status.started(Dht(peers, seed, serves=key is not STRANGER))
            await trio.sleep_forever()

    def contact(dht):
        return author_of(dht.entry, DOMAIN)

    for module in ("kademlia", "dht"):
        monkeypatch.setattr(f"node.net.{module}.BUCKET_SIZE", 3)
    servers = []
    for number in range(10, 26):
        key = Account.from_key(bytes([number]) * 32)
        servers.append(await nursery.start(run, key, map(contact, servers[-1:])))
        await servers[-1].publish()
    assert max(len(server.table.entries) for server in servers) < len(servers) - 1
    for holder in servers[-2:]:
        await holder.publish(named("job"))
    client = await nursery.start(run, STRANGER, [contact(servers[0])])
    assert set(await client.holders(named("job"))) == set(map(contact, servers[-2:]))
    for server in servers[-4:]:
        assert (await client.find_peer(contact(server).peer)).places == contact(server).places
    assert await client.find_peer(peer_id(bytes(32))) is None
    with pytest.raises(RefusedError, match="another peer's"):
        await client._peers.call(contact(servers[0]), PUBLISH, Claim(entry=servers[1].entry))
