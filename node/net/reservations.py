"""A relay issues a reservation, and the peer that asked for it checks what the relay grants."""

import hashlib
import time
from collections.abc import Iterable
from contextlib import suppress

from google.protobuf.message import DecodeError
from libp2p.crypto.keys import PrivateKey
from libp2p.crypto.pb.crypto_pb2 import KeyType, PublicKey
from libp2p.peer.envelope import Envelope, make_unsigned, unmarshal_envelope
from libp2p.peer.id import ID
from libp2p.peer.pb.envelope_pb2 import Envelope as EnvelopeMessage
from libp2p.relay.circuit_v2.pb.circuit_pb2 import Limit, Reservation, Voucher
from libp2p.relay.circuit_v2.resources import RELAY_RSVP_DOMAIN, VOUCHER_PAYLOAD_TYPE
from multiaddr import Multiaddr

from market.base.errors import PeerError

SLOT_SECONDS = 3600
LEAST_SLOT_SECONDS = 10
"""A shorter reservation would keep the node busy with renewals."""
LEAST_CIRCUIT_SECONDS = 600
LEAST_CIRCUIT_BYTES = 256 << 20
"""A request starts again when its circuit ends, so several of the largest must fit in one."""


class UnusableRelayError(PeerError):
    """The relay agreed, but what it grants is invalid or too little for a job."""


def issue_reservation(key: PrivateKey, places: Iterable[str], peer: ID) -> Reservation:
    """Return a reservation for `peer` at the relay that has this key and is dialled at `places`."""
    public_key, expiry = key.get_public_key(), int(time.time()) + SLOT_SECONDS
    relay = ID.from_pubkey(public_key)
    voucher = Voucher(relay=relay.to_bytes(), peer=peer.to_bytes(), expiration=expiry)
    payload = voucher.SerializeToString()
    signature = key.sign(make_unsigned(RELAY_RSVP_DOMAIN, VOUCHER_PAYLOAD_TYPE, payload))
    envelope = Envelope(public_key, VOUCHER_PAYLOAD_TYPE, payload, signature)
    reservation = Reservation(expire=expiry, voucher=envelope.marshal_envelope())
    for place in places:
        # One malformed address would make rust-libp2p reject the whole reservation.
        with suppress(ValueError):
            reservation.addrs.append(Multiaddr(f"{place}/p2p/{relay}").to_bytes())
    return reservation


def seconds_granted(reservation: Reservation, relay: ID, peer: ID) -> float:
    """Check `peer`'s reservation, and return for how long it can be relied on.

    A voucher is optional. The addresses are ignored, since the peer already has one that works.
    """
    expiry = reservation.expire
    if reservation.voucher:
        expiry = min(expiry, _checked_voucher(reservation.voucher, relay, peer).expiration)
    if (seconds := expiry - time.time()) < LEAST_SLOT_SECONDS:
        raise UnusableRelayError(
            f"the relay's reservation has expired or lasts under {LEAST_SLOT_SECONDS} s. "
            "Check its clock and this machine's"
        )
    return min(seconds, SLOT_SECONDS)


def validate_limit(limit: Limit) -> None:
    """Refuse a limit under which a job's requests might never finish. Zero means no limit."""
    for stated, least, unit in (
        (limit.data, LEAST_CIRCUIT_BYTES, "bytes"),
        (limit.duration, LEAST_CIRCUIT_SECONDS, "s"),
    ):
        if 0 < stated < least:
            raise UnusableRelayError(
                f"the relay ends a circuit after {stated:,} {unit}, and jobs need at least "
                f"{least:,} {unit}. Raise its limit, or use another relay"
            )


def _checked_voucher(data: bytes, relay: ID, peer: ID) -> Voucher:
    try:
        if not _is_from(relay, EnvelopeMessage.FromString(data)):
            raise UnusableRelayError("the relay's voucher does not carry the relay's key")
        envelope = unmarshal_envelope(data)
        envelope.validate(RELAY_RSVP_DOMAIN)
        voucher = Voucher.FromString(envelope.raw_payload)
    except (DecodeError, ValueError):
        raise UnusableRelayError("the relay's voucher is malformed or wrongly signed") from None
    expected = VOUCHER_PAYLOAD_TYPE, relay.to_bytes(), peer.to_bytes()
    if (envelope.payload_type, voucher.relay, voucher.peer) != expected:
        raise UnusableRelayError("the relay's voucher is not for this node's slot at that relay")
    return voucher


def _is_from(relay: ID, envelope: EnvelopeMessage) -> bool:
    """Compare the key while it is bytes, since the parsers raise all sorts of errors at a bad one.

    After its two-byte prefix, a peer id holds a short key itself, and a long key's hash.
    """
    named = envelope.public_key
    key = PublicKey(key_type=KeyType.ValueType(named.Type), data=named.Data).SerializeToString()
    return relay.to_bytes()[2:] in (key, hashlib.sha256(key).digest())
