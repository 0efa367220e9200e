"""The rules of `contracts/src/Market.sol` in plain Python, for the simulator.

Each call makes the contract's checks in the contract's order, and changes nothing until all have
passed. The token is not modelled, so no deposit fails for lack of funds. `test_contract.py`
compares this model with the compiled contract.
"""

from collections import Counter
from copy import copy
from dataclasses import replace

from market.base.errors import PeerError
from market.protocol.lease import Lease, LeaseState
from market.protocol.messages import MAX_COMMITTEE


class Reverted(Exception):
    """The contract refused a call. `name` is the name of the Solidity error."""

    def __init__(self, name):
        super().__init__(name)
        self.name = name


class Contract:
    """The market's state and calls. The caller sets `now` to the time of the block."""

    def __init__(self, domain, claim_window):
        self.domain = domain
        self.claim_window = claim_window
        self.now = 0
        self.open_jobs = frozenset()
        self.escrows = {}
        """Every job that was ever opened is here, with what no lease has reserved."""
        self.leases = {}
        self.paid = {}
        """Each lease has the units paid to its miner and to its committee: (earned, judged)."""
        self.compensation = {}
        """Each slashed lease has the part of its bond that went to the job."""
        self.stakes = {}
        """Each miner that has staked or been hired has (free, bonded)."""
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

    def stake(self, sender, amount):
        self._change_stake(sender, free=amount)
        self._transfer(sender, -amount)

    def unstake(self, sender, amount):
        _require(amount <= self.stake_of(sender)[0], "InsufficientStake")
        self._change_stake(sender, free=-amount)
        self._transfer(sender, amount)

    def open(self, sender, terms):
        job, size = terms.digest(self.domain), len(terms.committee)
        _require(sender == terms.poster, "NotThePoster")
        _require(job not in self.escrows, "JobExists")
        _require(self.now <= terms.deadline, "DeadlinePassed")
        is_majority = terms.threshold <= size < 2 * terms.threshold
        _require(size <= MAX_COMMITTEE and is_majority, "BadCommittee")
        previous = 0
        for member in (int(address, 16) for address in terms.committee):
            _require(member > previous and member != int(self.domain.market, 16), "BadMember")
            previous = member

        self.open_jobs |= {job}
        self.escrows[job] = terms.budget
        self._transfer(sender, -terms.budget)

    def hire(self, sender, terms, signed_bids):
        """Open a lease for each bid that can be honoured, and skip the others."""
        job = terms.digest(self.domain)
        _require(sender == terms.poster, "NotThePoster")
        _require(job in self.open_jobs, "JobNotOpen")
        _require(self.now <= terms.deadline, "DeadlinePassed")
        for signed in signed_bids:
            self._hire(job, terms, signed)

    def redeem(self, lease, vouchers):
        is_final = all(voucher.message.is_final for voucher in vouchers.values())
        lease = self._open_lease(lease)
        tallies = _tallies(lease, vouchers)
        counts = _count(lease, tallies)
        for member, voucher in tallies:
            is_signed = self._is_signed(member, voucher, lease=lease.id, is_final=is_final)
            _require(is_signed, "BadSignature")
            _require(not is_final or _counts_of(voucher) == counts, "CountsDiffer")

        self._pay(lease, *counts)
        if is_final:
            self._close_lease(lease, LeaseState.FINISHED, counts[0])

    def slash(self, lease, result, verdicts):
        claimed, replayed = result.message, next(iter(verdicts.values())).message
        lease = self._open_lease(lease)
        differs = (claimed.output, claimed.state) != (replayed.output, replayed.state)
        _require(differs, "ReplayAgrees")
        _require(self._is_signed(lease.bid.miner, result, lease=lease.id), "BadSignature")
        tallies = _tallies(lease, verdicts)
        earned, judged = _count(lease, tallies)
        fraud = {"assignment": claimed.assignment, "output": replayed.output}
        for member, verdict in tallies:
            is_signed = self._is_signed(
                member, verdict, lease=lease.id, state=replayed.state, **fraud
            )
            _require(is_signed, "BadSignature")
            _require(_counts_of(verdict) == (earned, judged), "CountsDiffer")

        self._pay(lease, earned, judged)
        self._close_lease(lease, LeaseState.SLASHED, earned)
        self._forfeit(lease, judged - earned)

    def expire(self, lease):
        lease = self._open_lease(lease)
        _require(self.now > lease.terms.deadline + self.claim_window, "ClaimWindowOpen")
        self._close_lease(lease, LeaseState.EXPIRED, self.paid[lease.id][0])

    def close(self, sender, terms):
        job = terms.digest(self.domain)
        _require(job in self.open_jobs, "JobNotOpen")
        _require(sender == terms.poster or self.now > terms.deadline, "NotThePoster")

        self.open_jobs -= {job}
        self.credits[terms.poster] += self.escrows[job]
        self.escrows[job] = 0

    def claim(self, account):
        if amount := self.credits.pop(account, 0):
            self._transfer(account, amount)

    def _hire(self, job, terms, signed):
        bid = signed.message
        lease, reserve = bid.digest(self.domain), bid.units * (bid.price + _fees(terms))
        has_wallet = int(bid.wallet, 16) not in (0, int(self.domain.market, 16))
        is_acceptable = bid.job == job and bid.price <= terms.max_price and has_wallet
        is_fresh = lease not in self.leases and self.now <= bid.expiry
        is_covered = bid.bond <= self.stake_of(bid.miner)[0] and reserve <= self.escrows[job]
        if is_acceptable and is_fresh and is_covered and self._is_signed(bid.miner, signed):
            self.escrows[job] -= reserve
            self._change_stake(bid.miner, free=-bid.bond, bonded=bid.bond)
            self.leases[lease] = Lease(lease, terms, bid)
            self.paid[lease] = (0, 0)

    def _pay(self, lease, earned, judged):
        """Pay for the units that are new. Counts are cumulative, so an old voucher does nothing."""
        old_earned, old_judged = self.paid[lease.id]
        earned, judged = max(earned, old_earned), max(judged, old_judged)
        self.paid[lease.id] = (earned, judged)
        self.credits[lease.bid.wallet] += (earned - old_earned) * lease.bid.price
        for member in lease.terms.committee:
            self.credits[member] += (judged - old_judged) * lease.terms.fee

    def _close_lease(self, lease, state, sound):
        bid, (earned, judged) = lease.bid, self.paid[lease.id]
        self.leases[lease.id] = replace(lease, state=state, sound=sound)
        returned = 0 if state is LeaseState.SLASHED else bid.bond
        self._change_stake(bid.miner, free=returned, bonded=-bid.bond)
        unspent = (bid.units - earned) * bid.price + (bid.units - judged) * _fees(lease.terms)
        self._give_back(lease, unspent)

    def _forfeit(self, lease, spoiled):
        terms, bond = lease.terms, lease.bid.bond
        compensation = min(bond, spoiled * terms.shards * (terms.max_price + _fees(terms)))
        self.compensation[lease.id] = compensation
        self._give_back(lease, compensation)
        self.burned += bond - compensation
        self.held -= bond - compensation

    def _give_back(self, lease, amount):
        if lease.bid.job in self.open_jobs:
            self.escrows[lease.bid.job] += amount
        else:
            self.credits[lease.terms.poster] += amount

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


def _tallies(lease, counts):
    """Return what the members signed, in committee order. Strangers are left out."""
    return [(member, counts[member]) for member in lease.terms.committee if member in counts]


def _count(lease, tallies):
    """Return the highest earned and judged counts that a threshold of members reach."""
    threshold, counts = lease.terms.threshold, [_counts_of(signed) for _, signed in tallies]
    _require(len(counts) >= threshold, "TooFewTallies")
    _require(all(earned <= judged <= lease.bid.units for earned, judged in counts), "BadCount")
    return tuple(sorted(column)[-threshold] for column in zip(*counts, strict=True))


def _counts_of(signed):
    return signed.message.earned, signed.message.judged


def _fees(terms):
    """Return what the whole committee earns for one unit."""
    return terms.fee * len(terms.committee)


def _require(condition, error):
    if not condition:
        raise Reverted(error)
