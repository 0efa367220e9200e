"""The bids that answer one offer."""

from collections.abc import Collection
from contextlib import suppress

from market.base.errors import PeerError
from market.protocol.arithmetic import INEXACT, is_exact
from market.protocol.auction import validate_bid
from market.protocol.listings import MAX_LISTINGS, Supply
from market.protocol.messages import Bid, Offer
from market.protocol.signing import Signed
from market.protocol.spec import Posting
from node.net.host import Contact

MAX_BIDS = 10_000


class Bids:
    def __init__(
        self, posting: Posting, offer: Offer, barred: Collection[str], lateness: int = 0
    ) -> None:
        self.offer, self._lateness = offer, lateness
        self.barred = barred
        self.supply: Supply | None = None
        self.taken: dict[str, tuple[Signed[Bid], Contact]] = {}
        """The valid bids so far, by miner."""
        self.expected: set[str] = set()
        """The miners that could bid, by their listings."""
        self._spec = posting.spec
        self._terms = posting.terms
        self._unfit: set[str] = set()
        self._awaited = set(posting.spec.miners) - set(barred) or None
        """The miners that could still bid, or None if that is not known."""

    @property
    def is_complete(self) -> bool:
        """Whether every miner that could bid has done so."""
        is_checked = self.supply is not None or not self._spec.hardware
        return is_checked and bool(self.taken) and self._awaited == set()

    def validate(self, bid: Bid) -> None:
        spec = self._spec
        if len(self.taken) >= MAX_BIDS:
            raise PeerError("the auction is full")
        if bid.miner in self.barred or bid.wallet in self.barred:
            raise PeerError("this miner may not bid on the job")
        if not spec.admits(bid.miner):
            raise PeerError("the job names other miners")
        validate_bid(bid, self.offer, self._terms, self._lateness)
        if bid.arithmetic == INEXACT and not spec.accepts_inexact:
            raise PeerError("the job does not accept inexact miners")
        if not (is_exact(bid.arithmetic) or bid.arithmetic == INEXACT or spec.traits.is_batch):
            raise PeerError("the bid names the arithmetic of another release than the poster's")
        if bid.miner in self._unfit:
            raise PeerError(f"the job needs {spec.hardware}, and this miner lists no such thing")

    def take(self, signed: Signed[Bid], bidder: Contact) -> None:
        self.validate(signed.message)
        self.taken[signed.message.miner] = signed, bidder
        if self._awaited:
            self._awaited.discard(signed.message.miner)

    def take_over(self, earlier: "Bids") -> None:
        """Take the bids that came too late for an earlier offer, and that answer this one too."""
        for signed, bidder in earlier.taken.values():
            with suppress(PeerError):
                self.take(signed, bidder)

    def compare_with(self, supply: Supply) -> None:
        """Learn from the listings whom to wait for, and who admits to lacking the hardware."""
        self.supply, self._unfit = supply, supply.unfit(self._spec)
        for miner in self._unfit:
            self.taken.pop(miner, None)
        prospects = supply.prospects(self._spec, self.offer.bond, self._terms.threshold)
        expected = {each.miner for each in prospects if each.price <= self._terms.max_price}
        self.expected = expected.difference(self.barred)
        # A verifier that has just started lists nobody, and a full one leaves some miners out.
        if self.expected and len(supply.resources) < MAX_LISTINGS:
            self._awaited = self.expected - self.taken.keys()
