"""Reservations follow libp2p's relay protocol, and a relay's limits are obeyed."""

import time
from contextlib import asynccontextmanager
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest
import trio
from libp2p.crypto import ed25519, secp256k1
from libp2p.io.exceptions import ConnectionClosedError
from libp2p.peer.envelope import Envelope, make_unsigned, unmarshal_envelope
from libp2p.peer.id import ID
from libp2p.relay.circuit_v2.pb.circuit_pb2 import HopMessage, Limit, Reservation, Voucher
from libp2p.relay.circuit_v2.protocol import CircuitV2Protocol
from libp2p.relay.circuit_v2.resources import RelayLimits
from libp2p.tools.anyio_service import background_trio_service
from multiaddr import Multiaddr

from market.base.errors import PeerError
from node.net import circuits, reservations
from node.net.host import Contact, open_host, peer_id
from node.net.limits import OPEN_MESSAGES
from node.net.links import CircuitLink
from node.net.peers import MAX_VERIFIER_MESSAGE_BYTES
from node.net.pipe import BrokenStreamError
from node.net.places import LOOPBACK
from node.net.presence import Presence
from node.net.reachability import probe_reachability
from node.net.reservations import UnusableRelayError, seconds_granted, validate_limit
from tests.net.overlays import ECHO, open_world, until
from tests.parties import MINER, POSTER

KEY = ed25519.create_new_key_pair(b"k" * 32).private_key
OTHER_KEY = ed25519.create_new_key_pair(b"o" * 32).private_key
PEER = peer_id(b"p" * 32)


def reservation(key=KEY, domain="libp2p-relay-rsvp", kind=b"\x03\x02", **changes):
    expiry, relay = int(time.time()) + 1000, ID.from_pubkey(key.get_public_key())
    fields = {"relay": relay.to_bytes(), "peer": PEER.to_bytes(), "expiration": expiry}
    payload = Voucher(**fields | changes).SerializeToString()
    signature = key.sign(make_unsigned(domain, kind, payload))
    voucher = Envelope(key.get_public_key(), kind, payload, signature).marshal_envelope()
    return Reservation(expire=expiry, voucher=voucher)


@asynccontextmanager
async def open_foreign_world(duration=0, data=1 << 30, slot_seconds=3600, **changes):
    """Yield a world whose first bootstrap peer is py-libp2p's own relay, and that relay."""
    async with open_host(b"l" * 32, LOOPBACK) as host:
        limits = RelayLimits(duration, data, 8, 8, slot_seconds)
        relay, address = CircuitV2Protocol(host, limits, allow_hop=True), str(host.get_addrs()[0])
        async with background_trio_service(relay), open_world(**changes) as world:
            await relay.event_started.wait()
            bootstrap = [address, *world.network.bootstrap]
            world.network = world.network.model_copy(update={"bootstrap": bootstrap})
            yield world, Contact.from_hub(address)


@pytest.fixture
def _any_limit(monkeypatch):
    for name in ("LEAST_SLOT_SECONDS", "LEAST_CIRCUIT_SECONDS", "LEAST_CIRCUIT_BYTES"):
        monkeypatch.setattr(reservations, name, 0)
    monkeypatch.setattr("node.net.peers._RETRY_SECONDS", 0.05)


@pytest.mark.parametrize("key", [KEY, secp256k1.create_new_key_pair(b"s" * 32).private_key])
def test_a_reservation_lasts_until_the_earlier_of_its_two_expiries(key):
    def seconds(granted):
        relay = ID.from_pubkey(key.get_public_key())
        return pytest.approx(seconds_granted(granted, relay, PEER), abs=5)

    assert seconds(reservation(key)) == 1000
    assert seconds(reservation(key, expiration=int(time.time()) + 100)) == 100
    assert seconds(Reservation(expire=2**64 - 1)) == reservations.SLOT_SECONDS


@pytest.mark.parametrize(
    ("granted", "reason"),
    [
        (reservation(OTHER_KEY), "does not carry the relay's key"),
        (reservation(domain="libp2p-peer-record"), "wrongly signed"),
        (Reservation(expire=2**40, voucher=b"\xff"), "malformed"),
        (Reservation(expire=2**40, voucher=reservation().voucher + b"\x2a\x01x"), "wrongly signed"),
        (reservation(kind=b"\x03\x01"), "not for this node's slot"),
        (reservation(peer=b"another"), "not for this node's slot"),
        (reservation(relay=b"another"), "not for this node's slot"),
        (reservation(expiration=1), "has expired"),
        (Reservation(), "has expired"),
    ],
)
def test_a_bad_reservation_is_refused(granted, reason):
    with pytest.raises(UnusableRelayError, match=reason):
        seconds_granted(granted, peer_id(b"k" * 32), PEER)


def test_a_limit_must_leave_room_for_the_largest_requests():
    least = 2 * OPEN_MESSAGES * MAX_VERIFIER_MESSAGE_BYTES
    validate_limit(Limit(duration=600, data=least))
    with pytest.raises(UnusableRelayError, match=f"after {least - 1:,} bytes"):
        validate_limit(Limit(data=least - 1))
    with pytest.raises(UnusableRelayError, match="after 599 s, and jobs need at least 600 s"):
        validate_limit(Limit(duration=599))


async def test_a_circuit_ends_as_cut_before_its_time_is_up(autojump_clock):
    pipe, endings = Mock(receive=trio.sleep_forever, abandon=AsyncMock()), []
    link = CircuitLink(pipe, Limit(duration=50), is_initiator=True)
    link.on_end = endings.append
    with pytest.raises(ConnectionClosedError):
        await link.read(1)
    assert (trio.current_time(), endings) == (45, [True])


@pytest.mark.parametrize(
    ("sent", "arriving", "was_cut"),
    [
        (10, [b"x" * 10, BrokenStreamError("closed")], False),
        (30, [b"x" * 30, BrokenStreamError("closed")], True),
        (50, [b"x" * 41], True),
    ],
)
async def test_a_circuit_counts_both_directions_and_a_late_end_is_a_cut(sent, arriving, was_cut):
    pipe, endings = AsyncMock(is_finished=True), []
    pipe.receive.side_effect, pipe.send_some.side_effect = arriving, len
    link = CircuitLink(pipe, Limit(data=100), is_initiator=True)
    link.on_end = endings.append
    await link.write(bytes(sent))
    with pytest.raises(ConnectionClosedError):
        await link.read(100)
    assert endings == [was_cut]


@pytest.mark.slow
async def test_a_relay_gives_its_addresses_and_a_voucher_and_ends_the_slot_on_time(monkeypatch):
    async with open_world() as world, open_host(b"p" * 32, None) as host:
        named = "/dns4/localhost/tcp/4801"
        unfit = ("/ip4/169.254.0.1/tcp/1", "/dns4/localhost/tcp/99999")
        relay = await world.bootstrap(announce=(world.listen, named, *unfit))
        host.roster.follow(world.network)
        hub, own = Contact.from_hub(world.network.bootstrap[0]), relay.host.get_id()
        _, reply = await circuits._ask(host, hub, HopMessage(type=HopMessage.RESERVE))
        granted = reply.reservation
        assert not reply.HasField("limit")
        assert granted.expire == pytest.approx(time.time() + 3600, abs=30)
        addresses = [str(Multiaddr(each)) for each in granted.addrs]
        assert addresses == [f"{world.listen}/p2p/{own}", f"{named}/p2p/{own}"]
        envelope = unmarshal_envelope(granted.voucher)
        envelope.validate("libp2p-relay-rsvp")
        assert (ID.from_pubkey(envelope.public_key), envelope.payload_type) == (own, b"\x03\x02")
        voucher = Voucher(relay=own.to_bytes(), peer=PEER.to_bytes(), expiration=granted.expire)
        assert Voucher.FromString(envelope.raw_payload) == voucher

        monkeypatch.setattr(reservations, "SLOT_SECONDS", 0)
        with pytest.raises(UnusableRelayError, match="has expired"):
            await circuits.reserve(host, hub)
        with pytest.raises(PeerError, match="no reservation"):
            await circuits.connect(host, hub, PEER)


@pytest.mark.slow
@pytest.mark.usefixtures("_any_limit")
async def test_a_short_slot_is_renewed_in_time_and_a_limited_relay_is_listed_last():
    async with open_foreign_world(duration=600, slot_seconds=3) as (world, foreign):
        await world.bootstrap()
        miner = await world.start(MINER)
        await until(lambda: miner.overlay.relay_count == 2)
        expected = tuple(f"{relay}/p2p-circuit" for relay in reversed(world.network.bootstrap))
        assert miner.contact.places == expected
        slots = miner.overlay._slots
        first = slots[foreign.peer]
        with trio.fail_after(first.seconds):
            await until(lambda: slots[foreign.peer] is not first)


@pytest.mark.slow
@pytest.mark.usefixtures("_any_limit")
async def test_a_transfer_goes_on_over_new_circuits_when_a_relay_limits_their_bytes():
    members = [MINER.address, POSTER.address]
    async with open_foreign_world(data=500_000, members=members) as (world, _):
        miner, poster = await world.start(MINER), await world.start(POSTER)
        await until(lambda: miner.overlay.relay_count)
        used = set()
        for digit in "01234567":
            assert await poster.ask(miner.contact, digit * 70_000) == digit * 70_000
            used.update(poster.host.connections(miner.host.get_id()))
        assert len(used) >= 3


@pytest.mark.slow
@pytest.mark.usefixtures("_any_limit")
async def test_a_request_outlives_a_circuit_whose_time_is_up():
    asked = []

    async def answer_second_time(_caller, _request):
        asked.append(True)
        await until(lambda: len(asked) > 1)
        return b"done"

    async with open_foreign_world(duration=1) as (world, _):
        miner, poster = await world.start(MINER), await world.start(POSTER)
        await until(lambda: miner.overlay.relay_count)
        miner.peers.handle(ECHO, answer_second_time)
        assert await poster.ask(miner.contact) == "done"
        assert len(asked) > 1


@pytest.mark.slow
async def test_a_relay_with_the_usual_small_limit_is_refused_with_the_reason(caplog):
    reason = "the relay ends a circuit after 131,072 bytes"
    async with open_foreign_world(duration=120, data=1 << 17) as (world, foreign):
        await world.bootstrap()
        miner, poster = await world.start(MINER), await world.start(POSTER)
        await until(lambda: caplog.text.count(f"is not used as a relay: {reason}") >= 3)
        await until(lambda: miner.overlay.relay_count)
        assert miner.contact.places == (f"{world.network.bootstrap[1]}/p2p-circuit",)
        with pytest.raises(UnusableRelayError, match=reason):
            await circuits.connect(poster.host, foreign, miner.host.get_id())
        stale = replace(miner.contact, places=(f"{foreign.address}/p2p-circuit",))
        assert await poster.ask(stale) == "hello"
        found = await probe_reachability(world.network, MINER, LOOPBACK, Presence())
        assert any(f"is not a node of this network; {reason}" in line for line in found.tried)
