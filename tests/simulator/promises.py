"""What must hold in every run: the first four promises of `docs/security.md`, and an ending."""

from collections import Counter

from market.protocol.delivering import MAX_UNVOUCHED_TASKS
from market.protocol.lease import LeaseState, reached_by, units_of
from market.protocol.spec import FULL_COVERAGE
from tests.simulator.scenario import AMPLE_DEADLINE, CLAIM_WINDOW, TASK_SECONDS


class BrokenPromise(AssertionError):
    """The message begins with the promise's name."""


def _require(condition, promise, detail=""):
    if not condition:
        raise BrokenPromise(f"{promise}: {detail}" if detail else promise)


class Promises:
    def __init__(self, world):
        self._world, self._scenario = world, world.scenario
        self._ordered, self._vouched, self._miners = {}, Counter(), {}
        self._results, self._convicted, self._deceived, self._starved = {}, set(), set(), set()

    def note_order(self, order):
        tasks = self._ordered.setdefault(order.assignment.message.lease, Counter())
        number = order.assignment.message.number
        tasks[number] = max(tasks[number], order.task.units)

    def note_vouchers(self, host, lease):
        vouchers = host.disk.records["vouchers", lease.id].values()
        vouched = reached_by(lease.terms.threshold, (each.message.earned for each in vouchers))
        self._vouched[lease.id] = max(self._vouched[lease.id], vouched)

    def note_result(self, host, driver, delivery):
        log = driver.state.log
        self._miners.setdefault(log.lease.id, {})[driver] = None
        self._results[log.lease.id] = (*log.deliveries, delivery)
        at_risk = units_of(log.deliveries[:-MAX_UNVOUCHED_TASKS]) - self._vouched[log.lease.id]
        _require(at_risk <= 0, "2. a miner stops when vouchers do", f"{host.name} has not")

    def note_audit(self, state):
        """An honest verifier has changed its phase or started some work."""
        if state.conviction:
            self._convicted.add(state.log.lease.id)
        if state.is_stopped and state.stalled_since is not None:
            self._starved.add(state.log.lease.id)

    def note_false_reply(self, lease):
        """The caller holds a signed reply that differs from what the committee is given."""
        self._deceived.add(lease.id)

    def check_block(self, before, after):
        world = self._world
        terms, spent = world.posting.terms, -after.tokens[world.poster.address]
        _require(spent <= terms.budget, "1. a poster pays no more than its budget")
        reserved = 0
        for lease in after.leases.values():
            (earned, judged), bid = after.paid[lease.id], lease.bid
            if self._is_trust_kept:
                ordered = self._ordered.get(lease.id, Counter()).total()
                _require(judged <= ordered, "1. a poster pays only for what it ordered")
            if lease.is_open:
                reserved += (bid.units - earned) * bid.price
                reserved += (bid.units - judged) * terms.fee * len(terms.committee)
            elif lease.id not in before.leases or before.leases[lease.id].is_open:
                self._check_closed(lease, after)
        owed = after.credits.total() + sum(after.escrows.values()) + reserved
        owed += sum(free + bonded for free, bonded in after.stakes.values())
        _require(after.held == owed, "1. the contract holds what it owes")

    def check_result(self, journal, error):
        world, scenario = self._world, self._scenario
        leases = world.chain.confirmed.leases
        for each in (each for merged in journal for each in merged.contributions):
            is_sound = each.units <= leases[each.delivery.result.message.lease].sound
            _require(is_sound, "4. unpaid work leaves the result")
            if scenario.coverage == FULL_COVERAGE:
                _require(world.work.is_true(each.delivery), "4. a fully replayed result is true")
        is_done = len(journal) == scenario.rounds
        world.tally["jobs done"] += is_done
        has_excuse = (
            world.poster.lie
            or scenario.deadline < AMPLE_DEADLINE
            or not self._is_trust_kept
            or self._has("leave")
            or self._has_lost_records("poster")
            or any(lease.state is LeaseState.EXPIRED for lease in leases.values())
        )
        _require(is_done or has_excuse, "an honest job finishes", error)

    def check_the_end(self):
        """Whatever the parties have left undone, anyone can do. Then the contract is empty."""
        world, terms = self._world, self._world.posting.terms
        _require(world.has_ended or world.poster.has_left, "every job ends")
        contract = world.chain.confirmed.copy()
        contract.now = max(int(world.clock.now), terms.deadline + CLAIM_WINDOW + 1)
        for lease in [lease for lease in contract.leases.values() if lease.is_open]:
            miner = world.hosts[lease.bid.miner]
            _require(miner.has_left and world.poster.has_left, "every lease is closed")
            contract.expire(lease)
        if world.job in contract.open_jobs:
            contract.close("anyone", terms)
        for address in world.hosts:
            contract.claim(address)
            contract.unstake(address, contract.stake_of(address)[0])
        _require(contract.held == 0, "the contract drains", f"{contract.held} is left")
        fees = terms.fee * len(terms.committee)
        costs = sum(
            earned * contract.leases[lease].bid.price + judged * fees
            for lease, (earned, judged) in contract.paid.items()
        )
        back = sum(contract.compensation.values()) - costs
        _require(contract.tokens[terms.poster] == back, "1. a poster gets the rest back")

    def _check_closed(self, lease, contract):
        world, miner = self._world, self._world.hosts[lease.bid.miner]
        paid, results = contract.paid[lease.id][0], self._results.get(lease.id, ())
        world.tell("chain", f"closes lease {lease.id[2:6]} of {miner.name}: {lease.state}, {paid}")
        world.tally[f"leases {lease.state}"] += 1
        is_slashed = lease.state is LeaseState.SLASHED
        if miner.lie:
            self._check_cheat(lease, miner, paid, results)
        else:
            _require(not is_slashed, "3. only a false result costs a bond", miner.name)
            self._check_pay(lease, paid, results)
        if lease.state is LeaseState.EXPIRED:
            self._excuse(
                "expiry", self._limit_of_closing(lease, miner), "a lease ends before it expires"
            )

    def _check_cheat(self, lease, miner, paid, results):
        world, is_slashed = self._world, lease.state is LeaseState.SLASHED
        false = [each for each in results if not world.work.is_true(each)]
        true_units = units_of(results[: false[0].number] if false else results)
        if is_slashed:
            _require(lease.sound <= true_units, "4. a slash pays for no false work")
        if self._scenario.coverage == FULL_COVERAGE or (false and not false[0].number):
            _require(lease.sound <= true_units, "4. replayed false work is not paid")
        if self._is_undisturbed and (lease.id in self._convicted or lease.id in self._deceived):
            _require(is_slashed, "4. a caught cheat loses its bond", miner.name)
        if false and world.posting.spec.traits.repeats_itself and not self._scenario.is_inexact:
            unearned = max(0, paid - units_of(results) + units_of(false))
            world.tally["gained by cheats"] += (
                unearned * lease.bid.price - is_slashed * lease.bid.bond
            )

    def _check_pay(self, lease, paid, results):
        drivers = self._miners.get(lease.id, ())
        held = max((_held_by_threshold(driver.state) for driver in drivers), default=0)
        detail = f"{paid} units of lease {lease.id[2:6]} were paid"
        miner = self._world.hosts[lease.bid.miner].name
        if paid < self._vouched[lease.id]:
            self._excuse(
                "short pay", self._limit_of_vouchers(miner), "2. vouchers are honoured", detail
            )
        elif paid < units_of(results[:held]):
            limit = self._limit_of_vouchers(miner) or self._limit_of_deliveries(lease, miner)
            self._excuse("short pay", limit, "2. delivered work is paid", detail)

    def _excuse(self, harm, limit, promise, detail=""):
        """Harm may come only at a limit that `docs/security.md` states, and is then counted."""
        _require(limit, promise, detail)
        self._world.tally[f"{harm}, since {limit}"] += 1

    def _limit_of_closing(self, lease, miner):
        world = self._world
        if not self._is_trust_kept:
            return "no threshold of honest verifiers was left"
        is_gone = miner.has_left or self._has_lost_records(miner.name)
        if is_gone and world.restarted.intersection(world.committee):
            return "a verifier started with no record of a lease whose miner had none or was gone"
        if is_gone and world.poster.has_left:
            return "the poster was gone, and so was the miner or its record of the job"
        finals = (host.disk.records.get(("finals", lease.id), {}) for host in world.verifiers)
        counts = {final.message.earned for signed in finals for final in signed.values()}
        if len(counts) > 1 and any(host.lie or host.has_left for host in world.verifiers):
            return "the members stopped at different tasks, and one gave no true count"
        return None

    def _limit_of_vouchers(self, miner):
        scenario = self._scenario
        is_compared_loosely = (
            scenario.is_inexact or not self._world.posting.spec.traits.repeats_itself
        )
        if is_compared_loosely and self._world.poster.lie == "reads_stray_memory":
            return "a container or an inexact job did not repeat itself"
        has_lost = self._has_lost_records("verifier")
        if (has_lost or not self._is_trust_kept) and self._has_lost_records(miner):
            return "the miner lost records, and a verifier did too or left"
        if has_lost and self._seconds_away(miner) > 3 * TASK_SECONDS:
            return "a verifier lost records while the miner was away"
        return None

    def _limit_of_deliveries(self, lease, miner):
        if not self._is_trust_kept:
            return "no threshold of honest verifiers was left"
        if lease.id in self._starved and self._seconds_away(miner) > 3 * TASK_SECONDS:
            return "an outage kept a task's inputs from a verifier for four task times"
        return None

    def _seconds_away(self, name):
        """How long the faults kept a node from a verifier, at the most."""
        faults = self._scenario.faults
        is_cut = lambda f: f.what == "cut_off" and any(w.startswith("verifier") for w in f.who)  # noqa: E731
        return sum(fault.seconds for fault in faults if name in fault.who or is_cut(fault))

    def _has_lost_records(self, who):
        return self._has("lost", who) or self._has("restored", who)

    def _has(self, what, who=""):
        faults = self._scenario.faults
        return any(fault.what == what and fault.who[0].startswith(who) for fault in faults)

    @property
    def _is_trust_kept(self):
        """Whether a threshold of the committee is honest and has not left."""
        world = self._world
        honest = sum(not (host.lie or host.has_left) for host in world.verifiers)
        return honest >= self._scenario.threshold

    @property
    def _is_undisturbed(self):
        scenario = self._scenario
        is_calm = not (scenario.faults or scenario.noise or self._world.poster.lie)
        return is_calm and scenario.deadline == AMPLE_DEADLINE and self._is_trust_kept


def _held_by_threshold(state):
    counts = (member.tasks for member in state.members.values())
    return min(len(state.log), max(0, reached_by(state.threshold, counts)))
