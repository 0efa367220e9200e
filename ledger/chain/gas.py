"""Limits what a key pays for gas, and waits while gas costs more."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from ledger.chain.client import Chain, ChainError
from market.settings.network import GWEI, MAX_GAS_PRICE

log = logging.getLogger(__name__)

_POLL_SECONDS = (0.25, 15.0)


class GasPriceError(ChainError):
    """Gas stayed above the ceiling, so the transaction was not sent."""


@dataclass(frozen=True)
class Ceiling:
    """A ceiling limits one transaction's gas price, and says how long it waits for that price."""

    price: int = MAX_GAS_PRICE * GWEI
    """The transaction offers at most this many wei for a unit of gas."""
    seconds: float = 0
    """It waits this long for a lower price, if that is longer than its sender's patience."""
    lifted_at: int | None = None
    """From this chain time it pays any price, because waiting longer would forfeit pay."""
    sleep: Callable[[float], None] = time.sleep
    """This is called between two readings of the price. It may raise to end the wait."""

    def is_lifted(self, chain: Chain) -> bool:
        return self.lifted_at is not None and chain.now() >= self.lifted_at

    def explain(self, current: int) -> str:
        return (
            f"Gas costs {current / GWEI:,.6g} gwei, and max_gas_price in network.toml allows "
            f"{self.price / GWEI:,.6g}."
        )

    def wait(self, chain: Chain, patience: float) -> None:
        """Return once gas may be bought. Raise `GasPriceError` if the time runs out first."""
        seconds = max(patience, self.seconds)
        deadline, pause = time.monotonic() + seconds, _POLL_SECONDS[0]
        has_warned = False
        while (current := chain.gas_price()) > self.price:
            if self.is_lifted(chain):
                log.warning("%s Paying it, since a claim window is ending.", self.explain(current))
                return
            if time.monotonic() > deadline:
                raise GasPriceError(
                    f"{self.explain(current)} It did not fall in {seconds:,.0f} s, so nothing was "
                    "sent. Try again later, or raise max_gas_price."
                )
            if not has_warned:
                log.warning("%s Waiting for it to fall.", self.explain(current))
                has_warned = True
            self.sleep(pause)
            pause = min(1.5 * pause, _POLL_SECONDS[1], patience / 8)
        if has_warned:
            log.info("Gas is below the ceiling again.")
