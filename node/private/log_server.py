"""The verifier that keeps a private network's log answers these requests."""

from typing import Annotated

from pydantic import Field

from ledger.chain.client import RevertedError
from ledger.chain.contracts import MarketView
from ledger.private.chainless import MOST_PAGES, LogView
from ledger.private.logbook import Logbook
from ledger.private.rules import Call, Page
from market.base.record import Digest, Record
from market.protocol.wire import Count, Done, Method
from node.net.host import Contact
from node.net.peers import Peers
from node.system.waiting import blocking


class PageRange(Record):
    first: Count
    last: Count


class Pages(Record):
    pages: Annotated[tuple[Page, ...], Field(max_length=MOST_PAGES)]


class JobName(Record):
    job: Digest


class JobStanding(Record):
    is_open: bool | None


class Motion(Record):
    call: Annotated[Call, Field(discriminator="kind")]


class Ruling(Record):
    page: Page | None = None
    broken_rule: Annotated[str, Field(pattern=r"^[A-Za-z]{0,40}$")] = ""


LOG_HEAD = Method("log head", Done, Page)
LOG_PAGES = Method("log pages", PageRange, Pages)
LOG_JOB = Method("log job", JobName, JobStanding)
LOG_WRITE = Method("log write", Motion, Ruling)


def serve_log(peers: Peers, view: MarketView) -> None:
    """Answer for the network's log, if this node keeps it. Only members get as far as a request."""
    if not isinstance(view, LogView) or not isinstance(logbook := view.log, Logbook):
        return

    async def head(_caller: Contact, _request: Done) -> Page:
        return await blocking(logbook.head)

    async def pages(_caller: Contact, span: PageRange) -> Pages:
        last = view.page_end(span.first, span.last)
        return Pages(pages=tuple(await blocking(logbook.pages, span.first, last)))

    async def job(_caller: Contact, name: JobName) -> JobStanding:
        return JobStanding(is_open=await blocking(logbook.is_job_open, name.job))

    async def write(caller: Contact, motion: Motion) -> Ruling:
        try:
            return Ruling(page=await blocking(logbook.write, caller.address, motion.call))
        except RevertedError as error:
            return Ruling(broken_rule=error.name)

    peers.handle(LOG_HEAD, head)
    peers.handle(LOG_PAGES, pages)
    peers.handle(LOG_JOB, job)
    peers.handle(LOG_WRITE, write)
