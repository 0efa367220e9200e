"""Applies the rules of `Market.sol` on a network with no chain, where every amount is zero.

All that the contract then does is to put a few facts in order. The log server records them in
pages, which take the place of blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field

from ledger.chain.client import RevertedError
from ledger.chain.contracts import ENDINGS
from market.base.blobs import digest_of
from market.base.errors import PeerError
from market.base.record import Digest, Record
from market.protocol.lease import Lease, LeaseState
from market.protocol.messages import MAX_COMMITTEE, Bid, Result, Terms, Verdict, Voucher
from market.protocol.signing import Signed, Uint64
from market.settings.network import Network

_MAX_BIDS = 256


class OpenJob(Record):
    kind: Literal["open"] = "open"
    terms: Terms


class HireMiners(Record):
    kind: Literal["hire"] = "hire"
    job: Digest
    bids: Annotated[tuple[Signed[Bid], ...], Field(max_length=_MAX_BIDS)]


class CloseJob(Record):
    kind: Literal["close"] = "close"
    job: Digest


class FinishLease(Record):
    kind: Literal["finish"] = "finish"
    lease: Digest
    vouchers: Annotated[tuple[Signed[Voucher], ...], Field(max_length=MAX_COMMITTEE)]


class SlashLease(Record):
    kind: Literal["slash"] = "slash"
    lease: Digest
    result: Signed[Result]
    verdicts: Annotated[tuple[Signed[Verdict], ...], Field(max_length=MAX_COMMITTEE)]


class ExpireLease(Record):
    kind: Literal["expire"] = "expire"
    lease: Digest


Call = OpenJob | HireMiners | CloseJob | FinishLease | SlashLease | ExpireLease


class Fact(Record):
    """A fact stands for one of the contract's events, and has the same name and values."""

    name: Literal["JobOpened", "JobClosed", "LeaseOpened", "Slashed", "LeaseClosed"]
    job: Digest
    lease: Digest | None = None
    values: dict[str, Any] = {}


class Page(Record):
    """A page records what one call did. The first page is empty, and names the network."""

    version: Literal[1] = 1
    number: Uint64
    parent: Digest
    time: Uint64
    call: Digest
    facts: tuple[Fact, ...]

    @property
    def digest(self) -> Digest:
        return digest_of(self.encode())


@dataclass(frozen=True)
class LoggedJob:
    terms: Terms
    is_open: bool


class LogState(Protocol):
    """Looks up jobs and leases as the pages so far have left them."""

    def job(self, job: Digest) -> LoggedJob | None: ...

    def lease(self, lease: Digest) -> Lease | None: ...


def claim_window(network: Network) -> int:
    return int(network.timing.chain)


@dataclass(frozen=True)
class Rules:
    network: Network
    state: LogState
    caller: str
    now: int

    def process(self, call: Call) -> list[Fact]:
        """Return the call's facts, or raise `RevertedError` with the name of the broken rule."""
        _require(self.network.admits(self.caller), "NotAMember")
        match call:
            case OpenJob():
                return self._open(call.terms)
            case HireMiners():
                return self._hire(call.job, call.bids)
            case CloseJob():
                return self._close(call.job)
            case FinishLease():
                return self._finish(self._open_lease(call.lease), call.vouchers)
            case SlashLease():
                return self._slash(self._open_lease(call.lease), call.result, call.verdicts)
            case ExpireLease():
                return self._expire(self._open_lease(call.lease))

    def _open(self, terms: Terms) -> list[Fact]:
        network, job = self.network, terms.digest(self.network.domain)
        _require(self.caller == terms.poster, "NotThePoster")
        _require(self.state.job(job) is None, "JobExists")
        _require(self.now <= terms.deadline, "DeadlinePassed")
        is_ours = (terms.committee, terms.threshold) == (network.committee, network.threshold)
        _require(is_ours, "NotTheCommittee")
        _require(terms.is_free and not terms.budget, "NotFree")
        return [Fact(name="JobOpened", job=job, values={"terms": terms.to_struct()})]

    def _hire(self, job: Digest, bids: Sequence[Signed[Bid]]) -> list[Fact]:
        terms = self._open_job(job)
        _require(self.caller == terms.poster, "NotThePoster")
        _require(self.now <= terms.deadline, "DeadlinePassed")
        domain = self.network.domain
        chosen = {s.message.digest(domain): s.message for s in bids if self._is_acceptable(job, s)}
        return [
            Fact(name="LeaseOpened", job=job, lease=lease, values={"bid": bid.to_struct()})
            for lease, bid in chosen.items()
            if self.state.lease(lease) is None
        ]

    def _is_acceptable(self, job: Digest, signed: Signed[Bid]) -> bool:
        bid = signed.message
        is_fresh = bid.job == job and self.now <= bid.expiry
        is_wanted = not bid.price and not bid.bond and self.network.admits(bid.miner)
        return is_fresh and is_wanted and self._signer(signed) == bid.miner

    def _close(self, job: Digest) -> list[Fact]:
        terms = self._open_job(job)
        _require(self.caller == terms.poster or self.now > terms.deadline, "NotThePoster")
        return [Fact(name="JobClosed", job=job)]

    def _finish(self, lease: Lease, vouchers: Sequence[Signed[Voucher]]) -> list[Fact]:
        self._validate_tallies(lease, vouchers)
        _require(vouchers[0].message.is_final, "NotFinal")
        return [_closed(lease, LeaseState.FINISHED, vouchers[0].message.earned)]

    def _slash(
        self, lease: Lease, signed: Signed[Result], verdicts: Sequence[Signed[Verdict]]
    ) -> list[Fact]:
        self._validate_tallies(lease, verdicts)
        result, verdict = signed.message, verdicts[0].message
        differs = (result.output, result.signed_state) != (verdict.output, verdict.signed_state)
        _require(differs, "ReplayAgrees")
        is_judged = (result.lease, result.assignment) == (lease.id, verdict.assignment)
        _require(is_judged and self._signer(signed) == lease.bid.miner, "BadSignature")
        nothing = {"compensation": 0, "burned": 0}
        return [
            _closed(lease, LeaseState.SLASHED, verdict.earned),
            Fact(name="Slashed", job=lease.bid.job, lease=lease.id, values=nothing),
        ]

    def _expire(self, lease: Lease) -> list[Fact]:
        _require(self.now > lease.terms.deadline + claim_window(self.network), "ClaimWindowOpen")
        return [_closed(lease, LeaseState.EXPIRED, 0)]

    def _validate_tallies(
        self, lease: Lease, tallies: Sequence[Signed[Voucher]] | Sequence[Signed[Verdict]]
    ) -> None:
        """Check that a threshold of the committee has signed one message about this lease."""
        _require(len(tallies) >= lease.terms.threshold, "TooFewTallies")
        counts = tallies[0].message
        _require(counts.earned <= counts.judged <= lease.bid.units, "BadCount")
        signers = {self._signer(tally) for tally in tallies}
        _require(signers <= set(lease.terms.committee) and counts.lease == lease.id, "BadSignature")
        _require(len(signers) == len(tallies), "BadMember")
        _require(all(tally.message == counts for tally in tallies), "CountsDiffer")

    def _open_job(self, job: Digest) -> Terms:
        if (found := self.state.job(job)) is None or not found.is_open:
            raise RevertedError("JobNotOpen", {})
        return found.terms

    def _open_lease(self, lease: Digest) -> Lease:
        if (found := self.state.lease(lease)) is None or not found.is_open:
            raise RevertedError("LeaseNotOpen", {})
        return found

    def _signer(self, signed: Signed[Any]) -> str | None:
        try:
            return signed.signer(self.network.domain)
        except PeerError:
            return None


def _closed(lease: Lease, state: LeaseState, sound: int) -> Fact:
    values = {"ending": ENDINGS.index(state), "sound": sound}
    return Fact(name="LeaseClosed", job=lease.bid.job, lease=lease.id, values=values)


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise RevertedError(rule, {})
