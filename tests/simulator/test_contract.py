"""The simulator's model of the market answers random calls as the compiled contract does."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import astuple, replace
from random import Random

import pytest
from eth_account import Account

from ledger.chain.account import MarketAccount
from ledger.chain.client import RevertedError, artifact
from ledger.chain.gas import Ceiling
from market.protocol.lease import Lease, LeaseState
from market.protocol.messages import Committee, HandOff, Result, Verdict, Voucher
from market.protocol.signing import sign
from tests.ledger.conftest import chain  # noqa: F401
from tests.parties import MINER, POSTER, STRANGER, VERIFIER, WALLET, make_bid, make_terms, named
from tests.simulator.contract import Contract, Reverted

pytestmark = pytest.mark.slow
ROUNDS, CALLS_A_ROUND = 6, 100
BURN = "0x000000000000000000000000000000000000dEaD"
ZERO = "0x" + "00" * 20
MINERS = (MINER, STRANGER)
SENDERS = (POSTER, *MINERS)
MEMBERS = sorted(
    (Account.from_key(bytes([n]) * 32) for n in range(5, 8)), key=lambda key: key.address.lower()
)
KEYS = {key.address: key for key in (*SENDERS, *MEMBERS, VERIFIER)}
ACCOUNTS = (WALLET, *KEYS)
WEIGHTS = {
    "stake": 2,
    "unstake": 2,
    "change_owner": 1,
    "change_committee": 1,
    "open": 3,
    "dismiss": 1,
    "hire": 8,
    "redeem": 8,
    "slash": 6,
    "expire": 1,
    "close": 1,
    "claim": 1,
}
# One error is the constructor's, and the testnet's token causes none.
UNREACHABLE = {"NotAToken", "ShortDeposit", "ReentrancyGuardReentrantCall"}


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
        miner = self.random.choice(MINERS).address
        return self._owner(miner), self.random.randrange(20_000), miner

    def unstake(self):
        miner = self.random.choice(MINERS).address
        free = self.model.stake_of(miner)[0]
        return self._owner(miner), self.random.choice([free // 4, free // 4, free, free + 1]), miner

    def change_owner(self):
        miner = self.random.choice(MINERS).address
        return self._owner(miner), miner, self.random.choice([miner, POSTER.address, ZERO])

    def change_committee(self):
        members = tuple(key.address for key in MEMBERS[: self.random.choice([1, 2, 3, 3, 3])])
        size, model = len(members), self.model
        values = {"members": members, "threshold": size // 2 + 1, "peers": ("peer",) * size}
        flaws = [
            {"threshold": size // 2},
            {"threshold": size + 1},
            {"members": (model.domain.market, *members[1:])},
            {"peers": ()},
            {"epoch": model.epoch},
        ]
        change = Committee(**{"epoch": model.epoch + 1} | values | self._flaw(flaws, 0.5))
        signed = [self._sign(change, KEYS[member]) for member in model.committee]
        return self._anyone(), change, [None if self._sometimes() else each for each in signed]

    def open(self):
        pick, model = self.random.choice, self.model
        values = {
            "committee": model.committee,
            "threshold": model.threshold,
            "budget": pick([3000, 10**5, 10**5]),
            "max_price": pick([0, 10, 10, 10]),
            "fee": pick([0, 1, 3]),
            "deadline": model.now + pick([0, 100, 100]),
            "salt": self._salt(),
        }
        flaws = [
            {"threshold": model.threshold + 1},
            {"committee": (POSTER.address,)},
            {"deadline": model.now - 1},
        ]
        is_repeat = self.jobs and self._sometimes()
        terms = pick(self.jobs) if is_repeat else make_terms(**values | self._flaw(flaws, 0.2))
        self.jobs.append(terms)
        plan = pick([0, 1, 50, 500])
        if self.random.random() < 0.6:
            return self._in_charge(terms), terms, plan
        parties = {"sponsor": MINER.address, "coordinator": terms.committee[0], "fee": 2}
        flaws = [{"coordinator": WALLET}, {"job": named("another job")}, {"sponsor": WALLET}]
        hand_off = HandOff(**{"job": terms.digest(model.domain)} | parties | self._flaw(flaws, 0.2))
        return MINER.address, terms, plan, self._sign(hand_off, POSTER)

    def dismiss(self):
        terms = self._job()
        return self._in_charge(terms), terms

    def hire(self):
        terms = self._job()
        bids = [self._bid(terms) for _ in range(self.random.randint(1, 3))]
        return self._in_charge(terms), terms, bids

    def redeem(self):
        lease, is_final = self._lease(), self.random.random() < 0.5
        fields = {"is_final": is_final, "proved": self.random.randrange(16) * is_final}
        flaws = [{"is_final": not is_final}, {"proved": 3}]
        return self._anyone(), lease, self._tallies(lease, Voucher, is_final, flaws, **fields)

    def slash(self):
        lease = self._lease()
        replayed = {name: named(name) for name in ("assignment", "output", "state", "witness")}
        lie = self.random.choice([{name: named(3)} for name in list(replayed)[1:]] * 3 + [{}])
        result = Result(**{"lease": lease.id} | replayed | lie | self._flaw([{"lease": named(4)}]))
        flaws = [{name: named(5)} for name in replayed]
        verdicts = self._tallies(lease, Verdict, True, flaws, **replayed)
        return self._anyone(), lease, self._sign(result, KEYS[lease.bid.miner]), verdicts

    def expire(self):
        return self._anyone(), self._lease()

    def close(self):
        return self._anyone(), self._job()

    def claim(self):
        return self._anyone(), self.random.choice(ACCOUNTS)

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
        for key in self.random.sample([*MEMBERS, VERIFIER], self.random.choice([1, 3, 4, 4, 4])):
            counts = agreed if must_agree and self.random.random() < 0.8 else self._counts(lease)
            message = kind(**{"lease": lease.id} | fields | counts | self._flaw(flaws))
            tallies[key.address] = self._sign(message, key)
        return tallies

    def _counts(self, lease):
        earned, judged = sorted(self.random.randint(0, lease.bid.units) for _ in range(2))
        return {"earned": self.random.choice([earned, judged]), "judged": judged}

    def _job(self):
        opened = [terms for terms in self.jobs if self.model.job(terms).is_open]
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

    def _anyone(self):
        return self.random.choice(SENDERS).address

    def _in_charge(self, terms):
        job = self.model.job(terms)
        usual = self.random.choice([job.payer, job.coordinator or job.payer])
        return self._anyone() if self._sometimes() else usual

    def _owner(self, miner):
        return self._anyone() if self._sometimes() else self.model.owners.get(miner, miner)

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
        network = local.network
        rules = network.domain, self.view.claim_window(), network.closing_cost
        self.model = Contract(*rules, network.committee, network.threshold)
        self.empty = self.model.copy()
        self.reached = Counter()
        for key in KEYS.values():
            local.faucet.pour(key.address)
        self.accounts = {
            key.address: MarketAccount(self.view, Impersonator(self.view.chain, key.address))
            for key in KEYS.values()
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
        sender, *rest = arguments
        if function == "change_committee":
            rest[1] = [each.signature if each else "0x" for each in rest[1]]
        if function == "open":
            # The account would refuse another committee itself, before the contract is asked.
            self.view.seats = lambda: (0, rest[0].committee, rest[0].threshold)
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
        for name, job in model.jobs.items() - before.jobs.items():
            assert astuple(view.job_state(name)) == (job.is_open, job.escrow)
            assert view.unusable_advance(name, job.spare) == job.idle
        for lease, hold in model.holds.items() - before.holds.items():
            status = 1 if model.leases[lease].is_open else 2
            assert view.lease_state(lease) == (status, hold.vouched, hold.reserve)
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
        for name, totals in books.reports.job_totals(self.model.jobs).items():
            job = self.model.jobs[name]
            assert totals.compensation == self.model.compensation[name]
            assert totals.in_escrow == job.escrow + job.reserved
        assert books.reports.totals().credit == self.model.credits.total()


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
            owner = model.owners.get(miner.address, miner.address)
            both.call("stake", owner, 20_000, miner.address)
        for number in range(CALLS_A_ROUND):
            if number in times:
                both.set_time(times[number])
                both.call("expire", *player.expire())
            (function,) = player.random.choices(list(WEIGHTS), WEIGHTS.values())
            function = "open" if number < 3 else function
            both.call(function, *getattr(player, function)())
        both.compare_balances()
    both.compare_changes(both.empty)
    both.compare_books()

    errors = {entry["name"] for entry in artifact("Market")["abi"] if entry["type"] == "error"}
    libraries = {"InvalidShortString", "StringTooLong", "SafeERC20FailedOperation"}
    libraries.add("SafeCastOverflowedUintDowncast")
    assert set(both.reached) == set(WEIGHTS) | errors - libraries - UNREACHABLE
    assert {lease.state for lease in model.leases.values()} == set(LeaseState)
    assert model.burned
    assert model.epoch
    assert any(hold.is_coordinated for hold in model.holds.values())
    assert any(model.compensation.values())
