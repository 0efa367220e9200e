"""Tells a verifier's operator whether it is on the committee, and when a removed one may stop."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import trio

from ledger.books import Books, BooksError, PaymentKind
from ledger.books.reports import OPEN_JOBS
from ledger.chain.client import ChainError
from market.protocol.messages import Terms
from node.runtime.connection import Connection
from node.runtime.watch import ChainWatch
from node.system.waiting import blocking

log = logging.getLogger(__name__)

_POLLS_BETWEEN_LOOKS = 30
_JOBS_PER_PAGE = 500


@dataclass(frozen=True)
class Standing:
    text: str
    may_stop: bool = False


def standing_of(connection: Connection, block: int, now: int) -> Standing:
    """Return a verifier's standing, given books that have reached `block`. This blocks."""
    view, books, address = connection.view, connection.books, connection.key.address
    if address in view.seats()[1]:
        return Standing("on the committee")
    if not view.peer_of(address):
        return Standing("not on the committee. `tensorbid network propose` adds a verifier")
    # Until then the books may lack a job that opened just before the change.
    if block < view.network.first_block or address in view.seats(block)[1]:
        return Standing("removed, but that is not confirmed yet. Keep it running")
    jobs = {each.bid.job: each.terms for each in books.open_leases()} | _hiring(books, now)
    if deadlines := [terms.deadline for terms in jobs.values() if address in terms.committee]:
        last = datetime.fromtimestamp(min(max(deadlines), 2**37), UTC)
        return Standing(
            f"removed, but jobs still name it: {len(deadlines)}, with deadlines up to "
            f"{last:%Y-%m-%d %H:%M} UTC. Keep it running"
        )
    if books.unread_blocks():
        return Standing("removed, but older blocks may hold a job that names it. Keep it running")
    return Standing("removed, and no open job or lease names it. It may stop", may_stop=True)


def _hiring(books: Books, now: int) -> dict[str, Terms]:
    """Return the jobs that can still hire."""
    found, after = {}, None
    while page := books.reports.page([PaymentKind.ESCROW], _JOBS_PER_PAGE, after, None, OPEN_JOBS):
        for job, (row, _) in books.reports.jobs({each.job for each in page if each.job}).items():
            if (terms := Terms.decode(row.terms)).deadline >= now:
                found[job] = terms
        after = page[-1].time, page[-1].id or 0
    return found


async def announce_standing(connection: Connection, watch: ChainWatch) -> None:
    """Log each step from a verifier's removal until it may stop. Other nodes make no request."""

    def is_removed() -> bool:
        return any(each.address == connection.key.address for each in watch.verifiers[1])

    while True:
        await watch.signal.until(is_removed)
        said = None
        while is_removed():
            with suppress(ChainError, BooksError):
                if said is None or not said.may_stop:
                    standing = await blocking(standing_of, connection, watch.block, watch.now())
                    if standing != said:
                        log.warning("This verifier is %s.", (said := standing).text)
            await trio.sleep(_POLLS_BETWEEN_LOOKS * connection.network.timing.poll)
