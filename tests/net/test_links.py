"""These tests cover dead paths, slow readers and the limit on bandwidth."""

import pytest
import trio
from libp2p.io.exceptions import ConnectionClosedError

from node.net import links
from node.net.host import is_connected, open_stream
from node.net.limits import Bucket
from node.net.links import Link
from node.net.pipe import BrokenStreamError, Frames, Pipe
from node.net.places import LOOPBACK
from tests.net.overlays import open_world
from tests.parties import MINER, POSTER


class MuteLink(Link):
    """This link receives nothing, and sends one byte a second."""

    sent = b""

    async def _receive(self):
        await trio.sleep_forever()

    async def _send_some(self, data):
        await trio.sleep(1)
        self.sent += data[:1]
        return 1

    async def _release(self):
        pass

    def _was_cut(self, _error):
        return False


async def test_a_silent_link_ends_as_cut(autojump_clock):
    link, endings = MuteLink(is_initiator=True), []
    link.on_end = endings.append
    with pytest.raises(ConnectionClosedError):
        await link.read(1)
    assert (trio.current_time(), endings) == (links.SILENCE_SECONDS, [True])


async def test_a_cancelled_write_loses_no_byte(autojump_clock):
    link = MuteLink(is_initiator=True)
    with trio.move_on_after(2.5):
        await link.write(b"first")
    await link.write(b"second")
    assert link.sent == b"firstsecond"


async def test_a_bucket_holds_its_users_to_one_rate_and_saves_up_little(autojump_clock):
    async def use():
        for _ in range(100):
            bucket.draw(500)
            await bucket.refill()

    bucket = Bucket(1000)
    await trio.sleep(1000)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(use)
        nursery.start_soon(use)
    assert (bucket.count, trio.current_time()) == (100_000, pytest.approx(1100, abs=0.5))


@pytest.mark.slow
async def test_bandwidth_is_limited_and_counted_in_both_directions():
    rate, text = 1_000_000, "x" * 1_500_000
    async with open_world() as world:
        miner = await world.start(MINER, LOOPBACK, bandwidth=rate)
        poster, start = await world.start(POSTER), trio.current_time()
        assert await poster.ask(miner.contact, text) == text
        # A window and a burst pass for free. Either direction alone would take under 1.25 s.
        assert trio.current_time() - start > 1.8
        for count in (miner.host.meter.outgoing.count, miner.host.meter.incoming.count):
            assert len(text) < count < 1.01 * len(text)


@pytest.mark.slow
async def test_a_reader_may_pause_for_longer_than_libp2p_allows():
    async def dawdle(stream):
        await trio.sleep(5.5)
        frames = Frames(stream)
        await frames.write("size", str(len((await frames.read(10**6))[1])).encode())

    async with open_world() as world:
        miner, poster = await world.start(MINER, LOOPBACK), await world.start(POSTER)
        miner.host.set_stream_handler("/dawdle", dawdle)
        frames = Frames(await open_stream(poster.host, miner.contact, "/dawdle"))
        await frames.write("", bytes(10**6))
        assert await frames.read(10) == ("size", b"1000000")


@pytest.mark.slow
async def test_a_peer_that_sends_past_its_window_loses_its_link():
    async def hold(_stream):
        await trio.sleep_forever()

    async with open_world() as world:
        miner, poster = await world.start(MINER, LOOPBACK), await world.start(POSTER)
        miner.host.set_stream_handler("/hold", hold)
        stream = await open_stream(poster.host, miner.contact, "/hold")
        stream.muxed_stream.send_window = 1 << 30
        with pytest.raises(BrokenStreamError):
            await Pipe(stream).send(bytes(64 << 20))
        assert not is_connected(miner.host, poster.contact)
