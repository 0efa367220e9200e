"""Applies the operator's rules on which work a miner takes, and for how long."""

import time

from ledger.chain.contracts import MarketView
from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol.messages import Terms
from market.settings.network import Network
from node.operator.config import NodeConfig


class NotNowError(PeerError):
    """The miner may bid on the same offer later."""


class Policy:
    def __init__(self, config: NodeConfig, network: Network) -> None:
        self.hours = config.working_hours
        self.takes_inexact = config.inexact
        self.is_stopping = False
        trusted = config.trusted_verifiers
        # A contract that holds the verifiers opens no job with others, but they change.
        follows_chain = trusted is None and network.has_committee_on_chain
        self._trusted = None if follows_chain else network.committee if trusted is None else trusted
        self._blocked = set(config.blocked_posters)
        self._longest = config.limits.lease or float("inf")

    @property
    def is_on_duty(self) -> bool:
        return not self.is_stopping and self.hours.seconds_left(time.time()) > 0

    def validate_job(self, terms: Terms) -> None:
        if terms.poster in self._blocked:
            raise PeerError("its poster is in blocked_posters")
        if self._trusted is not None and (strangers := set(terms.committee) - set(self._trusted)):
            raise PeerError(f"its verifier {min(strangers)} is not in trusted_verifiers")
        if self.is_stopping:
            raise PeerError("the node is stopping")
        if not self.is_on_duty:
            raise NotNowError("it is outside this node's working hours")

    def validate_sponsor(self, view: MarketView, job: Digest) -> None:
        """Refuse a job that a blocked poster has handed off under a new key. This blocks."""
        may_be = self._blocked and view.network.has_committee_on_chain
        if may_be and (hand_off := view.hand_off(job)) and hand_off.sponsor in self._blocked:
            raise PeerError("its poster is in blocked_posters")

    def validate_length(self, seconds: float) -> None:
        """Refuse a lease that is expected to take too many `seconds`."""
        if seconds > self._longest:
            raise PeerError("it would take longer than limits.lease")
        if seconds > self.hours.seconds_left(time.time()):
            raise PeerError("it would not end within this node's working hours")

    def reason_to_leave(self, terms: Terms, held: float) -> str | None:
        """Return why to leave a lease after `held` seconds, if at all. Estimates can be wrong."""
        try:
            self.validate_job(terms)
        except PeerError as error:
            return str(error)
        return "it has lasted as long as limits.lease" if held > self._longest else None
