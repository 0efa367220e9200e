import pytest
from eth_keys.constants import SECPK1_N
from eth_utils.address import to_checksum_address
from hypothesis import given
from hypothesis import strategies as st

from market.base.blobs import CHUNK_BYTES, Manifest, digest_of
from market.base.errors import PeerError
from market.protocol.lease import Delivery, Worklog
from market.protocol.messages import FRESH_STATE, Assignment, Result
from market.protocol.signing import Domain, sign
from tests.parties import (
    DOMAIN,
    MINER,
    STRANGER,
    answer,
    make_bid,
    make_lease,
    make_spec,
    make_task,
    named,
    next_order,
)


def new_worklog(**bid_changes):
    return Worklog(make_lease(**bid_changes), make_spec(), DOMAIN)


@pytest.mark.parametrize("other", [Domain(1, DOMAIN.market), Domain(31337, "0x" + "22" * 20)])
def test_a_signature_holds_on_one_chain_and_contract(other):
    signed = sign(make_bid(), MINER, DOMAIN)
    assert signed.signer(DOMAIN) == MINER.address
    with pytest.raises(PeerError):
        signed.signed_by(MINER.address, other)


def test_kinds_with_equal_bytes_have_different_digests():
    zero = FRESH_STATE
    assignment = Assignment(lease=zero, number=0, previous=zero, task=zero, state=zero)
    result = Result(lease=zero, assignment=zero, output=zero, state=zero)
    assert assignment.digest(DOMAIN) != result.digest(DOMAIN)


def test_signatures_that_the_contract_would_refuse_are_refused():
    # Else a cheat could sign results that are paid for but cannot be slashed.
    signed = sign(make_bid(), MINER, DOMAIN)
    raw = bytes.fromhex(signed.signature[2:])
    mirrored = (
        raw[:32] + (SECPK1_N - int.from_bytes(raw[32:64])).to_bytes(32) + bytes([55 - raw[64]])
    )
    for twin in (mirrored, raw[:64] + bytes([raw[64] - 27]), bytes(64) + b"\x1b"):
        with pytest.raises(PeerError):
            signed.model_copy(update={"signature": "0x" + twin.hex()}).signer(DOMAIN)


def test_a_worklog_takes_tasks_in_order_up_to_the_reserve():
    worklog = new_worklog(units=25)
    for _ in range(2):
        delivery = answer(next_order(worklog))
        worklog.validate_delivery(delivery)
        worklog = worklog.extended(delivery)
    worklog.validate_order(next_order(worklog, units=5, state=FRESH_STATE))
    with pytest.raises(PeerError, match="past the lease's reserve"):
        worklog.validate_order(next_order(worklog, units=6))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": STRANGER}, "not signed by"),
        ({"number": 1}, "0 is next"),
        ({"lease": named("other")}, "another lease"),
        ({"task": named("other")}, "another lease or task"),
        ({"state": named("forged")}, "state that the lease is not in"),
        ({"units": 11}, "over the job's limit"),
    ],
)
def test_a_worklog_refuses_a_bad_assignment(changes, message):
    worklog = new_worklog()
    with pytest.raises(PeerError, match=message):
        worklog.validate_order(next_order(worklog, **changes))


@pytest.mark.parametrize("lie", [{"key": STRANGER}, {"assignment": named(1)}, {"lease": named(1)}])
def test_a_worklog_refuses_a_result_for_something_else(lie):
    worklog = new_worklog()
    with pytest.raises(PeerError):
        worklog.validate_delivery(answer(next_order(worklog), **lie))


def test_a_second_history_cannot_borrow_the_firsts_later_assignments():
    # Else a slash for a late fraud in one history would vouch for an early one in the other.
    merged, decoy = new_worklog(), new_worklog()
    first = next_order(merged)
    merged = merged.extended(answer(first, output=named("poison")))
    decoy = decoy.extended(answer(first))
    with pytest.raises(PeerError, match="follows another result"):
        decoy.validate_order(next_order(merged))


def test_a_task_has_the_same_digest_after_travelling():
    task = make_task().model_copy(update={"parameters": {"b": (1, 2), "a": named(1), "c": 3}})
    assert type(task).decode(task.encode()).encode() == task.encode()


@given(st.data())
def test_a_damaged_delivery_is_the_peers_fault_or_unchanged(data):
    worklog = new_worklog()
    delivery = answer(next_order(worklog))
    damaged = bytearray(delivery.encode())
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        decoded = Delivery.decode(bytes(damaged))
        worklog.validate_delivery(decoded)
    except PeerError:
        return
    assert decoded == delivery


def test_a_manifest_is_bound_to_its_blob():
    blob = bytes(CHUNK_BYTES) + b"tail"
    manifest = Manifest.of([blob[:CHUNK_BYTES], blob[CHUNK_BYTES:]])
    assert manifest.digest == digest_of(blob)
    assert manifest.model_copy(update={"size": len(blob) + 1}).digest != digest_of(blob)
    with pytest.raises(PeerError):
        Manifest.decode(manifest.model_copy(update={"size": 1}).encode())


def test_an_address_takes_its_standard_checksum():
    for number in range(50):
        address = named(number)[:42]
        assert make_bid(wallet=address).wallet == to_checksum_address(address)
