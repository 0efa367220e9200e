"""The limits that `docs/security.md` sets to its promises, and whether a run has met one.

Each `of_` method names the limit that excuses a harm, or returns None.
"""

from market.protocol.lease import LeaseState
from tests.simulator.scenario import AMPLE_DEADLINE, TASK_SECONDS

_MOST_FAILURES = 12
"""A poster gives up once its miners have failed about this often."""


class Limits:
    def __init__(self, world):
        self._world, self._scenario = world, world.scenario
        self.starved = set()
        """The leases on which an honest verifier gave up waiting for a task's inputs."""
        self.obliged = set()
        """Each lease and verifier that still owed the poster a replay as the lease ended."""

    @property
    def may_job_fail(self):
        world = self._world
        return (
            world.poster.lie
            or self._scenario.deadline < AMPLE_DEADLINE
            or not self.is_trust_kept
            or self._has("leave")
            or self._has_lost_its_seats
            or self._count_empty_leases_of_liars() >= _MOST_FAILURES
            or self._has_lost_records("poster")
            or any(e.state is LeaseState.EXPIRED for e in world.chain.confirmed.leases.values())
        )

    def of_closing(self, lease, miner):
        world = self._world
        if not self.is_trust_kept:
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
        if len(counts) > 1 and self._has_lost_records("verifier"):
            return "the members stopped at different tasks, and one had lost records"
        return None

    @property
    def _is_compared_loosely(self):
        return self._scenario.is_inexact or not self._world.posting.spec.traits.repeats_itself

    def of_results(self, lease):
        world = self._world
        is_helped = lease.state is LeaseState.EXPIRED and any(v.lie for v in world.verifiers)
        is_two_faced = world.hosts[lease.bid.miner].lie == "is_two_faced"
        if self._is_compared_loosely and is_two_faced and is_helped:
            return "a miner that cannot be slashed signed two results, and a member helped it"
        return None

    def of_fees(self, _lease):
        if self._is_compared_loosely:
            return "a container's or an inexact replay cannot be proved"
        return None

    def of_lost_fee(self, lease, verifier):
        if (lease.id, verifier.address) in self.obliged:
            return "a replay that the poster asked for outlasted the other members' wait"
        return None

    def of_vouchers(self, miner):
        if self._is_compared_loosely and self._world.poster.lie == "reads_stray_memory":
            return "a container or an inexact job did not repeat itself"
        has_lost = self._has_lost_records("verifier")
        if self._has_lost_records(miner) and self._is_nobody_left_with_gas:
            return "the miner lost records, the poster was gone and no honest verifier had gas"
        if (has_lost or not self.is_trust_kept) and self._has_lost_records(miner):
            return "the miner lost records, and a verifier did too or left"
        if has_lost and self._seconds_away(miner) > 3 * TASK_SECONDS:
            return "a verifier lost records while the miner was away"
        return None

    def of_deliveries(self, lease, miner):
        if not self.is_trust_kept:
            return "no threshold of honest verifiers was left"
        is_unknown = self._has_lost_records(miner) and self._world.restarted & {
            *self._world.committee
        }
        if is_unknown and lease.state is LeaseState.EXPIRED:
            return "a verifier started with no record of a lease whose miner had none"
        if lease.id in self.starved and self._seconds_away(miner) > 3 * TASK_SECONDS:
            return "an outage kept a task's inputs from a verifier for four task times"
        return None

    @property
    def _has_lost_its_seats(self):
        """Whether so many of the job's verifiers were replaced that it can hire no more."""
        world, chain = self._world, self._world.chain.confirmed
        staying = set(world.committee).intersection(chain.committee)
        return len(staying) < self._scenario.threshold or (chain.epoch and not chain.jobs)

    @property
    def _is_nobody_left_with_gas(self):
        honest = {host.name for host in self._world.verifiers if not (host.lie or host.has_left)}
        return self._world.poster.has_left and honest <= set(self._scenario.without_gas)

    def _count_empty_leases_of_liars(self):
        leases, hosts = self._world.chain.confirmed.leases.values(), self._world.hosts
        return sum(bool(hosts[each.bid.miner].lie) and not each.sound for each in leases)

    def _seconds_away(self, name):
        """How long the faults kept a node from a verifier, at the most."""
        return sum(
            fault.seconds
            for fault in self._scenario.faults
            if name in fault.who or (fault.what == "cut_off" and "verifier" in "".join(fault.who))
        )

    def _has_lost_records(self, who):
        return self._has("lost", who) or self._has("restored", who)

    def _has(self, what, who=""):
        faults = self._scenario.faults
        return any(fault.what == what and fault.who[0].startswith(who) for fault in faults)

    @property
    def is_trust_kept(self):
        """Whether a threshold of the committee is honest and has not left."""
        world = self._world
        honest = sum(not (host.lie or host.has_left) for host in world.verifiers)
        return honest >= self._scenario.threshold

    @property
    def is_undisturbed(self):
        scenario = self._scenario
        is_calm = all(fault.what == "replace" for fault in scenario.faults)
        is_calm &= not (scenario.noise or "poster" in scenario.lies)
        return is_calm and scenario.deadline == AMPLE_DEADLINE and self.is_trust_kept
