"""The requests that a keeper answers."""

from typing import Annotated

from pydantic import Field

from ledger.chain import RevertedError
from ledger.chainless import MOST_PAGES, LogView
from ledger.logbook import Logbook
from market.logbook import Call, Page
from market.record import Digest, Record
from node.net.host import Contact
from node.net.wire import Count, Done, Method
from node.party import Party
from node.waiting import blocking


class Span(Record):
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
LOG_PAGES = Method("log pages", Span, Pages)
LOG_JOB = Method("log job", JobName, JobStanding)
LOG_WRITE = Method("log write", Motion, Ruling)


def serve_log(party: Party) -> None:
    """If this node keeps one. Only members get as far as a request."""
    view = party.connection.view
    if not isinstance(view, LogView) or not isinstance(logbook := view.log, Logbook):
        return

    async def head(_caller: Contact, _request: Done) -> Page:
        return await blocking(logbook.head)

    async def pages(_caller: Contact, span: Span) -> Pages:
        last = view.page_end(span.first, span.last)
        return Pages(pages=tuple(await blocking(logbook.pages, span.first, last)))

    async def job(_caller: Contact, name: JobName) -> JobStanding:
        return JobStanding(is_open=await blocking(logbook.is_job_open, name.job))

    async def write(caller: Contact, motion: Motion) -> Ruling:
        try:
            return Ruling(page=await blocking(logbook.write, caller.address, motion.call))
        except RevertedError as error:
            return Ruling(broken_rule=error.name)

    party.peers.handle(LOG_HEAD, head)
    party.peers.handle(LOG_PAGES, pages)
    party.peers.handle(LOG_JOB, job)
    party.peers.handle(LOG_WRITE, write)
