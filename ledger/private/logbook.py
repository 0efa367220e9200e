"""Stores a private network's log on the log server's disk. Each call blocks, and is atomic."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self

from ledger.chain.client import ChainError
from ledger.chain.contracts import ENDINGS
from ledger.private.rules import Call, Fact, LoggedJob, Page, Rules
from market.base.blobs import digest_of
from market.base.record import Digest
from market.protocol.lease import Lease, LeaseState
from market.protocol.messages import Bid, Terms
from market.settings.network import Network

_VERSION = 1
_BUSY_SECONDS = 30
_SCHEMA = f"""
CREATE TABLE pages (number INTEGER PRIMARY KEY, call TEXT NOT NULL UNIQUE, page TEXT NOT NULL);
CREATE TABLE jobs (id TEXT PRIMARY KEY, terms TEXT NOT NULL, is_open INTEGER NOT NULL);
CREATE TABLE leases (id TEXT PRIMARY KEY, bid TEXT NOT NULL, state TEXT NOT NULL);
PRAGMA user_version = {_VERSION};
"""


class Logbook:
    def __init__(self, data: Path, network: Network) -> None:
        self.path = data.absolute() / f"log-{network.market.lower()}.sqlite"
        self.name = str(self.path)
        self._network = network

    @classmethod
    def create(cls, data: Path, network: Network) -> Self:
        """Begin a new network's log. A log begun again would contradict every member's books."""
        logbook, origin = cls(data, network), digest_of(network.market.encode())
        data.mkdir(parents=True, exist_ok=True)
        first = Page(number=0, parent=origin, time=int(time.time()), call=origin, facts=())
        with closing(sqlite3.connect(logbook.path)) as database, database:
            database.executescript(_SCHEMA)
            _Tables(database).append(first)
        return logbook

    def head(self) -> Page:
        with self._tables() as tables:
            return tables.head()

    def pages(self, first: int, last: int) -> list[Page]:
        with self._tables() as tables:
            return tables.pages("WHERE number BETWEEN ? AND ? ORDER BY number", first, last)

    def is_job_open(self, job: Digest) -> bool | None:
        with self._tables() as tables:
            return found.is_open if (found := tables.job(job)) else None

    def write(self, caller: str, call: Call) -> Page:
        """Append the call's page. A repeated call, as after a lost answer, gets the same page."""
        name = digest_of(caller.encode() + call.encode())
        with self._tables("BEGIN IMMEDIATE") as tables:
            if earlier := tables.pages("WHERE call = ?", name):
                return earlier[0]
            head = tables.head()
            now, number = max(head.time, int(time.time())), head.number + 1
            facts = tuple(Rules(self._network, tables, caller, now).process(call))
            page = Page(number=number, parent=head.digest, time=now, call=name, facts=facts)
            tables.append(page)
        return page

    @contextmanager
    def _tables(self, begin: str = "BEGIN") -> Iterator["_Tables"]:
        address = f"{self.path.as_uri()}?mode=rw"
        try:
            with closing(sqlite3.connect(address, _BUSY_SECONDS, uri=True)) as database, database:
                database.execute(begin)
                if database.execute("PRAGMA user_version").fetchone()[0] > _VERSION:
                    raise ChainError(f"A newer Tensorbid wrote {self.path}. Upgrade this one.")
                yield _Tables(database)
        except sqlite3.DatabaseError as error:
            raise ChainError(
                f"Cannot use the network's log at {self.path}: {error}. Check the disk. If the "
                "file is lost, start a new network with `tensorbid network create`."
            ) from None


class _Tables:
    """Holds the pages, and the current state of each job and lease."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute

    def head(self) -> Page:
        return self.pages("ORDER BY number DESC LIMIT 1")[0]

    def pages(self, which: str, *values: object) -> list[Page]:
        return [Page.decode(row[0]) for row in self._run(f"SELECT page FROM pages {which}", values)]

    def job(self, job: Digest) -> LoggedJob | None:
        row = self._run("SELECT terms, is_open FROM jobs WHERE id = ?", (job,)).fetchone()
        return LoggedJob(Terms.decode(row[0]), bool(row[1])) if row else None

    def lease(self, lease: Digest) -> Lease | None:
        row = self._run("SELECT bid, state FROM leases WHERE id = ?", (lease,)).fetchone()
        if row is None:
            return None
        bid = Bid.decode(row[0])
        job = self.job(bid.job)
        assert job is not None
        return Lease(lease, job.terms, bid, LeaseState(row[1]))

    def append(self, page: Page) -> None:
        row = (page.number, page.call, page.model_dump_json())
        self._run("INSERT INTO pages VALUES (?, ?, ?)", row)
        for fact in page.facts:
            self._apply(fact)

    def _apply(self, fact: Fact) -> None:
        match fact.name:
            case "JobOpened":
                terms = Terms.from_struct(fact.values["terms"]).model_dump_json()
                self._run("INSERT INTO jobs VALUES (?, ?, 1)", (fact.job, terms))
            case "JobClosed":
                self._run("UPDATE jobs SET is_open = 0 WHERE id = ?", (fact.job,))
            case "LeaseOpened":
                bid = Bid.from_struct(fact.values["bid"]).model_dump_json()
                self._run("INSERT INTO leases VALUES (?, ?, ?)", (fact.lease, bid, LeaseState.OPEN))
            case "LeaseClosed":
                state = ENDINGS[fact.values["ending"]]
                self._run("UPDATE leases SET state = ? WHERE id = ?", (state, fact.lease))
