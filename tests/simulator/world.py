"""One run: the parties, the chain and the faults of a seed, until every lease is closed."""

from collections import Counter
from functools import partial
from random import Random

from market.protocol.kinds import STAGE
from market.protocol.messages import Card, Committee, HandOff, Terms
from market.protocol.pricing import default_max_price, unit_price, verifier_fee
from market.protocol.signing import Domain, sign
from market.protocol.spec import Posting, Spec
from market.protocol.task import Task
from tests.simulator.chain import Chain
from tests.simulator.clock import Clock, Wait
from tests.simulator.host import Disk, Host
from tests.simulator.miner import Miner
from tests.simulator.poster import Poster
from tests.simulator.promises import Promises
from tests.simulator.scenario import (
    CLAIM_WINDOW,
    CLOSING_FEE,
    LONGEST_FAULT,
    POLL,
    TASK_SECONDS,
    draw,
)
from tests.simulator.signatures import Key
from tests.simulator.verifier import Verifier
from tests.simulator.work import STEPS, Work, blob

STAKE = 10**9
SPONSOR = "0x40" + "0" * 38
"""This wallet pays for a job that is handed off."""
COORDINATOR_FEE = 30


class World:
    domain = Domain(1, "0x" + "99" * 20)
    rate = 10**6

    def __init__(self, seed, trace=None):
        self.random, self.clock, self.trace = Random(seed), Clock(), trace
        self.scenario = scenario = draw(self.random)
        self.work, self.promises = Work(scenario), Promises(self)
        self.reached, self.steps, self.tally = set(), 0, Counter()
        self.restarted = set()
        self.rekeyed = set()
        """The verifiers that are no longer in network.toml."""
        self.hosts, self.has_ended = {}, False
        (self.poster,) = self._add("poster", 1, Poster, 1)
        self.miners = self._add("miner", 2, Miner, scenario.miners)
        self.verifiers = self._add("verifier", 3, Verifier, scenario.verifiers)
        self.committee = tuple(host.address for host in self.verifiers)
        self.chain = Chain(self)
        self.payer = SPONSOR if scenario.is_handed_off else self.poster.address
        self.plan = 0 if scenario.kind == STAGE else scenario.shards * self.work.steps
        if scenario.is_handed_off:
            self.poster.account = self.committee[0]
        self.posting = self._post(seed)
        self.job = self.posting.terms.digest(self.domain)
        self._is_settled = False

    def run(self):
        """Raise `BrokenPromise` if the rules fail anyone."""
        scenario, clock = self.scenario, self.clock
        if self.trace:
            self.trace.begin(self)
        self.poster.disk.posting, self.poster.disk.blobs = self.posting, {self.posting.spec.work}
        for host in self.miners:
            self.chain.confirmed.stake(host.address, STAKE)
        for host in self.hosts.values():
            host.boot()
        for fault in scenario.faults:
            if fault.what == "restored":
                clock.at(self.random.uniform(0, fault.at), self._back_up, fault)
            else:
                clock.at(fault.at, self._begin, fault, None)
        clock.at(scenario.deadline + 0.5, self._show_chain)
        clock.run(scenario.deadline + CLAIM_WINDOW + 2 * LONGEST_FAULT, lambda: self._is_settled)
        self.promises.check_the_end()

    def open_job(self):
        arguments = self.payer, self.posting.terms, self.plan
        if self.scenario.is_handed_off:
            parties = {"sponsor": SPONSOR, "coordinator": self.committee[0], "fee": COORDINATOR_FEE}
            arguments += (sign(HandOff(job=self.job, **parties), self.poster.key, self.domain),)
        return Wait(partial(self.chain.submit, "the payer", "open", arguments))

    def lose_poster(self):
        """The poster goes for good. If it was a coordinator, its sponsor may take the job over."""
        host = self.poster
        if host.account in (host.address, SPONSOR) or self.random.random() < 0.3:
            host.leave()
            return

        def resume(_outcome):
            self.tell("the sponsor", "resumes from its own copy of the journal")
            host.crash()
            journal = host.disk.records.get("journal", ())
            host.disk.records["journal"] = journal[: self.random.randint(0, len(journal))]
            host.account, host.lie = SPONSOR, None
            host.boot()

        host.crash()
        dismissal = "the sponsor", "dismiss", (SPONSOR, self.posting.terms), resume
        self.clock.after(self.random.uniform(1, 40), self.chain.submit, *dismissal)

    def is_unlucky(self, weight=1):
        scenario = self.scenario
        is_noisy = scenario.noise and self.clock.now < scenario.calm_at
        return is_noisy and self.random.random() < weight * scenario.noise

    def can_reach(self, one, other):
        return one.side == other.side

    def tell(self, who, what):
        if self.trace:
            self.trace.line(who, what)

    def on_block(self, before, after):
        self.promises.check_block(before, after)
        self._show_chain()
        self._review()

    def end_job(self, journal, error):
        self.tell("poster", f"ends the job after {len(journal)} rounds{f': {error}' * bool(error)}")
        self.has_ended = True
        self.promises.check_result(journal, error)
        self._review()

    def _review(self):
        leases = self.chain.head.leases | self.chain.confirmed.leases
        is_over = self.has_ended or self.poster.has_left
        self._is_settled = is_over and not any(lease.is_open for lease in leases.values())

    def _show_chain(self):
        for host in self.hosts.values():
            if process := host.process:
                process.later(self.random.random() * POLL, process.look_at_chain)

    def _add(self, name, digit, role, count):
        for number in range(count):
            address = f"0x{digit}{number}" + "0" * 38
            label = name if name == "poster" else f"{name}-{number}"
            self.hosts[address] = Host(self, label, address, role)
        return [host for host in self.hosts.values() if host.role is role]

    def _post(self, seed):
        scenario, lie = self.scenario, self.poster.lie
        spec = Spec(
            kind=scenario.kind,
            work=blob("work"),
            inputs=(),
            probe=Task(units=1, inputs=(), parameters={}),
            effort=10**9,
            task_units=2 * STEPS,
            task_seconds=TASK_SECONDS,
            max_blob_bytes=1 << 20,
            coverage=scenario.coverage,
            accepts_inexact=scenario.is_inexact,
        )
        self.going_price = unit_price(self.rate, spec)
        max_price = default_max_price(self.rate, spec) * (50 if lie == "inflates_its_terms" else 1)
        fee = 0 if lie == "pays_no_fee" else verifier_fee(self.rate, spec)
        unit_cost = max_price + fee * scenario.verifiers + COORDINATOR_FEE
        terms = Terms(
            poster=self.poster.address,
            spec=spec.digest,
            committee=self.committee,
            threshold=scenario.verifiers if lie == "needs_every_member" else scenario.threshold,
            shards=scenario.shards,
            budget=8 * scenario.shards * (self.work.steps * unit_cost + 2 * CLOSING_FEE),
            max_price=max_price,
            fee=fee,
            deadline=scenario.deadline,
            salt=blob(seed),
        )
        card = sign(Card(peer="poster", addresses=()), self.poster.key, self.domain)
        return Posting(terms=terms, spec=spec, card=card)

    def _named(self, fault):
        return [host for host in self.hosts.values() if host.name in fault.who]

    def _back_up(self, fault):
        self.clock.at(fault.at, self._begin, fault, self._named(fault)[0].disk.copy())

    def _begin(self, fault, backup):
        self.tell("fault", f"{fault.what} for {fault.seconds} s: {', '.join(fault.who)}")
        hosts = self._named(fault)
        if fault.what == "leave":
            self._change_keys(hosts)
            return
        if fault.what == "replace":
            self._replace(hosts)
            return
        for host in hosts:
            if fault.what == "cut_off":
                host.side = fault.at
            elif fault.what == "blind":
                host.is_blind = True
            elif fault.what == "drain":
                host.process and host.process.drain(fault.seconds)
            else:
                host.crash()
                host.disk = {"kept": host.disk, "lost": Disk(), "restored": backup}[fault.what]
        self._show_chain()
        self.clock.after(fault.seconds, self._mend, fault)

    def _mend(self, fault):
        self.tell("fault", f"is over: {fault.what}, {', '.join(fault.who)}")
        for host in self._named(fault):
            if fault.what == "cut_off":
                host.side = 0
            elif fault.what == "blind":
                host.is_blind = False
            elif fault.what != "drain":
                host.boot()
        self._show_chain()

    def _replace(self, hosts):
        """The committee gives these verifiers' seats to others. They go on serving the job."""
        chain, leaving = self.chain.head, {host.address for host in hosts}
        seats = [f"0x5{m[3:]}" if m in leaving else m for m in chain.committee]
        change = Committee(
            epoch=chain.epoch + 1,
            members=tuple(sorted(seats)),
            threshold=chain.threshold,
            peers=("",) * len(seats),
        )
        signed = [sign(change, Key(member), self.domain) for member in chain.committee]
        arguments = SPONSOR, change, signed
        self.chain.submit("a verifier", "change_committee", arguments, lambda _: None)

    def _change_keys(self, hosts):
        """The verifiers go for good, and every other node restarts with a new network.toml."""
        for host in hosts:
            self.rekeyed.add(host.address)
            host.leave()
        for host in self.hosts.values():
            if host.process:
                host.crash()
                self.clock.after(self.random.uniform(0.5, 3), host.boot)
