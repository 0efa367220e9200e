"""Tests the bindings and the books against the compiled contracts."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from ledger.chain.contracts import Stake
from ledger.keys import new_key
from market.base.files import write_file
from market.protocol.lease import LeaseState, Worklog
from market.protocol.messages import Verdict
from market.protocol.signing import sign
from node.net.places import LOOPBACK
from node.operator.config import init_node
from node.operator.connecting import connect_node
from node.operator.rewards import claim_rewards, rewards_of
from node.runtime.context import node_peer
from node.system.home import Home
from tests.ledger.chains import CLOSING_FEE, Deal
from tests.parties import VERIFIER, answer, make_spec, named, next_order, true_result

pytestmark = pytest.mark.slow


def test_a_final_voucher_pays_and_frees_the_bond(chain):
    deal = Deal(chain)
    deal.finish(100)
    totals = deal.close()
    assert (totals["pay"], totals["fee"], totals["unbond"]) == (700, 100 + CLOSING_FEE, 4000)
    assert claim_rewards(deal.miner, deal.wallet) == chain.view.balance(deal.wallet) == 700
    assert claim_rewards(deal.miner, deal.wallet) == 0


def test_a_verdict_slashes(chain):
    deal = Deal(chain)
    order = next_order(Worklog(deal.lease, make_spec(), deal.domain))
    fake = answer(order, domain=deal.domain, output=named("fake"))
    verdict = Verdict(**true_result(order, deal.domain).model_dump(), earned=0, judged=10)
    verdicts = {VERIFIER.address: sign(verdict, VERIFIER, deal.domain)}
    deal.poster.account.slash(deal.lease, fake.result, verdicts)
    totals = deal.close()
    assert (totals["pay"], totals["refund"]) == (0, deal.terms.budget)
    assert (totals["compensation"], totals["burn"]) == (10 + CLOSING_FEE, 3990 - CLOSING_FEE)
    assert deal.poster.books.lease(deal.lease.id).state is LeaseState.SLASHED


def test_a_miner_is_paid_and_freed_when_everyone_else_vanishes(chain):
    deal = Deal(chain)
    deal.miner.books.store_voucher(VERIFIER.address, deal.voucher(30))
    deal.outlive(chain)
    assert claim_rewards(deal.miner, deal.wallet) == chain.view.balance(deal.wallet) == 210
    assert deal.close()["refund"] == 10**6 - 210 - CLOSING_FEE
    assert deal.poster.books.lease(deal.lease.id).state is LeaseState.EXPIRED


def test_two_miners_with_one_wallet_both_stake_and_are_credited(chain):
    first = Deal(chain)
    second = Deal(chain, miner=new_key(), wallet=first.wallet)
    for deal, units in ((first, 10), (second, 20)):
        assert chain.view.stake_of(deal.miner.key.address).bonded >= deal.lease.bid.bond
        deal.finish(units)
    assert rewards_of(first.miner, first.wallet).claimable == 210
    assert (first.close()["pay"], second.close()["pay"]) == (70, 140)
    with ThreadPoolExecutor(2) as pool:
        claimed = pool.map(lambda deal: claim_rewards(deal.miner, deal.wallet), (first, second))
    assert sorted(claimed) == [0, 210]
    assert chain.view.balance(first.wallet) == 210


def test_the_keystore_alone_restores_identity_stake_and_rewards(chain, tmp_path):
    wallet, root = new_key().address, tmp_path / "home"

    def install():
        files = init_node(root / "node.toml", {"wallet": wallet, "network": chain.home.network})
        return connect_node(Home(root), files)

    before = install()
    paid, running = (Deal(chain, miner=before.key, wallet=wallet) for _ in range(2))
    paid.finish(10)
    saved = {path: path.read_bytes() for path in root.glob("node.key.*")}
    shutil.rmtree(root)
    for path, content in saved.items():
        write_file(path, content)

    after = install()
    assert node_peer(after.key, LOOPBACK) == node_peer(before.key, LOOPBACK)
    assert after.view.stake_of(after.key.address) == Stake(free=4000, bonded=4000)
    assert claim_rewards(after, wallet) == 70
    assert after.books.leases_of_miner(after.key.address)[1] == running.lease
    after.account.unstake(4000)
