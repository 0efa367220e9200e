"""Whatever a peer sends, a decoder gives a value or raises `PeerError`."""

import json
import re
from contextlib import suppress
from random import Random

import pytest
from libp2p.stream_muxer.exceptions import MuxedStreamEOF

from market.base.blobs import Manifest
from market.base.errors import PeerError
from market.base.record import Record
from market.protocol import wire
from market.protocol.messages import Card, Offer
from market.protocol.signing import Signed, sign
from market.protocol.spec import Announcement, Posting
from node.net.host import Contact, peer_id
from node.net.pipe import Frames
from tests.parties import DOMAIN, POSTER, WALLET, make_spec, make_terms, named

METHODS = [value for value in vars(wire).values() if isinstance(value, wire.Method)]
RECORDS = sorted(
    {kind for m in METHODS for kind in (m.request, m.reply) if issubclass(kind, Record)}
    | {Manifest},
    key=lambda kind: kind.__name__,
)
CARD = sign(Card(peer=str(peer_id(bytes(32))), addresses=("/ip4/127.0.0.1/tcp/1",)), POSTER, DOMAIN)
TEXTS = (named("any"), WALLET, CARD.signature, "word", "ab" * 64)
"""One of them fits each pattern in the protocol."""
ODDITIES = (
    *(b"null", b"true", b"-1", b"0", b"1.5", b"1e999", b"NaN", b"[]", b"{}", b"[null]", b'""'),
    *(str(2**bits).encode() for bits in (63, 64, 128, 256)),
    *(b'"\\ud800"', b'"\\u0000"', '"é٣"'.encode(), b'"\xff"', b'"0x"', b'"' + b"1" * 100 + b'"'),
    *(b"9" * 5000, b"[" * 5000, b'{"":' * 500),
)


def example(schema, definitions):
    """A valid value, with every optional part present."""
    if "$ref" in schema:
        return example(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return example(choices[0], definitions)
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][0]
    match schema["type"]:
        case "object":
            fields = schema.get("properties", {"key": schema.get("additionalProperties")})
            return {name: example(field, definitions) for name, field in fields.items()}
        case "array":
            items = schema.get("prefixItems") or [schema["items"]] * schema.get("minItems", 1)
            return [example(item, definitions) for item in items]
        case "string":
            return next(text for text in TEXTS if re.search(schema.get("pattern", "word"), text))
        case "boolean":
            return True
    return max(schema.get("minimum", 1), 1)


def damaged(data, count):
    """Bytes flipped, cut out, cut off and repeated, and JSON values swapped for odd ones."""
    random = Random(0)
    values = [found.span(1) for found in re.finditer(rb'[:[]("[^"]*"|\w+)', data)]
    for _ in range(count):
        start = random.randrange(len(data))
        end = random.randint(start, len(data))
        yield data[:start] + random.randbytes(1) + data[start + 1 :]
        yield random.choice([data[:start], data[:start] + data[end:], data[:end] + data[start:]])
        start, end = random.choice(values or [(0, len(data))])
        yield data[:start] + random.choice(ODDITIES) + data[end:]


def signatures(record):
    if isinstance(record, Signed):
        yield record
    elif isinstance(record, Record | tuple):
        for part in record if isinstance(record, tuple) else dict(record).values():
            yield from signatures(part)


class Stream:
    """Gives its bytes a few at a time, and then ends. It is its own muxer."""

    peer_id = stream_id = None
    send_window = target_recv_window = 1 << 20

    def __init__(self, data=b""):
        self.data = data
        self.muxed_stream = self.muxed_conn = self.conn = self

    async def write(self, data):
        self.data += data

    async def read_stream(self, _stream_id, size):
        if not self.data:
            raise MuxedStreamEOF
        part, self.data = self.data[: min(size, 7)], self.data[min(size, 7) :]
        return part


def test_the_requests_are_found():
    assert {wire.DELIVER.request, wire.ACCUSE.reply} <= set(RECORDS)


@pytest.mark.parametrize("kind", RECORDS, ids=lambda kind: kind.__name__)
def test_a_damaged_request_or_reply(kind):
    schema = kind.model_json_schema()
    sound = kind.decode(json.dumps(example(schema, schema.get("$defs"))))
    checked, refused = set(), 0
    for data in damaged(sound.encode(), 150):
        try:
            decoded = kind.decode(data)
        except PeerError:
            refused += 1
            continue
        assert kind.decode(decoded.encode()) == decoded
        for signed in set(signatures(decoded)) - checked:
            checked.add(signed)
            with suppress(PeerError):
                signed.signer(DOMAIN)
    assert refused > 150


def test_a_damaged_announcement_is_refused_or_unchanged():
    terms = make_terms()
    offer = Offer(job=terms.digest(DOMAIN), auction=1, units=100, bond=5, expiry=2**40)
    posting = Posting(terms=terms, spec=make_spec(), card=CARD)
    sound = Announcement(posting=posting, offer=sign(offer, POSTER, DOMAIN))
    sound.validate_for(DOMAIN)
    for data in damaged(sound.encode(), 200):
        with suppress(PeerError):
            decoded = Announcement.decode(data)
            decoded.validate_for(DOMAIN)
            assert decoded == sound


def test_a_damaged_card_speaks_for_nobody_or_for_someone_else():
    sound = Contact.from_card(CARD, DOMAIN)
    for data in damaged(CARD.encode(), 200):
        with suppress(PeerError):
            contact = Contact.from_card(Signed[Card].decode(data), DOMAIN)
            assert contact == sound or contact.address != POSTER.address


@pytest.mark.parametrize("peer", ["", " ", "0", "1", "é", "\0", "1" * 128, "Qm", "z" * 128])
def test_a_signed_card_with_a_strange_peer(peer):
    card = sign(Card(peer=peer, addresses=("", "/", "\0")), POSTER, DOMAIN)
    with suppress(PeerError):
        contact = Contact.from_card(Signed[Card].decode(card.encode()), DOMAIN)
        assert {contact.peer: str(contact.peer)}


async def test_a_damaged_frame_is_refused_or_within_the_limit():
    sound = Stream()
    await Frames(sound).write("deliver", b"body")
    assert await Frames(Stream(sound.data)).read(4) == ("deliver", b"body")
    for data in damaged(sound.data, 300):
        with suppress(PeerError):
            assert len((await Frames(Stream(data)).read(4))[1]) <= 4
