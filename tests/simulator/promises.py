"""What must hold in every run: the first four promises of `docs/security.md`, and an ending."""

from collections import Counter, defaultdict

from market.protocol.delivering import MAX_UNVOUCHED_TASKS
from market.protocol.lease import LeaseState, reached_by, units_of
from market.protocol.pricing import rent
from market.protocol.spec import FULL_COVERAGE
from tests.simulator.limits import Limits
from tests.simulator.scenario import CLAIM_WINDOW, CLOSING_FEE


class BrokenPromise(AssertionError):
    """The message begins with the promise's name."""


def _require(condition, promise, detail=""):
    if not condition:
        raise BrokenPromise(f"{promise}: {detail}" if detail else promise)


class Promises:
    def __init__(self, world):
        self._world, self._scenario, self._limits = world, world.scenario, Limits(world)
        self._ordered, self._vouched, self._miners = {}, Counter(), {}
        self._signed_at, self._takers, self._finals_at = {}, defaultdict(set), defaultdict(dict)
        self._results, self._convicted, self._deceived = {}, set(), set()

        self._replays = defaultdict(set)

    def note_replay(self, verifier, order):
        assignment = order.assignment.message
        self._replays[assignment.lease, verifier].add(assignment.number)

    def check_replayed(self, verifier, delivery):
        """A verifier has told the poster that a doubted task has passed.

        Where a job does not repeat itself, no result is false, and a look-back stops early.
        """
        if not verifier.lie and self._world.poster.lie != "reads_stray_memory":
            replayed = self._replays[delivery.result.message.lease, verifier.address]
            _require(delivery.number in replayed, "4. a doubted task is replayed", verifier.name)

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
        self._signed_at[log.lease.id] = self._world.clock.now
        at_risk = units_of(log.deliveries[:-MAX_UNVOUCHED_TASKS]) - self._vouched[log.lease.id]
        _require(at_risk <= 0, "2. a miner stops when vouchers do", f"{host.name} has not")

    def note_taken(self, verifier, lease, number):
        """A verifier has taken a result from the miner, perhaps having lost its final voucher."""
        has_signed = verifier.address in self._finals_at[lease.id]
        if not has_signed or ("finals", lease.id) in verifier.disk.records:
            self._takers[lease.id, number].add(verifier.address)

    def note_final(self, verifier, lease):
        self._finals_at[lease.id].setdefault(verifier, self._world.clock.now)

    def note_audit(self, state):
        """An honest verifier has changed its phase or started some work."""
        if state.conviction:
            self._convicted.add(state.log.lease.id)
        if state.is_stopped and state.stalled_since is not None:
            self._limits.starved.add(state.log.lease.id)
        if state.requested.intersection(state.insisted) and not state.takes_results:
            self._limits.obliged.add((state.log.lease.id, state.party.address))

    def note_false_reply(self, lease):
        """The caller holds a signed reply that differs from what the committee is given."""
        self._deceived.add(lease.id)

    def check_block(self, before, after):
        world = self._world
        terms, spent = world.posting.terms, -after.tokens[world.payer]
        _require(spent <= terms.budget, "1. a poster pays no more than its budget")
        for lease in after.leases.values():
            was_open = lease.id not in before.leases or before.leases[lease.id].is_open
            if was_open and not lease.is_open:
                self._check_closed(lease, after)
        reserved = sum(
            after.holds[each.id].reserve for each in after.leases.values() if each.is_open
        )
        owed = after.credits.total() + sum(job.escrow for job in after.jobs.values()) + reserved
        owed += sum(free + bonded for free, bonded in after.stakes.values())
        _require(after.held == owed, "1. the contract holds what it owes")

    def check_result(self, journal, error):
        world, scenario = self._world, self._scenario
        leases = world.chain.confirmed.leases
        for each in (each for merged in journal for each in merged.contributions):
            lease = leases[each.delivery.result.message.lease]
            _require(each.units <= lease.sound, "4. unpaid work leaves the result")
            if scenario.coverage == FULL_COVERAGE and not world.work.is_true(
                each.delivery, world.domain
            ):
                limit = self._limits.of_results(lease)
                self._excuse("a false result", limit, "4. a fully replayed result is true")
        is_done = len(journal) == scenario.rounds
        world.tally["jobs done"] += is_done
        _require(is_done or self._limits.may_job_fail, "an honest job finishes", error)

    def check_the_end(self):
        """Whatever the parties have left undone, anyone can do. Then the contract is empty."""
        world, terms = self._world, self._world.posting.terms
        _require(world.has_ended or world.poster.has_left, "every job ends")
        contract = world.chain.confirmed.copy()
        contract.now = max(int(world.clock.now), terms.deadline + CLAIM_WINDOW + 1)
        for lease in [lease for lease in contract.leases.values() if lease.is_open]:
            miner = world.hosts[lease.bid.miner]
            _require(miner.has_left and world.poster.has_left, "every lease is closed")
            contract.expire(miner.address, lease)
        if world.job in contract.jobs and contract.jobs[world.job].is_open:
            contract.close("anyone", terms)
        for address in {*world.hosts, world.payer}:
            contract.claim(address, address)
            contract.unstake(address, contract.stake_of(address)[0])
        _require(contract.held == 0, "the contract drains", f"{contract.held} is left")
        self._check_refund(contract)

    def _check_refund(self, contract):
        """The payer gets back what the leases did not cost, and only real damage beyond that."""
        world, terms = self._world, self._world.posting.terms
        costs = sum(payout.pay + payout.fees for payout in contract.payouts.values())
        compensation, leases = contract.compensation[world.job], contract.leases.values()
        # The payer gets the closing fee of any lease that it closes itself.
        closed_itself = contract.tokens[world.payer] - (compensation - costs)
        _require(0 <= closed_itself <= CLOSING_FEE * len(leases), "1. a poster gets the rest back")
        if self._scenario.is_handed_off:
            _require(not contract.tokens[terms.poster], "1. refunds go only to the sponsor")

        fee = contract.jobs[world.job].coordinator_fee if leases else 0
        fees, damage = terms.fee * len(terms.committee) + fee, 0
        slashed = [lease for lease in leases if lease.state is LeaseState.SLASHED]
        if world.plan and (redone := sum(lease.sound for lease in leases) - world.plan) > 0:
            damage = redone * (max(lease.bid.price for lease in leases) + fees)
            if (
                len(slashed) == 1
                and self._limits.is_undisturbed
                and not self._is_any_miner_but(slashed[0])
            ):
                cheapest = min(lease.bid.price for lease in leases)
                least = min(slashed[0].bid.bond, redone * cheapest)
                _require(compensation >= least, "4. redone work is compensated", f"{compensation}")
        for lease in slashed:
            damage += (contract.payouts[lease.id].judged - lease.sound) * fees + CLOSING_FEE
        _require(compensation <= damage * bool(slashed), "3. nobody gains from a slash")

    def _is_any_miner_but(self, slashed):
        """Return whether another miner lies than that of `slashed`, and may have spoiled work."""
        return any(host.lie and host.address != slashed.bid.miner for host in self._world.miners)

    def _check_fees(self, lease, contract, results):
        """Only replays earn a fee, and honest ones do. A miner is paid for its work or time."""
        world, payout, coverage = self._world, contract.payouts[lease.id], self._scenario.coverage
        hold = contract.holds[lease.id]
        seconds = min(contract.now, lease.terms.deadline) - hold.opened
        has_rent = lease.state is not LeaseState.SLASHED and not hold.is_coordinated
        owed = has_rent * rent(lease.bid.bond, CLOSING_FEE, seconds)
        _require(payout.pay == max(lease.sound * lease.bid.price, owed), "2. pay is work or rent")
        if not self._limits.is_trust_kept:
            return
        ordered = self._ordered.get(lease.id, Counter()).total()
        _require(max(payout.judged, lease.sound) <= ordered, "1. a poster pays only for its orders")
        if lease.state is not LeaseState.FINISHED or not (lease.sound and lease.terms.fee):
            return
        tasks = sum(units_of(results[: n + 1]) <= payout.judged for n in range(len(results)))
        paid_tasks = sum(units_of(results[: n + 1]) <= lease.sound for n in range(tasks))
        for host in world.verifiers:
            replays = len(self._replays[lease.id, host.address])
            if host.address in payout.members:
                is_lazy = replays < max(min(1, paid_tasks), paid_tasks * coverage // FULL_COVERAGE)
                limit = self._limits.of_fees(lease)
                if is_lazy:
                    self._excuse(
                        "an unearned fee", limit, "a verifier earns only by replays", host.name
                    )
            elif host.lie:
                world.tally["fees that lying verifiers lost"] += 1
            elif self._limits.is_undisturbed and not world.hosts[lease.bid.miner].lie:
                limit = self._limits.of_lost_fee(lease, host)
                self._excuse("a lost fee", limit, "an honest verifier is paid", host.name)

    def _check_closed(self, lease, contract):
        world, miner = self._world, self._world.hosts[lease.bid.miner]
        paid, results = lease.sound, self._results.get(lease.id, ())
        world.tell("chain", f"closes lease {lease.id[2:6]} of {miner.name}: {lease.state}, {paid}")
        world.tally[f"leases {lease.state}"] += 1
        is_slashed = lease.state is LeaseState.SLASHED
        self._check_fees(lease, contract, results)
        if miner.lie:
            self._check_cheat(lease, miner, paid, results)
        else:
            _require(not is_slashed, "3. only a false result costs a bond", miner.name)
            self._check_pay(lease, paid, results)
        if lease.state is LeaseState.EXPIRED:
            self._excuse(
                "expiry", self._limits.of_closing(lease, miner), "a lease ends before it expires"
            )

    def _check_cheat(self, lease, miner, paid, results):
        world, is_slashed = self._world, lease.state is LeaseState.SLASHED
        false = [each for each in results if not world.work.is_true(each, world.domain)]
        true_units = units_of(results[: false[0].number] if false else results)
        if is_slashed:
            _require(lease.sound <= true_units, "4. a slash pays for no false work")
        if self._scenario.coverage == FULL_COVERAGE or (false and not false[0].number):
            _require(lease.sound <= true_units, "4. replayed false work is not paid")
        if self._limits.is_undisturbed and (
            lease.id in self._convicted or lease.id in self._deceived
        ):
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
        is_short = paid < max(self._vouched[lease.id], units_of(results[:held]))
        if is_short and paid >= units_of(results[:-1]) and self._was_late(lease, len(results) - 1):
            self._world.tally["last tasks that reached too few members in time"] += 1
        elif paid < self._vouched[lease.id]:
            self._excuse(
                "short pay", self._limits.of_vouchers(miner), "2. vouchers are honoured", detail
            )
        elif paid < units_of(results[:held]):
            limit = self._limits.of_vouchers(miner) or self._limits.of_deliveries(lease, miner)
            self._excuse("short pay", limit, "2. delivered work is paid", detail)

    def _was_late(self, lease, number):
        """Return whether the miner did a task in good time, but could not deliver it in time.

        The members may pass it among themselves and vouch for it after their final vouchers.
        """
        threshold, finals = lease.terms.threshold, sorted(self._finals_at[lease.id].values())
        was_done = len(finals) >= threshold and self._signed_at[lease.id] < finals[threshold - 1]
        is_hindered = self._scenario.noise or self._scenario.faults
        return was_done and is_hindered and len(self._takers[lease.id, number]) < threshold

    def _excuse(self, harm, limit, promise, detail=""):
        """Harm may come only at a limit that `docs/security.md` states, and is then counted."""
        _require(limit, promise, detail)
        self._world.tally[f"{harm}, since {limit}"] += 1


def _held_by_threshold(state):
    counts = (member.tasks for member in state.members.values())
    return min(len(state.log), max(0, reached_by(state.threshold, counts)))
