"""Python and Solidity agree on random messages."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ledger.chain.account import MarketAccount
from ledger.chain.client import RevertedError
from ledger.chain.gas import Ceiling
from market.protocol.messages import Result, Verdict, Voucher
from market.protocol.signing import sign
from tests.ledger.chains import Deal
from tests.parties import MINER, VERIFIER, make_bid, make_terms, named

pytestmark = pytest.mark.slow
ADDRESSES = st.binary(min_size=20, max_size=20).map(lambda raw: "0x" + raw.hex())
DIGESTS = st.binary(min_size=32, max_size=32).map(lambda raw: "0x" + raw.hex())
COUNTS = st.lists(st.integers(0, 2**64 - 1), min_size=2, max_size=2).map(sorted)


@pytest.fixture(scope="module")
def deal(chain):
    """The job is free, so that its escrow covers any count."""
    return Deal(chain, terms={"fee": 0}, price=0, units=2**64 - 1)


@pytest.fixture(scope="module")
def trial(chain):
    """This account's calls run in the contract and leave no trace."""

    def call(transaction, _ceiling):
        with chain.view.chain.explained():
            chain.view.chain.web3.eth.call(transaction)

    return MarketAccount(chain.view, SimpleNamespace(address=None, send=call, ceiling=Ceiling()))


def altered(signed, **changes):
    return signed.model_copy(update={"message": signed.message.model_copy(update=changes)})


@settings(max_examples=12)
@given(st.lists(ADDRESSES, max_size=9), st.integers(0, 2**128 - 1), st.integers(0, 2**64 - 1))
def test_ids(chain, committee, large, small):
    domain, market = chain.network.domain, chain.view.market.functions
    terms = make_terms(committee=tuple(committee), budget=large, deadline=small, salt=named(small))
    bid = make_bid(terms, domain, price=large, units=small)
    assert "0x" + market.jobId(terms.to_struct()).call().hex() == terms.digest(domain)
    assert "0x" + market.leaseId(bid.to_struct()).call().hex() == bid.digest(domain)


@settings(max_examples=12)
@given(COUNTS, st.booleans())
def test_vouchers(deal, trial, counts, is_final):
    voucher = Voucher(lease=deal.lease.id, earned=counts[0], judged=counts[1], is_final=is_final)
    signed = sign(voucher, VERIFIER, deal.domain)
    trial.redeem(deal.lease, {VERIFIER.address: signed})
    with pytest.raises(RevertedError, match="BadSignature"):
        trial.redeem(deal.lease, {VERIFIER.address: altered(signed, is_final=not is_final)})


@settings(max_examples=12)
@given(COUNTS, st.lists(DIGESTS, min_size=5, max_size=5, unique=True))
def test_results_and_verdicts(deal, trial, counts, digests):
    task = {"lease": deal.lease.id, "assignment": digests[0]}
    result = sign(Result(**task, output=digests[1], state=digests[2]), MINER, deal.domain)
    replay = {"output": digests[3], "state": digests[4], "earned": counts[0], "judged": counts[1]}
    verdict = sign(Verdict(**task, **replay), VERIFIER, deal.domain)
    trial.slash(deal.lease, result, {VERIFIER.address: verdict})
    with pytest.raises(RevertedError, match=f"(?i)BadSignature .signer {MINER.address}"):
        trial.slash(deal.lease, altered(result, state=digests[0]), {VERIFIER.address: verdict})
    with pytest.raises(RevertedError, match=f"(?i)BadSignature .signer {VERIFIER.address}"):
        trial.slash(deal.lease, result, {VERIFIER.address: altered(verdict, state=digests[0])})
