"""Reads a network's verifiers from its contract. The file says only where the network began."""

import logging
from collections.abc import Iterable

from pydantic import ValidationError

from ledger.chain.client import Chain, ChainError
from ledger.chain.contracts import MarketView
from ledger.chain.endpoint import Retries
from market.settings.network import Network, Verifier

log = logging.getLogger(__name__)

_NOWHERE = "1" * 32
"""No node has this peer id. It stands for a peer that the contract holds in a form of no use."""
_ONE_SHORT_TRY = Retries(connect=3, answer=5, deadline=0)


class CommitteeReader:
    """Keeps a network's verifiers as the contract has them. Every method blocks."""

    def __init__(self, view: MarketView, network: Network | None = None) -> None:
        self.network = network or view.network
        """This is the network with the verifiers that were read last."""
        self.epoch = 0
        self._view = view
        self._others: dict[str, Verifier | None] = {}

    @property
    def is_stale(self) -> bool:
        """Return whether the view has seen an event of a later committee. This does not block."""
        return self._view.newest_epoch > self.epoch

    def read(self) -> Network:
        """Return the network with its present verifiers. It takes one request if none changed."""
        if not self.network.has_committee_on_chain:
            return self.network
        epoch, members, threshold = self._view.seats()
        is_same = (members, threshold) == (self.network.committee, self.network.threshold)
        # Until the first change the file may say better where a verifier is.
        if not is_same or epoch != self.epoch:
            verifiers = [self._verifier(member) or _nowhere(member) for member in members]
            seats = {"verifiers": verifiers, "threshold": threshold}
            self.network, self._others = self.network.model_copy(update=seats), {}
        # A reorganisation may have undone the change that an event told of.
        self.epoch = self._view.newest_epoch = epoch
        return self.network

    def unknown(self, addresses: Iterable[str]) -> set[str]:
        """Return the addresses that `look_up` would have to ask about. This does not block."""
        if not self.network.has_committee_on_chain:
            return set()
        return set(addresses) - set(self.network.committee) - self._others.keys()

    def look_up(self, addresses: Iterable[str]) -> None:
        for address in self.unknown(addresses):
            self._others[address] = self._verifier(address)

    def former(self, addresses: Iterable[str]) -> list[Verifier]:
        """Return the former verifiers that `look_up` has found among these. This does not block."""
        return [found for each in sorted(addresses) if (found := self._others.get(each))]

    def _verifier(self, address: str) -> Verifier | None:
        if not (peer := self._view.peer_of(address)):
            return None
        try:
            return Verifier(address=address, peer=peer)
        except ValidationError:
            log.warning("The contract has no valid peer for the verifier %s.", address)
            return _nowhere(address)


def _nowhere(address: str) -> Verifier:
    return Verifier(address=address, peer=_NOWHERE)


def current_network(network: Network) -> Network:
    """Return the network with its present verifiers, or as it is if the chain does not answer.

    This is for commands that move no money, and so work without a chain.
    """
    if not network.has_committee_on_chain:
        return network
    try:
        return CommitteeReader(MarketView(network, Chain(network.rpc_url, _ONE_SHORT_TRY))).read()
    except ChainError as error:
        log.debug("Using the verifiers in network.toml. %s", error)
        return network
