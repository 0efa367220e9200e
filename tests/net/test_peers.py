"""Requests and replies travel between real libp2p hosts on loopback."""

from contextlib import ExitStack, asynccontextmanager

import pytest
import trio
from libp2p import new_host
from libp2p.crypto.ed25519 import create_new_key_pair
from libp2p.exceptions import BaseLibp2pError
from libp2p.peer.peerinfo import PeerInfo
from libp2p.security.insecure.transport import PLAINTEXT_PROTOCOL_ID, InsecureTransport
from multiaddr import Multiaddr

from market.base.errors import PeerError
from market.base.record import Record
from market.protocol.wire import CHUNK, ChunkName, Method, RefusedError
from node.net import limits
from node.net.host import Contact, open_host, open_stream
from node.net.peers import MAX_MESSAGE_BYTES, Peers, protocol_of
from node.net.pipe import Frames
from node.net.places import LOOPBACK
from tests.parties import DOMAIN, MINER, NETWORK, POSTER, STRANGER, named

NAME = ChunkName(job=named("job"), blob=named("blob"), index=0)


class Text(Record):
    text: str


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


async def test_a_handler_learns_the_callers_proven_address():
    async with node(POSTER) as poster, node(MINER) as miner:
        for _ in range(2):
            assert await miner.call(contact(poster), CHUNK, NAME) == MINER.address.encode()


async def test_another_peers_card_is_refused():
    async with node(POSTER) as poster, node(MINER) as miner, node(STRANGER) as stranger:
        stranger._card, stranger._places = miner.card, miner.card.message.addresses
        with pytest.raises(RefusedError, match="card is for another peer"):
            await stranger.call(contact(poster), CHUNK, NAME)


async def test_another_version_gets_a_message_that_names_both(monkeypatch):
    write = Frames.write

    async def as_later_version(stream, tag, body):
        await write(stream, "hello 7" if tag.startswith("hello") else tag, body)

    monkeypatch.setattr(Frames, "write", as_later_version)
    async with node(POSTER) as poster, node(MINER) as miner:
        with pytest.raises(RefusedError, match="version 2 and yours speaks '7'"):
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


@pytest.mark.slow
async def test_calls_cancelled_at_any_moment_leave_the_link_whole():
    async def answer(_caller, name):
        return bytes(name.index << 10)

    async with node(POSTER) as poster, node(MINER) as miner:
        poster.handle(CHUNK, answer)
        await miner.call(contact(poster), CHUNK, NAME)
        links = miner.host.connections(contact(poster).peer)
        for turns in range(0, 120, 5):
            async with trio.open_nursery() as nursery:
                request = NAME.model_copy(update={"index": 100})
                nursery.start_soon(miner.call, contact(poster), CHUNK, request)
                for _ in range(turns):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
        assert await miner.call(contact(poster), CHUNK, NAME) == b""
        assert miner.host.connections(contact(poster).peer) == links


async def test_a_request_may_be_many_windows_long():
    async def count(_caller, request):
        return str(len(request.text)).encode()

    method = Method("count", Text, bytes)
    async with node(POSTER) as poster, node(MINER) as miner:
        poster.handle(method, count)
        assert await miner.call(contact(poster), method, Text(text="x" * 10**6)) == b"1000000"


async def test_a_peer_over_its_rate_is_refused_and_others_are_not(monkeypatch):
    monkeypatch.setattr(limits, "BURST_REQUESTS", 4)
    monkeypatch.setattr(limits, "REQUESTS_A_SECOND", 0)
    async with node(POSTER) as poster, node(STRANGER) as stranger, node(MINER) as miner:
        for _ in range(3):
            await stranger.call(contact(poster), CHUNK, NAME)
        for _ in range(2):
            with pytest.raises(RefusedError, match="requests a second"):
                await stranger.call(contact(poster), CHUNK, NAME)
        assert await miner.call(contact(poster), CHUNK, NAME) == MINER.address.encode()


async def test_an_oversized_request_is_refused_from_its_header():
    async with node(POSTER) as poster, node(STRANGER) as stranger:
        stream = await open_stream(stranger.host, contact(poster), protocol_of(DOMAIN))
        frames = Frames(stream)
        await frames.write("hello 2", stranger.card.encode())
        await stream.write(b"\x05\xff\xff\xff\xffchunk")
        with trio.fail_after(30):
            assert b"over the limit" in (await frames.read(1000))[1]


async def test_a_peers_open_requests_are_bounded_in_bytes():
    budget = limits.Quota()
    with ExitStack() as held:
        for _ in range(limits.OPEN_MESSAGES):
            held.enter_context(budget.admit(100, limit=100))
        with pytest.raises(PeerError, match="open requests"):
            held.enter_context(budget.admit(1, limit=100))
    with budget.admit(100, limit=100):
        assert not budget.is_idle
