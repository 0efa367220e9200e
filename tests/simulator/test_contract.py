"""The simulator's model of the market answers random calls as the compiled contract does."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import astuple, replace
from random import Random

import pytest
from eth_account import Account

from ledger.books import PaymentKind
from ledger.chain.client import RevertedError, artifact
from ledger.chain.contracts import MarketAccount
from ledger.chain.gas import Ceiling
from market.protocol.lease import Lease, LeaseState
from market.protocol.messages import Result, Verdict, Voucher
from market.protocol.signing import sign
from tests.ledger.conftest import chain  # noqa: F401
from tests.parties import MINER, POSTER, STRANGER, WALLET, make_bid, make_terms, named
from tests.simulator.contract import Contract, Reverted

pytestmark = pytest.mark.slow
ROUNDS, CALLS_A_ROUND = 5, 100
BURN = "0x000000000000000000000000000000000000dEaD"
ZERO = "0x" + "00" * 20
MINERS = (MINER, STRANGER)
SENDERS = (POSTER, *MINERS)
MEMBERS = sorted(
    (Account.from_key(bytes([n]) * 32) for n in range(5, 8)), key=lambda key: key.address.lower()
)
ACCOUNTS = (WALLET, *(key.address for key in (*SENDERS, *MEMBERS)))
WEIGHTS = {
    "stake": 1,
    "unstake": 1,
    "open": 2,
    "hire": 5,
    "redeem": 6,
    "slash": 4,
    "expire": 1,
    "close": 1,
    "claim": 1,
}
HAVE_A_SENDER = {"stake", "unstake", "open", "hire", "close"}
# One error is the constructor's, and `MarketAccount` cannot cause the other.
UNREACHABLE = {"NotAToken", "LengthMismatch"}


class Impersonator:
    """Stands in for a `Sender`, and is several times faster because anvil needs no signature."""

    ceiling = Ceiling()
    turn = wait_for_price = nullcontext

    def __init__(self, client, address):
        self.client, self.address = client, address
        client.ask("anvil_impersonateAccount", address)

    def send(self, call, _ceiling=None):
        call = {**call, "from": self.address, "gas": hex(3_000_000)}
        with self.client.explained():
            self.client.web3.eth.call(call)
        self.client.ask("eth_sendTransaction", call)
        self.client.ask("evm_mine")


class Player:
    """Makes up the arguments of calls. Most are valid, and the rest have a flaw or two."""

    def __init__(self, model, seed):
        self.model, self.random = model, Random(seed)
        self.jobs, self.bids = [], []

    def stake(self):
        return self.random.choice(MINERS).address, self.random.randrange(20_000)

    def unstake(self):
        miner = self.random.choice(MINERS).address
        free = self.model.stake_of(miner)[0]
        return miner, self.random.choice([free // 4, free // 4, free, free + 1])

    def open(self):
        pick = self.random.choice
        committee = tuple(key.address for key in MEMBERS[: pick([1, 2, 3, 3, 3])])
        values = {
            "committee": committee,
            "threshold": len(committee) // 2 + 1,
            "budget": pick([3000, 10**5, 10**5]),
            "fee": pick([0, 1, 3]),
            "deadline": self.model.now + pick([0, 100, 100]),
            "salt": self._salt(),
        }
        flaws = [
            {"threshold": len(committee) // 2},
            {"threshold": len(committee) + 1},
            {"committee": committee[::-1]},
            {"committee": (self.model.domain.market, *committee[1:])},
            {"deadline": self.model.now - 1},
        ]
        is_repeat = self.jobs and self._sometimes()
        terms = pick(self.jobs) if is_repeat else make_terms(**values | self._flaw(flaws, 0.4))
        self.jobs.append(terms)
        return self._poster(), terms

    def hire(self):
        terms = self._job()
        return self._poster(), terms, [self._bid(terms) for _ in range(self.random.randint(1, 3))]

    def redeem(self):
        lease, is_final = self._lease(), self.random.random() < 0.4
        flaws = [{"is_final": not is_final}]
        return lease, self._tallies(lease, Voucher, is_final, flaws, is_final=is_final)

    def slash(self):
        lease = self._lease()
        replayed = {"assignment": named("order"), "output": named(1), "state": named(2)}
        lie = self.random.choice([{"output": named(3)}, {"state": named(3)}] * 4 + [{}])
        result = Result(**{"lease": lease.id} | replayed | lie | self._flaw([{"lease": named(4)}]))
        miner = next(key for key in MINERS if key.address == lease.bid.miner)
        flaws = [{name: named(5)} for name in replayed]
        verdicts = self._tallies(lease, Verdict, True, flaws, **replayed)
        return lease, self._sign(result, miner), verdicts

    def expire(self):
        return (self._lease(),)

    def close(self):
        return self.random.choice(SENDERS).address, self._job()

    def claim(self):
        return (self.random.choice(ACCOUNTS),)

    def _bid(self, terms):
        if self.bids and self._sometimes():
            return self.random.choice(self.bids[-3:])
        miner, domain = self.random.choice(MINERS), self.model.domain
        values = {
            "miner": miner.address,
            "price": self.random.randint(0, terms.max_price),
            "units": self.random.randint(1, 200),
            "bond": self.random.randrange(2000),
            "expiry": self.model.now,
            "salt": self._salt(),
        }
        flaws = [
            {"job": named("another job")},
            {"price": terms.max_price + 1},
            {"wallet": ZERO},
            {"wallet": domain.market},
            {"expiry": self.model.now - 1},
            {"units": 10**6},
            {"bond": self.model.stake_of(miner.address)[0] + 1},
        ]
        bid = make_bid(terms, domain, **values | self._flaw(flaws, 0.3))
        self.bids.append(self._sign(bid, miner))
        return self.bids[-1]

    def _tallies(self, lease, kind, must_agree, flaws, **fields):
        flaws = [*flaws, {"lease": named(6)}, {"judged": lease.bid.units + 1}, {"earned": 10**6}]
        agreed, tallies = self._counts(lease), {}
        for key in self.random.sample(MEMBERS, self.random.choice([1, 2, 3, 3, 3])):
            counts = agreed if must_agree and not self._sometimes() else self._counts(lease)
            message = kind(**{"lease": lease.id} | fields | counts | self._flaw(flaws))
            tallies[key.address] = self._sign(message, key)
        return tallies

    def _counts(self, lease):
        earned, judged = sorted(self.random.randint(0, lease.bid.units) for _ in range(2))
        return {"earned": earned, "judged": judged}

    def _job(self):
        opened = [job for job in self.jobs if job.digest(self.model.domain) in self.model.open_jobs]
        usual = opened[-2:] if opened and not self._sometimes() else self.jobs
        return self.random.choice(usual or [make_terms()])

    def _lease(self):
        leases = list(self.model.leases.values())
        opened = [lease for lease in leases if lease.is_open]
        if not leases:
            bid = make_bid(domain=self.model.domain)
            return Lease(bid.digest(self.model.domain), make_terms(), bid)
        lease = self.random.choice(opened if opened and not self._sometimes() else leases)
        return replace(lease, **self._flaw([{"terms": make_terms()}]))

    def _poster(self):
        return (STRANGER if self._sometimes() else POSTER).address

    def _sign(self, message, key):
        signed = sign(message, POSTER if self.random.random() < 0.03 else key, self.model.domain)
        return signed.model_copy(update=self._flaw([{"signature": "0x" + "00" * 65}], 0.02))

    def _salt(self):
        return named(self.random.random())

    def _sometimes(self):
        return self.random.random() < 0.12

    def _flaw(self, flaws, chance=0.05):
        return self.random.choice(flaws) if self.random.random() < chance else {}


class Comparison:
    """Makes each call on both the model and the chain, whose clock moves only when told to."""

    def __init__(self, local):
        self.local, self.view = local, local.view
        self.model = Contract(local.network.domain, self.view.claim_window())
        self.reached = Counter()
        for key in SENDERS:
            local.faucet.pour(key.address)
        self.accounts = {
            key.address: MarketAccount(self.view, Impersonator(self.view.chain, key.address))
            for key in SENDERS
        }
        self.balances = {account: self.view.balance(account) for account in ACCOUNTS}
        local.rpc("evm_setAutomine", False)
        local.rpc("anvil_setBlockTimestampInterval", 0)
        self.set_time(self.view.chain.now() + 10)

    def set_time(self, now):
        self.model.now = now
        self.local.rpc("evm_setNextBlockTimestamp", now)
        self.local.mine()

    def call(self, function, *arguments):
        sender, *rest = arguments if function in HAVE_A_SENDER else (STRANGER.address, *arguments)
        before = self.model.copy()
        expected = refusal(getattr(self.accounts[sender], function), rest)
        assert refusal(getattr(self.model, function), arguments) == expected, (function, arguments)
        self.reached[expected or function] += 1
        if expected:
            assert vars(self.model) == vars(before)
        else:
            self.compare_changes(before)

    def compare_changes(self, before):
        """Compare what differs from `before`. An empty model thus has everything compared."""
        model, view = self.model, self.view
        for job, escrow in model.escrows.items() - before.escrows.items():
            assert astuple(view.job_state(job)) == (job in model.open_jobs, escrow)
        for lease, paid in model.paid.items() - before.paid.items():
            assert view.lease_state(lease) == (1 if model.leases[lease].is_open else 2, *paid)
        for miner, stake in model.stakes.items() - before.stakes.items():
            assert astuple(view.stake_of(miner)) == stake
        for account, credit in model.credits.items() - before.credits.items():
            assert view.credit(account) == credit

    def compare_balances(self):
        model, view = self.model, self.view
        assert (view.balance(model.domain.market), view.balance(BURN)) == (model.held, model.burned)
        for account, balance in self.balances.items():
            assert view.balance(account) - balance == model.tokens[account]
            assert view.credit(account) == model.credits[account]

    def compare_books(self):
        books = self.local.connect(funded=False).books
        books.follow(self.view)
        assert {lease: books.lease(lease) for lease in self.model.leases} == self.model.leases
        compensation = Counter()
        for payment in (each for job in self.model.escrows for each in books.payments(job)):
            if payment.kind == PaymentKind.COMPENSATION:
                compensation[payment.lease] += payment.amount
        assert compensation == Counter(self.model.compensation)


def refusal(call, arguments):
    try:
        call(*arguments)
    except (Reverted, RevertedError) as error:
        return error.name
    return None


def test_the_model_agrees_with_the_compiled_contract(chain):  # noqa: F811
    both = Comparison(chain)
    model, player = both.model, Player(both.model, seed=1)
    for _ in range(ROUNDS):
        start = model.now
        last_claim = start + 100 + model.claim_window
        # The clock stops at the last second of each period, and at the first one after it.
        times = {65: start + 100, 72: start + 101, 82: last_claim, 90: last_claim + 1}
        for miner in MINERS:
            both.call("stake", miner.address, 20_000)
        for number in range(CALLS_A_ROUND):
            if number in times:
                both.set_time(times[number])
                both.call("expire", *player.expire())
            (function,) = player.random.choices(list(WEIGHTS), WEIGHTS.values())
            function = "open" if number < 3 else function
            both.call(function, *getattr(player, function)())
        both.compare_balances()
    both.compare_changes(Contract(model.domain, model.claim_window))
    both.compare_books()

    errors = {entry["name"] for entry in artifact("Market")["abi"] if entry["type"] == "error"}
    libraries = {"InvalidShortString", "StringTooLong", "SafeERC20FailedOperation"}
    assert set(both.reached) == set(WEIGHTS) | errors - libraries - UNREACHABLE
    assert {lease.state for lease in model.leases.values()} == set(LeaseState)
    assert model.burned
    assert any(model.compensation.values())
