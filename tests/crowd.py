"""Five jobs from three posters at once on six miners: `python -m tests.crowd`.

Each miner has stake for two bonds, and the posters' auctions overlap, so some winners cannot be
hired. Afterwards the books must balance.
"""

import argparse
import json
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

from ledger.books import PaymentKind
from ledger.keys import new_key, save_key
from market.base.files import write_file
from market.protocol.lease import LeaseState
from market.protocol.pricing import required_bond
from market.settings.request import Request
from node.poster.output.verify import verify_output
from node.poster.submit.draft import draft_job
from node.runtime.connection import open_books
from node.system.home import Home
from node.testnet.genesis import TIMING, Size
from tests.commands import Terminal, finish
from tests.markets import open_market, write_job
from tests.waiting import wait_for

_SIGNS = {
    **dict.fromkeys((PaymentKind.STAKE, PaymentKind.ESCROW), 1),
    **dict.fromkeys((PaymentKind.UNSTAKE, PaymentKind.CLAIM), -1),
    **dict.fromkeys((PaymentKind.BURN, PaymentKind.SURPLUS), -1),
}
"""Which way a payment moves tokens across the contract's edge."""


class Crowd:
    def __init__(self, market, folder, posters):
        self.market, self.view, self.folder = market, market.view, folder
        self.members = market.testnet.files.read().members
        self.homes = [Home(folder / f"poster-{number}") for number in range(posters)]
        self.posters = [self._enrol(home) for home in self.homes]
        self.funds = sum(map(self.view.balance, self.posters))

    def run(self, jobs, rounds):
        """Posters take the jobs in turn, so some send for two jobs from one key."""
        started = []
        for number in range(jobs):
            job = write_job(self.folder / f"job-{number}", steps=rounds, seed=number)
            terminal = Terminal(self.homes[number % len(self.homes)].root)
            started.append(terminal.start("job", "submit", job, "--yes", "--json"))
        try:
            wait_for(lambda: all(process.poll() is not None for process in started), seconds=600)
            return [json.loads(finish(process).stdout) for process in started]
        finally:
            for process in started:
                process.kill()

    def leave_stake_for(self, bonds, rounds):
        network, path = self.view.network, write_job(self.folder / "sample", steps=rounds)
        with draft_job(self.market.home, Request.load(path).job) as draft:
            bond = required_bond(draft.spec(network), draft.costs(network).max_price, rounds)
        for miner in (member for member in self.members if member.role == "miner"):
            spare = self.view.stake_of(miner.address).free - bonds * bond
            self.market.node(miner.name).account.unstake(spare)

    def examine(self, summaries):
        """Returns the most jobs that held leases at one time."""
        # New books take the whole market from the chain, once more.
        books = open_books(self.folder / "auditor", self.view.network)
        wait_for(lambda: self._all_agree(books))
        for summary in summaries:
            self._examine_job(books, summary)
        spent = sum(int(summary[key]) for summary in summaries for key in ("paid", "fees"))
        assert sum(map(self.view.balance, self.posters)) == self.funds - spent
        wait_for(lambda: self._holds_what_it_owes(books), seconds=10)
        return _most_at_once(books.payments(), {summary["job"] for summary in summaries})

    def _all_agree(self, chain):
        """The nodes follow the chain by themselves. A poster stopped with its last job."""
        chain.follow(self.view)
        payments = _rows(chain)
        for home in self.homes:
            own = _rows(open_books(home.poster_data, self.view.network))
            assert own
            assert own == payments[: len(own)]
        return all(_rows(self.market.node(m.name).books) == payments for m in self.members)

    def _examine_job(self, books, summary):
        budget, compensation, paid, fees, refunded = (
            int(summary[key]) for key in ("budget", "compensation", "paid", "fees", "refunded")
        )
        leases = books.leases_of_job(summary["job"])
        assert (summary["state"], self.view.escrow(summary["job"])) == ("done", 0)
        assert budget + compensation == paid + fees + refunded
        assert {lease.state for lease in leases} == {LeaseState.FINISHED}
        assert [self.view.paid_units(each.id) for each in leases] == [each.sound for each in leases]
        assert paid
        self.market.assert_paid(paid, leases)
        assert verify_output(Path(summary["model"]).parent).rounds == summary["rounds"]

    def _holds_what_it_owes(self, books):
        """A miner's claim may land between two reads, so this may need a second look."""
        view = self.view
        books.follow(view)
        payments = books.payments()
        accounts = {payment.account for payment in payments}
        stakes = [view.stake_of(account) for account in accounts]
        assert not any(stake.bonded for stake in stakes)
        owed = sum(stake.free for stake in stakes) + sum(map(view.credit, accounts))
        booked = sum(_SIGNS.get(payment.kind, 0) * payment.amount for payment in payments)
        return view.balance(view.network.market) == owed == booked

    def _enrol(self, home):
        save_key(key := new_key(), home.wallet, password=None)
        write_file(home.network, self.market.home.network.read_bytes())
        self.market.testnet.faucet(key.address)
        return key.address


def _rows(books):
    return [payment.model_dump(exclude={"id"}) for payment in books.payments()]


def _most_at_once(payments, jobs):
    leases, most = Counter(), 0
    for payment in payments:
        if payment.job in jobs:
            leases[payment.job] += {PaymentKind.BOND: 1, PaymentKind.UNBOND: -1}.get(
                payment.kind, 0
            )
            most = max(most, len(+leases))
    return most


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--bonds", type=int, default=2, help="how many each miner's stake covers")
    options = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="crowd-"))
    print(f"Logs are in {root}, which is kept if the run fails.")
    with open_market(root / "home", Size(miners=6), TIMING) as market:
        crowd = Crowd(market, root, posters=3)
        crowd.leave_stake_for(options.bonds, options.rounds)
        start = time.monotonic()
        summaries = crowd.run(5, options.rounds)
        seconds, at_once = time.monotonic() - start, crowd.examine(summaries)
        events = Counter(event.name for event in market.view.events(0, market.view.chain.height()))
    hired = {miner["address"] for summary in summaries for miner in summary["miners"]}
    print(
        f"5 jobs done in {seconds:.0f} s, up to {at_once} at once, with {events['LeaseOpened']} "
        f"leases on {len(hired)} miners and {events['BidSkipped']} bids skipped. The books balance."
    )
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
