"""The rules of `contracts/src/Market.sol` in plain Python, for the simulator.

Each call makes the contract's checks in the contract's order, and changes nothing until all have
passed. The token is not modelled, so no deposit fails for lack of funds. `test_contract.py`
compares this model with the compiled contract.
"""

from collections import Counter
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from market.base.errors import PeerError
from market.protocol.lease import Lease, LeaseState
from market.protocol.messages import MAX_COMMITTEE
from market.protocol.pricing import rent


class Job(NamedTuple):
    """The fields of the contract's `Job` and `HandOff`."""

    is_open: bool
    escrow: int
    plan: int
    planned: int
    payer: str
    coordinator: str | None = None
    coordinator_fee: int = 0
    is_coordinated: bool = False
    reserved: int = 0
    spare: int = 0
    advanced: int = 0
    damage: int = 0

    @property
    def idle(self):
        return max(0, self.advanced - self.damage)


class Hold(NamedTuple):
    """The fields of the contract's `Lease`."""

    opened: int
    reserve: int
    is_coordinated: bool
    vouched: int = 0


class Payout(NamedTuple):
    """What a lease paid when it closed."""

    pay: int
    judged: int
    members: tuple[str, ...]
    """The verifiers that got their fee."""
    fees: int
    """The sum that they, the coordinator and whoever closed the lease got."""


class Reverted(Exception):
    """The contract refused a call. `name` is the name of the Solidity error."""

    def __init__(self, name):
        super().__init__(name)
        self.name = name


class Contract:
    """The market's state and calls. The caller sets `now` to the time of the block."""

    def __init__(self, domain, claim_window, closing_fee, committee, threshold):
        self.domain = domain
        self.claim_window, self.closing_fee = claim_window, closing_fee
        self.epoch, self.committee, self.threshold = 0, committee, threshold
        self.now = 0
        self.jobs, self.leases, self.holds, self.payouts = {}, {}, {}, {}
        self.compensation = Counter()
        """Each job has what slashed bonds have advanced to it, less what was burned of that."""
        self.stakes, self.owners = {}, {}
        """Each miner that has staked or been hired has (free, bonded), and may have an owner."""
        self.credits = Counter()
        self.tokens = Counter()
        """Each account has the tokens that it received, less those that it deposited."""
        self.held = 0
        self.burned = 0

    def copy(self):
        twin = copy(self)
        vars(twin).update({k: v.copy() for k, v in vars(self).items() if isinstance(v, dict)})
        return twin

    def stake_of(self, miner):
        return self.stakes.get(miner, (0, 0))

    def stake(self, sender, amount, miner=None):
        miner = miner or sender
        _require(sender == self.owners.get(miner, miner), "NotTheOwner")
        self._change_stake(miner, free=amount)
        self._transfer(sender, -amount)

    def unstake(self, sender, amount, miner=None):
        miner = miner or sender
        _require(sender == self.owners.get(miner, miner), "NotTheOwner")
        _require(amount <= self.stake_of(miner)[0], "InsufficientStake")
        self._change_stake(miner, free=-amount)
        self._transfer(sender, amount)

    def change_owner(self, sender, miner, owner):
        _require(sender == self.owners.get(miner, miner), "NotTheOwner")
        _require(self._can_be_paid(owner), "BadAccount")
        self.owners[miner] = owner

    def change_committee(self, _sender, change, signed):
        """`signed` has each present member's signed `change`, or None."""
        _require(len(signed) == len(self.committee), "LengthMismatch")
        for member, each in zip(self.committee, signed, strict=True):
            fields = dict(change) | {"epoch": self.epoch + 1}
            _require(each is None or self._is_signed(member, each, **fields), "BadSignature")
        _require(len(signed) - signed.count(None) >= self.threshold, "TooFewTallies")
        size, previous = len(change.members), 0
        is_majority = change.threshold <= size < 2 * change.threshold
        _require(size <= MAX_COMMITTEE and is_majority, "BadCommittee")
        _require(len(change.peers) == size, "LengthMismatch")
        for member in change.members:
            _require(int(member, 16) > previous and self._can_be_paid(member), "BadMember")
            previous = int(member, 16)
        self.epoch, self.committee, self.threshold = (
            self.epoch + 1,
            change.members,
            change.threshold,
        )

    def open(self, sender, terms, plan, hand_off=None):
        name, job = terms.digest(self.domain), Job(True, terms.budget, plan, plan, terms.poster)
        if hand_off:
            _, sponsor, coordinator, fee = dict(hand_off.message).values()
            _require(sender == sponsor, "NotThePoster")
            _require(coordinator in terms.committee, "BadAccount")
            _require(self._is_signed(terms.poster, hand_off, job=name), "BadSignature")
            job = Job(*job[:4], sponsor, coordinator, fee, is_coordinated=True)
        _require(sender == job.payer, "NotThePoster")
        _require(name not in self.jobs, "JobExists")
        _require(self.now <= terms.deadline, "DeadlinePassed")
        is_ours = (terms.committee, terms.threshold) == (self.committee, self.threshold)
        _require(is_ours, "NotTheCommittee")

        dearest = terms.max_price + terms.fee * len(terms.committee) + job.coordinator_fee
        self.jobs[name] = job._replace(spare=max(0, terms.budget - plan * dearest))
        self._transfer(sender, -terms.budget)

    def dismiss(self, sender, terms):
        job = self.job(terms)
        _require(sender == job.payer, "NotThePoster")
        if job.is_coordinated:
            self._update(terms.digest(self.domain), is_coordinated=False)

    def hire(self, sender, terms, signed_bids):
        """Open a lease for each bid that can be honoured, and skip the others."""
        job = self.job(terms)
        _require(_is_in_charge(sender, job), "NotThePoster")
        _require(job.is_open, "JobNotOpen")
        _require(self.now <= terms.deadline, "DeadlinePassed")
        for signed in signed_bids:
            self._hire(terms, signed, is_coordinated=sender != job.payer)

    def close(self, sender, terms):
        job = self.job(terms)
        _require(job.is_open, "JobNotOpen")
        _require(self.now > terms.deadline or _is_in_charge(sender, job), "NotThePoster")
        self._update(name := terms.digest(self.domain), is_open=False)
        self._refund(name)

    def redeem(self, sender, lease, vouchers):
        proved = max((voucher.message.proved for voucher in vouchers.values()), default=0)
        is_final = bool(proved) or all(voucher.message.is_final for voucher in vouchers.values())
        lease = self._open_lease(lease)
        tallies, hold = _tallies(lease, vouchers), self.holds[lease.id]
        earned, judged = _counts_of(tallies[0][1])
        for member, voucher in tallies:
            fields = {"lease": lease.id, "is_final": is_final, "proved": proved}
            _require(self._is_signed(member, voucher, **fields), "BadSignature")
            _require(not is_final or _counts_of(voucher) == (earned, judged), "CountsDiffer")

        if is_final:
            members = [each for at, each in enumerate(lease.terms.committee) if proved >> at & 1]
            earned = max(earned, hold.vouched) if earned == judged else earned
            self._close_lease(sender, lease, LeaseState.FINISHED, earned, judged, members)
        else:
            reached = sorted(each.message.earned for _, each in tallies)[-lease.terms.threshold]
            self.holds[lease.id] = hold._replace(vouched=max(hold.vouched, reached))

    def slash(self, sender, lease, result, verdicts):
        claimed, replayed = result.message, next(iter(verdicts.values())).message
        lease = self._open_lease(lease)
        differs = (claimed.output, claimed.signed_state) != (replayed.output, replayed.signed_state)
        _require(differs, "ReplayAgrees")
        _require(self._is_signed(lease.bid.miner, result, lease=lease.id), "BadSignature")
        tallies = _tallies(lease, verdicts)
        counts = _counts_of(tallies[0][1])
        fraud = {name: getattr(replayed, name) for name in ("output", "state", "witness")}
        fraud |= {"lease": lease.id, "assignment": claimed.assignment}
        for member, verdict in tallies:
            _require(self._is_signed(member, verdict, **fraud), "BadSignature")
            _require(_counts_of(verdict) == counts, "CountsDiffer")

        self._close_lease(sender, lease, LeaseState.SLASHED, *counts, [each for each, _ in tallies])

    def expire(self, sender, lease):
        lease = self._open_lease(lease)
        _require(self.now > lease.terms.deadline + self.claim_window, "ClaimWindowOpen")
        self._close_lease(sender, lease, LeaseState.EXPIRED, self.holds[lease.id].vouched, 0, ())

    def claim(self, _sender, account):
        if amount := self.credits.pop(account, 0):
            self._transfer(account, amount)

    def _hire(self, terms, signed, *, is_coordinated):
        name, bid = terms.digest(self.domain), signed.message
        lease, job = bid.digest(self.domain), self.jobs[name]
        fees = terms.fee * len(terms.committee) + job.coordinator_fee * is_coordinated
        most_rent = 0 if is_coordinated else self._rent(terms, bid, terms.deadline - self.now)
        reserve = (
            max(bid.units * bid.price, most_rent) + bid.units * fees + self._closing_fee(terms)
        )
        spare = max(0, job.spare - most_rent - self._closing_fee(terms))
        usable = max(0, job.escrow - (0 if spare else job.idle))
        if is_coordinated and job.spare < self._closing_fee(terms):
            return
        is_fair = bid.job == name and bid.price <= terms.max_price and self._can_be_paid(bid.wallet)
        is_fresh = lease not in self.leases and self.now <= bid.expiry
        is_covered = bid.bond <= self.stake_of(bid.miner)[0] and reserve <= usable
        if is_fair and is_fresh and is_covered and self._is_signed(bid.miner, signed):
            self._update(
                name, escrow=job.escrow - reserve, reserved=job.reserved + reserve, spare=spare
            )
            self._change_stake(bid.miner, free=-bid.bond, bonded=bid.bond)
            self.leases[lease] = Lease(lease, terms, bid)
            self.holds[lease] = Hold(self.now, reserve, is_coordinated)

    def _close_lease(self, sender, lease, state, earned, judged, members):
        terms, bid, hold = lease.terms, lease.bid, self.holds[lease.id]
        job, is_slashed = self.jobs[bid.job], state is LeaseState.SLASHED
        pay, closing_fee = earned * bid.price, self._closing_fee(terms)
        if not (is_slashed or hold.is_coordinated):
            pay = max(pay, self._rent(terms, bid, min(self.now, terms.deadline) - hold.opened))
        judging, coordination = terms.fee * len(members), job.coordinator_fee * hold.is_coordinated
        fees = closing_fee + judged * judging + earned * coordination
        self.credits[bid.wallet] += pay
        self.credits[sender] += closing_fee
        self.credits.update(dict.fromkeys(members, judged * terms.fee))
        if coordination:
            self.credits[job.coordinator] += earned * coordination
        self.leases[lease.id] = replace(lease, state=state, sound=earned)
        self.holds[lease.id] = hold._replace(vouched=earned)
        self.payouts[lease.id] = Payout(pay, judged, tuple(members), fees)
        self._change_stake(bid.miner, free=0 if is_slashed else bid.bond, bonded=-bid.bond)

        redone, advance = max(0, earned - job.planned) * (job.plan > 0), 0
        waste = ((judged - earned) * judging + closing_fee) * is_slashed
        if is_slashed:
            dearest = terms.max_price + terms.fee * len(terms.committee) + job.coordinator_fee
            most = min(terms.shards * (bid.units - earned), job.plan) * dearest
            advance = min(bid.bond, most + waste)
            self.compensation[bid.job] += advance
            self._burn(bid.bond - advance)
        self._update(
            bid.job,
            escrow=job.escrow + hold.reserve - pay - fees + advance,
            reserved=job.reserved - hold.reserve,
            planned=max(0, job.planned - earned),
            advanced=job.advanced + advance,
            damage=job.damage
            + waste
            + redone * (bid.price + coordination)
            + min(redone, judged) * judging,
        )
        self._refund(bid.job)

    def _refund(self, name):
        if not (job := self.jobs[name]).is_open:
            unneeded = min(job.idle, job.escrow)
            burned = 0 if job.reserved else unneeded
            self.credits[job.payer] += job.escrow - unneeded
            self.compensation[name] -= burned
            self._burn(burned)
            self._update(name, escrow=unneeded - burned, advanced=job.advanced - burned)

    def _burn(self, amount):
        self.burned += amount
        self.held -= amount

    def _rent(self, terms, bid, seconds):
        return rent(bid.bond, self._closing_fee(terms), seconds, bid.units * bid.price)

    def _closing_fee(self, terms):
        return 0 if terms.is_free else self.closing_fee

    def job(self, terms):
        return self.jobs.get(terms.digest(self.domain)) or Job(False, 0, 0, 0, terms.poster)

    def _update(self, job, **changes):
        self.jobs[job] = self.jobs[job]._replace(**changes)

    def _can_be_paid(self, account):
        return int(account, 16) not in (0, int(self.domain.market, 16))

    def _change_stake(self, miner, free, bonded=0):
        old_free, old_bonded = self.stake_of(miner)
        self.stakes[miner] = (old_free + free, old_bonded + bonded)

    def _transfer(self, account, amount):
        """Move tokens from the contract to an account, or the other way if `amount` is negative."""
        self.tokens[account] += amount
        self.held -= amount

    def _open_lease(self, lease):
        """Return the open lease that the terms and the bid name. The contract sees only those."""
        _require(lease.bid.job == lease.terms.digest(self.domain), "WrongJob")
        found = self.leases.get(lease.bid.digest(self.domain))
        _require(found is not None and found.is_open, "LeaseNotOpen")
        return found

    def _is_signed(self, signer, signed, **fields):
        """Check a signature on the message that the contract builds, which has these `fields`."""
        if any(getattr(signed.message, name) != value for name, value in fields.items()):
            signed = signed.model_copy(update={"message": signed.message.model_copy(update=fields)})
        try:
            return signed.signer(self.domain) == signer
        except PeerError:
            return False


def _is_in_charge(sender, job):
    return sender == job.payer or (job.is_coordinated and sender == job.coordinator)


def _tallies(lease, counts):
    """Return what the members signed, in committee order. Strangers are left out."""
    tallies = [(member, counts[member]) for member in lease.terms.committee if member in counts]
    _require(len(tallies) >= lease.terms.threshold, "TooFewTallies")
    for earned, judged in (_counts_of(signed) for _, signed in tallies):
        _require(earned <= judged <= lease.bid.units, "BadCount")
    return tallies


def _counts_of(signed):
    return signed.message.earned, signed.message.judged


def _require(condition, error):
    if not condition:
        raise Reverted(error)
