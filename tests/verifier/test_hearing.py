"""What a verifier makes of the results and attestations that a live lease's caller shows it."""

import pytest

from ledger.books import Books
from market.base.errors import PeerError
from market.protocol.attestation import attestation, validate_evidence
from market.protocol.lease import Delivery
from market.protocol.signing import sign
from tests.parties import DOMAIN, MINER, POSTER, answer, named, next_order, true_result
from tests.verifier.audits import audit, history


@pytest.fixture
def books(tmp_path):
    return Books(tmp_path / "books.sqlite")


def attested(order, output=None, key=MINER):
    claim = attestation(order, output or true_result(order).output, DOMAIN)
    return Delivery(order=order, result=sign(claim, key, DOMAIN))


def shown(sealed, output=None, units=10):
    """The caller's log: so many sealed tasks, and the attestation of the next."""
    log = history(sealed)
    return [*log.deliveries, attested(next_order(log, units), output)]


def test_an_attestation_is_evidence_and_never_a_result():
    """As a result it would convict its miner, since it names no state."""
    log = history(2)
    validate_evidence(log, delivery := attested(next_order(log)))
    with pytest.raises(PeerError, match="answers another assignment"):
        log.validate_delivery(delivery)


def test_a_caller_cannot_make_evidence_of_its_own():
    log = history(2)
    order, other = next_order(log), next_order(log, units=3)
    for forged in (
        attested(order, named("false"), POSTER),
        Delivery(order=other, result=attested(order).result),
        attested(next_order(history(1))),
        attested(next_order(log, state=named("another state"))),
    ):
        with pytest.raises(PeerError):
            validate_evidence(log, forged)


@pytest.mark.parametrize("opens", [True, False])
@pytest.mark.parametrize(("sealed", "units"), [(0, 3), (20, 3), (20, 10), (30, 10)])
async def test_no_true_attestation_costs_a_miner_anything(books, sealed, units, opens):
    auditor, _ = await audit(books, history(30), opens=opens)
    await auditor.hear(evidence := shown(sealed, units=units))
    assert await auditor.judge(evidence) is None
    assert (await auditor.final_voucher()).message.earned == 300


async def test_evidence_that_agrees_with_the_log_is_not_replayed(books):
    auditor, replayer = await audit(books, history(30))
    replayer.replays.clear()
    await auditor.hear(shown(29))
    assert not replayer.replays


@pytest.mark.parametrize("sealed", [0, 20, 30])
async def test_a_false_attestation_convicts_though_every_result_is_true(books, sealed):
    auditor, _ = await audit(books, history(30))
    await auditor.hear(evidence := shown(sealed, named("false")))
    verdict, claim = auditor.conviction.verdict.message, evidence[-1].result.message
    assert auditor.conviction.bad == evidence[-1]
    assert (verdict.assignment, verdict.state) == (claim.assignment, claim.state)
    assert (verdict.earned, verdict.judged) == (10 * sealed, 10 * sealed + 10)


async def test_a_result_that_only_the_caller_was_given_convicts(books):
    auditor, _ = await audit(books, history(30))
    log = history(20)
    await auditor.hear([*log.deliveries, answer(next_order(log), state=named("forged"))])
    assert auditor.conviction.bad.number == 20


async def test_a_true_attestation_exposes_a_false_result_that_the_sample_missed(books, tmp_path):
    _, honest = await audit(Books(tmp_path / "other.sqlite"), history(30))
    missed = max(set(range(30)) - set(honest.replays))
    auditor, _ = await audit(books, history(missed + 1, {missed: {"output": named("false")}}))
    assert auditor.conviction is None
    await auditor.hear(shown(missed))
    assert auditor.conviction.bad.number == missed
