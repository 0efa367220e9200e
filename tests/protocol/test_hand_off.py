"""What a coordinator earns, takes and drops, and what its poster believes."""

from dataclasses import replace

import pytest

from market.base.blobs import digest_of
from market.base.errors import PeerError
from market.protocol import hand_off as rules
from market.protocol.confirming import Claim
from market.protocol.coordinator_wire import Capacity, Handover, HeldResults, JournalPlace
from market.protocol.hand_off import DiskUse, UnconfirmedError
from market.protocol.lease import Contribution, LeaseState, Worklog
from market.protocol.messages import HandOff
from tests.parties import (
    DOMAIN,
    MINER,
    STRANGER,
    VERIFIER,
    WALLET,
    answer,
    make_lease,
    make_spec,
    make_terms,
    named,
    next_order,
)

JOB = make_terms().digest(DOMAIN)
AGREED = HandOff(job=JOB, sponsor=WALLET, coordinator=VERIFIER.address, fee=5)
LEASE = replace(make_lease(), terms=make_terms(threshold=2))
DELIVERY = answer(next_order(Worklog(LEASE, make_spec(), DOMAIN)))
RESULT = DELIVERY.result.message.digest(DOMAIN)
TRUE = Contribution(delivery=DELIVERY, units=10)
HOLDS, LACKS = HeldResults(units={RESULT: 10}), HeldResults(units={})
CLAIM = Claim(contribution=TRUE, owners=(MINER.address, WALLET), answer=named("answer"))


def closed(sound):
    return replace(LEASE, state=LeaseState.FINISHED, sound=sound)


@pytest.mark.parametrize("units", [1, 7, 10**6])
def test_the_fee_pays_a_tenth_of_the_going_price_and_the_gas_of_any_job(units):
    going, closing = 10**15, 10**14
    total = units * rules.coordinator_fee(1000 * going, closing, make_spec(), 3, units)
    assert 0 <= total - (units * going // 10 + 5 * closing) < units


@pytest.mark.parametrize(
    ("changes", "agreed", "reason"),
    [
        ({}, None, "chain does not show"),
        ({}, AGREED.model_copy(update={"coordinator": STRANGER.address}), "chain does not show"),
        ({}, AGREED.model_copy(update={"fee": 4}), "below the network's"),
        ({"spec": make_spec(effort=1)}, AGREED, "not the job's"),
        ({"terms": make_terms(shards=0)}, AGREED, "shards"),
        ({"units": 10**6}, AGREED, "cannot pay"),
        (
            {"spec": (s := make_spec(kind="stage")), "terms": make_terms(spec=s.digest)},
            AGREED,
            "cannot be handed off",
        ),
    ],
)
def test_a_coordinator_takes_only_a_job_that_pays_it(changes, agreed, reason):
    blobs = {"key": JOB, "plan": JOB, "blobs": JOB, "disk": 1, "units": 100}
    request = Handover(terms=make_terms(), spec=make_spec(), **blobs)
    rules.validate_handover(request, AGREED, VERIFIER.address, 5)
    with pytest.raises(PeerError, match=reason):
        rules.validate_handover(request.model_copy(update=changes), agreed, VERIFIER.address, 5)


def test_a_job_needs_a_place_and_its_disk():
    room = Capacity(jobs=1, disk=100, keep_seconds=1)
    assert rules.lack_of_capacity(room, 100) is None
    assert "disk" in rules.lack_of_capacity(room, 101)
    assert "as many jobs" in rules.lack_of_capacity(room.model_copy(update={"jobs": 0}), 1)


def test_only_a_job_that_outgrew_its_estimate_is_dropped_and_only_from_a_full_disk():
    jobs = {"small": DiskUse(stated=50, used=10), "grown": DiskUse(stated=10, used=40)}
    assert (rules.free_disk(100, jobs), rules.overgrown(100, jobs)) == (10, set())
    assert (rules.free_disk(80, jobs), rules.overgrown(80, jobs)) == (0, {"grown"})


def test_a_journal_comes_in_whole_lines_and_from_its_start_once_rewritten(monkeypatch):
    def page(held):
        place = JournalPlace(job=JOB, offset=len(held), digest=digest_of(held))
        found = rules.journal_page(b"one\ntwo\nthree\nhal", place)
        return found.offset, found.lines, found.is_last

    monkeypatch.setattr(rules, "PAGE_BYTES", 5)
    assert page(b"") == page(b"uno\n") == page(b"x" * 99) == (0, "one\ntwo\n", False)
    assert page(b"one\ntwo\n") == (8, "three\n", True)
    assert page(b"one\ntwo\nthree\n") == (14, "", True)


@pytest.mark.parametrize("lease", [LEASE, closed(10)])
def test_one_other_verifier_of_three_bears_a_result_out(lease):
    rules.validate_contribution(TRUE, lease, [None, HOLDS], DOMAIN)
    with pytest.raises(UnconfirmedError):
        rules.validate_contribution(TRUE, lease, [None, LACKS], DOMAIN)


@pytest.mark.parametrize(
    ("contribution", "lease", "others", "reason"),
    [
        (TRUE, None, [HOLDS, HOLDS], "no lease of this job"),
        (TRUE, make_lease(miner=STRANGER.address), [HOLDS, HOLDS], "not signed by"),
        (TRUE, closed(9), [HOLDS, HOLDS], "not paid as sound"),
        (TRUE.model_copy(update={"units": 9}), closed(9), [HOLDS, HOLDS], "never received"),
        (TRUE, closed(10), [LACKS, LACKS], "never received"),
    ],
)
def test_a_result_that_the_chain_or_the_verifiers_deny_is_false(
    contribution, lease, others, reason
):
    with pytest.raises(PeerError, match=reason):
        rules.validate_contribution(contribution, lease, others, DOMAIN)


def test_a_coordinator_cannot_make_up_what_confirms_an_output():
    def validate(confirm, *claims, lease=LEASE, held=HOLDS):
        rules.validate_claims(confirm, claims, {lease.id: lease}, {lease.id: [held, LACKS]}, DOMAIN)

    replayed = CLAIM.model_copy(update={"is_replayed": True})
    validate("miner", replayed, held=HOLDS.model_copy(update={"replayed": {RESULT}}))
    validate("replay", replayed, lease=closed(10))
    for confirm, lease in (("miner", closed(10)), ("replay", LEASE)):
        with pytest.raises(PeerError, match="did not replay"):
            validate(confirm, replayed, lease=lease)
    with pytest.raises(PeerError, match="confirms its own"):
        validate("miner", CLAIM, CLAIM)
    with pytest.raises(PeerError, match="another miner"):
        validate("miner", CLAIM, CLAIM.model_copy(update={"owners": (STRANGER.address,)}))
