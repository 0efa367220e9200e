"""Real libp2p hosts on loopback."""

import random
from contextlib import ExitStack, asynccontextmanager

import pytest
import trio
from libp2p import new_host
from libp2p.crypto.ed25519 import create_new_key_pair
from libp2p.exceptions import BaseLibp2pError
from libp2p.peer.peerinfo import PeerInfo
from libp2p.security.insecure.transport import PLAINTEXT_PROTOCOL_ID, InsecureTransport
from multiaddr import Multiaddr

from market.blobs import CHUNK_BYTES
from market.errors import PeerError
from node.config import LOOPBACK
from node.net import peers as peers_module
from node.net import quota
from node.net.frames import read_frame, write_frame
from node.net.host import Contact, dial, open_host
from node.net.peers import MAX_MESSAGE_BYTES, PROTOCOL, Peers, RefusedError
from node.net.transfer import fetch_blob
from node.net.wire import CHUNK, MANIFEST, BlobName, ChunkName
from node.store import BlobStore
from tests.parties import DOMAIN, MINER, NETWORK, POSTER, STRANGER, named

NAME = ChunkName(job=named("job"), blob=named("blob"), index=0)


@asynccontextmanager
async def node(key):
    async with open_host(bytes(key.key), LOOPBACK) as host:
        peers = Peers(host, key, NETWORK)

        async def name_caller(caller, _request):
            return caller.address.encode()

        peers.handle(CHUNK, name_caller)
        yield peers


def contact(peers):
    return Contact.from_card(peers.card, DOMAIN)


def serve(peers, store, damaged=None):
    """Returns the list of the chunks that were asked for."""
    asked = []

    async def chunk(_caller, name):
        asked.append(name.index)
        return b"damaged" if name.index == damaged else store.chunk(name.blob, name.index)

    async def manifest(_caller, name):
        return store.manifest(name.blob)

    peers.handle(CHUNK, chunk)
    peers.handle(MANIFEST, manifest)
    return asked


async def test_a_handler_learns_the_callers_proven_address():
    async with node(POSTER) as poster, node(MINER) as miner:
        for _ in range(2):
            assert await miner.call(contact(poster), CHUNK, NAME) == MINER.address.encode()


async def test_another_peers_card_is_refused():
    async with node(POSTER) as poster, node(MINER) as miner, node(STRANGER) as stranger:
        stranger.card = miner.card
        with pytest.raises(RefusedError, match="card is for another peer"):
            await stranger.call(contact(poster), CHUNK, NAME)


async def test_another_version_gets_a_message_that_names_both(monkeypatch):
    async def as_later_version(stream, tag, body):
        await write_frame(stream, "hello 7" if tag.startswith("hello") else tag, body)

    monkeypatch.setattr(peers_module, "write_frame", as_later_version)
    async with node(POSTER) as poster, node(MINER) as miner:
        with pytest.raises(RefusedError, match="version 1 and yours speaks '7'"):
            await miner.call(contact(poster), CHUNK, NAME)


@pytest.mark.slow
async def test_plaintext_is_not_spoken():
    keys = create_new_key_pair()
    plain = new_host(key_pair=keys, sec_opt={PLAINTEXT_PROTOCOL_ID: InsecureTransport(keys)})
    async with node(POSTER) as poster, plain.run([Multiaddr(LOOPBACK)]):
        with pytest.raises(BaseLibp2pError):
            await plain.connect(
                PeerInfo(poster.host.get_id(), [Multiaddr(contact(poster).places[0])])
            )
        assert not poster.host.get_connected_peers()


async def test_a_frozen_or_overlong_answer_is_an_error_and_the_link_survives():
    async def misbehave(_caller, name):
        if name.index == 1:
            await trio.sleep_forever()
        return bytes(MAX_MESSAGE_BYTES + 1 if name.index == 2 else 3)

    async with node(POSTER) as poster, node(MINER) as miner:
        poster.handle(CHUNK, misbehave)
        assert await miner.call(contact(poster), CHUNK, NAME) == bytes(3)
        with pytest.raises(PeerError, match="did not answer"):
            await miner.call(contact(poster), CHUNK, NAME.model_copy(update={"index": 1}), 0.2)
        with pytest.raises(PeerError, match="over the limit"):
            await miner.call(contact(poster), CHUNK, NAME.model_copy(update={"index": 2}))
        assert await miner.call(contact(poster), CHUNK, NAME) == bytes(3)


async def test_a_damaged_chunk_is_dropped_and_the_next_peer_sends_only_what_is_missing(tmp_path):
    data = random.Random(0).randbytes(5 * CHUNK_BYTES + 7)
    source, target = BlobStore(tmp_path / "source"), BlobStore(tmp_path / "target")
    name = BlobName(job=named("job"), blob=source.write(data))
    async with node(POSTER) as good, node(STRANGER) as bad, node(MINER) as miner:
        serve(bad, source, damaged=3)
        asked = serve(good, source)
        with pytest.raises(PeerError, match="damaged chunk"):
            await fetch_blob(miner, target, name, [contact(bad)], len(data))
        assert name.blob not in target
        with pytest.raises(PeerError, match="over the job's limit"):
            await fetch_blob(miner, target, name, [contact(bad)], len(data) - 1)
        await fetch_blob(miner, target, name, [contact(bad), contact(good)], len(data))
    assert target.read(name.blob) == data
    assert sorted(asked) == [0, 3]


async def test_a_peer_over_its_rate_is_refused_and_others_are_not(monkeypatch):
    monkeypatch.setattr(quota, "BURST_REQUESTS", 4)
    monkeypatch.setattr(quota, "REQUESTS_A_SECOND", 0)
    async with node(POSTER) as poster, node(STRANGER) as stranger, node(MINER) as miner:
        for _ in range(3):
            await stranger.call(contact(poster), CHUNK, NAME)
        for _ in range(2):
            with pytest.raises(RefusedError, match="requests a second"):
                await stranger.call(contact(poster), CHUNK, NAME)
        assert await miner.call(contact(poster), CHUNK, NAME) == MINER.address.encode()


async def test_an_oversized_request_is_refused_from_its_header():
    async with node(POSTER) as poster, node(STRANGER) as stranger:
        await dial(stranger.host, contact(poster))
        stream = await stranger.host.new_stream(poster.host.get_id(), [PROTOCOL])
        await write_frame(stream, "hello 1", stranger.card.encode())
        await stream.write(b"\x05\xff\xff\xff\xffchunk")
        with trio.fail_after(30):
            assert b"over the limit" in (await read_frame(stream, 1000))[1]


async def test_a_peers_open_requests_are_bounded_in_bytes():
    budget = quota.Quota()
    with ExitStack() as held:
        for _ in range(quota.MESSAGES_IN_HAND):
            held.enter_context(budget.admit(100, limit=100))
        with pytest.raises(PeerError, match="open requests"):
            held.enter_context(budget.admit(1, limit=100))
    with budget.admit(100, limit=100):
        assert not budget.is_idle
