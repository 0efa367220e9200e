"""A verifier's proof holds for its own replays, and for nobody else's."""

from random import Random

import pytest

from market.base.errors import PeerError
from market.protocol.lease import Party, Worklog
from market.protocol.proofs import is_full_share, is_owed, is_valid, make_proof
from market.protocol.signing import sign
from tests.parties import DOMAIN, STRANGER, VERIFIER, computed, named
from tests.verifier.audits import history

LOG = history(12)
SECRETS = {each.result.message.assignment: computed(each.order).secret for each in LOG.deliveries}


def prove(secrets, key=VERIFIER):
    return make_proof(Party(key, key.address, DOMAIN, (), poll=1), LOG, secrets)


def holds(proof, lease=LOG.lease):
    results = [LOG.deliveries[number].result.message for number in proof.tasks]
    return is_valid(proof, results, lease, LOG.spec, DOMAIN)


def restated(proof, key=VERIFIER, **changes):
    audit = sign(proof.audit.message.model_copy(update=changes), key, DOMAIN)
    return proof.model_copy(update={"audit": audit})


def test_a_proof_names_the_tasks_whose_secrets_are_known():
    some = dict(list(SECRETS.items())[::5])
    guessed = dict.fromkeys(SECRETS, named("guess")) | some
    assert prove(some) == prove(guessed)
    assert prove(some).tasks == (0, 5, 10)
    assert holds(prove(some))


@pytest.mark.parametrize("tasks", [(0, 5), (0, 5, 10, 11), (0, 5, 10, 10), (0, 5, 9)])
def test_a_proof_holds_for_no_other_tasks(tasks):
    assert not holds(restated(prove(dict(list(SECRETS.items())[::5])), tasks=tasks))


def test_another_member_cannot_copy_a_proof():
    terms = LOG.lease.terms.model_copy(update={"committee": (VERIFIER.address, STRANGER.address)})
    lease = type(LOG.lease)(LOG.lease.id, terms, LOG.lease.bid)
    assert holds(prove(SECRETS, STRANGER), lease)
    assert not holds(restated(prove(SECRETS), STRANGER, member=STRANGER.address), lease)
    assert not holds(prove(SECRETS, STRANGER))


def test_a_result_cannot_be_passed_off_with_its_witness_folded_into_its_state():
    first = LOG.deliveries[0]
    folded = {"state": first.result.message.signed_state, "witness": None}
    result = first.result.model_copy(
        update={"message": first.result.message.model_copy(update=folded)}
    )
    assert result.is_from(LOG.lease.bid.miner, DOMAIN)
    with pytest.raises(PeerError, match="another version"):
        Worklog(LOG.lease, LOG.spec, DOMAIN).validate_delivery(
            first.model_copy(update={"result": result})
        )


@pytest.mark.parametrize("coverage", [10_000, 50_000, 333_333, 1_000_000])
def test_a_sample_that_is_topped_up_is_a_full_share_at_every_length(coverage):
    random, replayed = Random(coverage), set()
    for number in range(400):
        if random.random() < 0.01 or is_owed(replayed, number, coverage):
            replayed.add(number)
        assert is_full_share(replayed, number + 1, coverage)


def test_replaying_too_little_or_only_the_start_is_no_full_share():
    assert not is_full_share(range(0, 200, 40), 200, 50_000)
    assert not is_full_share(range(10), 200, 50_000)
    assert not is_full_share((), 1, 50_000)
