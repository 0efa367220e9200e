"""Blobs move between real stores. Faults are scripted, so most calls need no socket."""

import os
import random
from functools import partial

import pytest
import trio
import zstandard

from market.base.blobs import CHUNK_BYTES, Manifest, hash_chunk
from market.base.errors import PeerError, TensorbidError
from market.protocol.wire import BLOB, CHUNK, HOLDING, BlobName, Holding
from node.blobs.packing import compressed
from node.blobs.store import BlobStore, DamagedBlobError, PartialBlob
from node.blobs.transfer import fetch_blob, serve_blobs
from node.system.waiting import every
from tests.net.test_peers import contact, node
from tests.parties import MINER, POSTER, STRANGER, named

DATA = random.Random(0).randbytes(7 * CHUNK_BYTES + 7)


def serve(peers, store):
    async def store_for(_caller, _name):
        return store

    serve_blobs(peers, store_for)


def put(store, data):
    file = store.folder / "new"
    file.write_bytes(data)
    return BlobName(job=named("job"), blob=store.adopt(file))


class Source:
    """This answers `good` chunk requests after `seconds` each, and later ones by `fault`."""

    def __init__(self, store, seconds=1, good=100, fault=None):
        self.address = "a source"
        self.handlers, self.asked, self.sent = {}, [], []
        self.seconds, self.good, self.fault = seconds, good, fault
        serve(self, store)

    def handle(self, method, handler):
        self.handlers[method] = handler

    async def answer(self, method, request):
        self.asked.append(method)
        reply = await self.handlers[method](None, request)
        if method == CHUNK:
            is_faulty = self.asked.count(CHUNK) > self.good
            await trio.sleep(self.seconds)
            if is_faulty:
                return await self.fault(reply)
            self.sent.append(request.index)
        return reply


class Direct:
    async def call(self, source, method, request, seconds):
        with trio.move_on_after(seconds):
            return await source.answer(method, request)
        raise PeerError("no answer")


async def die(_chunk):
    raise PeerError("the connection broke")


async def stall(_chunk):
    await trio.sleep_forever()


async def damage(chunk):
    return chunk[:-1] + bytes([chunk[-1] ^ 1])


@pytest.fixture
def stores(tmp_path, monkeypatch):
    async def without_thread(function, *args):
        """The virtual clock would jump while a thread works."""
        return function(*args)

    monkeypatch.setattr("node.blobs.transfer.blocking", without_thread)
    monkeypatch.setattr("node.blobs.download.blocking", without_thread)
    return BlobStore(tmp_path / "held"), BlobStore(tmp_path / "target")


async def fetch(target, name, sources, limit=None, durable=False):
    return await fetch_blob(Direct(), target, name, sources, limit or len(DATA), durable=durable)


@pytest.mark.parametrize("size", [0, 5, CHUNK_BYTES])
async def test_one_chunk_takes_one_request_of_one_source(stores, size):
    held, target = stores
    name, first, second = put(held, DATA[:size]), Source(held), Source(held)
    assert await fetch(target, name, [first, second]) == len(compressed(DATA[:size]))
    assert (first.asked, second.asked) == ([BLOB], [])
    assert target.read(name.blob) == DATA[:size]


@pytest.mark.parametrize("size", [5, CHUNK_BYTES + 1])
async def test_a_copy_is_flushed_unless_the_caller_says_otherwise(
    stores, autojump_clock, size, monkeypatch
):
    held, target = stores
    name, flushed = put(held, DATA[:size]), []
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append(os.fstat(file).st_size))
    await fetch(target, name, [Source(held)], durable=False)
    assert not flushed
    target.discard(name.blob)
    await fetch_blob(Direct(), target, name, [Source(held)], size)
    assert flushed == [size]


async def test_faster_sources_send_more_and_no_chunk_travels_twice(stores, autojump_clock):
    held, target = stores
    name, slow, fast = put(held, DATA), Source(held, seconds=2.4), Source(held)
    await fetch(target, name, [slow, fast])
    assert sorted(slow.sent + fast.sent) == list(range(8))
    assert 0 < len(slow.sent) < len(fast.sent)


@pytest.mark.parametrize("fault", [die, stall, damage])
async def test_a_faulty_sources_chunks_go_to_the_others_without_a_long_wait(
    stores, autojump_clock, fault
):
    held, target = stores
    name, lacking, bad = put(held, DATA), Source(target), Source(held, good=0, fault=fault)
    await fetch(target, name, [bad, lacking, Source(held)])
    assert target.read(name.blob) == DATA
    assert max(bad.asked.count(CHUNK), len(lacking.asked)) <= 2
    assert trio.current_time() < 10


async def test_sources_wait_their_turn_and_take_over_from_those_that_fail(stores, autojump_clock):
    held, target = stores
    name, spare = put(held, DATA), Source(held)
    await fetch(target, name, [*(Source(held) for _ in range(4)), spare])
    assert not spare.asked
    target.discard(name.blob)
    await fetch(target, name, [*(Source(held, good=0, fault=die) for _ in range(4)), spare])
    assert len(spare.sent) == 8


async def test_a_fetch_that_was_cut_goes_on_from_its_sound_chunks(stores, autojump_clock):
    held, target = stores
    name, cut, later = put(held, DATA), Source(held, good=4, fault=die), Source(held)
    with pytest.raises(PeerError, match="connection broke"):
        await fetch(target, name, [cut])
    assert name.blob not in target
    with target.path(name.blob).with_suffix(".part").open("r+b") as part:
        part.write(b"torn")
    await fetch(BlobStore(target.folder), name, [later])
    assert sorted(later.sent) == [0, 4, 5, 6, 7]
    assert target.read(name.blob) == DATA


@pytest.mark.parametrize("size", [5, CHUNK_BYTES + 1])
async def test_a_blob_over_the_limit_or_in_anothers_place_is_refused(stores, size):
    held, target = stores
    name, other, source = put(held, DATA[:size]), put(held, DATA[1 : size + 1]), Source(held)
    with pytest.raises(PeerError, match="over the job's limit"):
        await fetch(target, name, [source], limit=size - 1)
    honest = source.handlers[BLOB]
    source.handle(BLOB, lambda caller, _name: honest(caller, other))
    with pytest.raises(PeerError, match="something other than the blob"):
        await fetch(target, name, [source])
    assert not list(target.folder.iterdir())


async def test_a_disk_that_fails_is_not_blamed_on_the_peers(stores):
    held, target = stores
    name = put(held, DATA[: CHUNK_BYTES + 1])
    target.remove()
    with pytest.raises(TensorbidError, match=r"^Cannot write"):
        await fetch(target, name, [Source(held)])


def test_chunks_of_misstated_lengths_are_refused(tmp_path):
    manifest = Manifest(size=CHUNK_BYTES + 1, chunks=(hash_chunk(b"short"), hash_chunk(b"x")))
    part = PartialBlob(BlobStore(tmp_path), manifest)
    assert part.missing() == [0, 1]
    assert [part.add(0, b"short"), part.add(1, b"x")] == [False, True]


@pytest.mark.parametrize("size", [5, CHUNK_BYTES + 1])
@pytest.mark.parametrize("use", ["read", "manifest", "flush", "chunk"])
def test_a_file_torn_by_a_power_cut_is_discarded_at_its_first_use(tmp_path, size, use):
    blob = put(BlobStore(tmp_path), DATA[:size]).blob
    store = BlobStore(tmp_path)
    os.truncate(store.path(blob), size - 1)
    with pytest.raises(DamagedBlobError):
        getattr(store, use)(blob, *([0] if use == "chunk" else []))
    assert blob not in store


@pytest.mark.slow
async def test_a_blob_comes_from_two_real_peers(tmp_path):
    held, target = BlobStore(tmp_path / "held"), BlobStore(tmp_path / "target")
    name = put(held, DATA)
    async with node(POSTER) as first, node(STRANGER) as second, node(MINER) as miner:
        serve(first, held)
        serve(second, held)
        await fetch_blob(miner, target, name, [contact(first), contact(second)], len(DATA))
    assert target.read(name.blob) == DATA


@pytest.mark.parametrize("size", [CHUNK_BYTES, 3 * CHUNK_BYTES])
async def test_plain_data_travels_compressed(stores, autojump_clock, size):
    held, target = stores
    name = put(held, data := b"0123" * (size // 4))
    assert await fetch(target, name, [Source(held)], size) < size / 100
    assert target.read(name.blob) == data


@pytest.mark.parametrize("states_size", [True, False])
async def test_a_reply_that_would_swell_is_refused_unopened(stores, states_size):
    async def swell(_caller, _name):
        return zstandard.ZstdCompressor(write_content_size=states_size).compress(bytes(64 << 20))

    held, target = stores
    name, source = put(held, b"small"), Source(held)
    source.handle(BLOB, swell)
    with pytest.raises(PeerError, match="is too large"):
        await fetch(target, name, [source])


async def test_other_holders_help_with_a_large_blob(stores, autojump_clock):
    async def helpers():
        return [poster, miner]

    held, target = stores
    name, poster, miner = put(held, data := DATA * 4), Source(held), Source(held)
    await fetch_blob(Direct(), target, name, [poster], len(data), helpers)
    assert target.read(name.blob) == data
    assert len(miner.sent) >= len(poster.sent) - 2 > 0


class Uplink(Source):
    """This sends one chunk a second, however many are asked for at once."""

    def __init__(self, store):
        super().__init__(store)
        self.store, self._busy = store, trio.Lock()

    async def answer(self, method, request):
        if method != CHUNK:
            return await super().answer(method, request)
        async with self._busy:
            return await super().answer(method, request)


async def fetch_together(name, size, owner, peers):
    async def fetch_for(peer):
        async def helpers():
            return [other for other in peers if other is not peer]

        await fetch_blob(Direct(), peer.store, name, [owner], size, helpers, durable=False)

    random.seed(0)
    await every(partial(fetch_for, peer) for peer in peers)


async def test_peers_that_start_together_trade_chunks(stores, tmp_path, autojump_clock):
    name, owner = put(stores[0], data := DATA * 6), Uplink(stores[0])
    peers = [Uplink(BlobStore(tmp_path / str(number))) for number in range(4)]
    await fetch_together(name, len(data), owner, peers)
    assert all(peer.store.read(name.blob) == data for peer in peers)
    assert max(len(owner.sent), trio.current_time()) < 1.7 * 43  # Four copies would take 172.


async def test_peers_give_up_soon_once_the_only_whole_copy_is_gone(
    stores, tmp_path, autojump_clock
):
    name, owner = put(stores[0], DATA), Source(stores[0], good=5, fault=die)
    peers = [Uplink(BlobStore(tmp_path / str(number))) for number in range(3)]
    with pytest.raises(PeerError, match="cannot fetch"):
        await fetch_together(name, len(DATA), owner, peers)
    assert trio.current_time() < 30
    assert not any(peer.store.arriving for peer in peers)


@pytest.mark.parametrize("claim", [("7f", "0"), ("0", "ff"), ("f" * 4096, "f" * 4096)])
async def test_a_helper_that_claims_chunks_and_sends_none_delays_little(
    stores, autojump_clock, claim
):
    async def helpers():
        return [liar]

    async def boast(_caller, _name):
        return Holding(held=claim[0], coming=claim[1])

    held, target = stores
    name, liar = put(held, DATA), Source(held, good=0, fault=stall)
    liar.handle(HOLDING, boast)
    await fetch_blob(Direct(), target, name, [Uplink(held)], len(DATA), helpers)
    assert target.read(name.blob) == DATA
    assert trio.current_time() < 8 + 4
