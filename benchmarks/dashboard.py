"""Measure how long each of the dashboard's routes takes over a million payments.

    python -m benchmarks.dashboard [--books POSTGRESQL_URL] [--home FOLDER]

The books are a verifier's, filled with a made-up year of a busy market through the follower's own
writer of payments. The real command serves them over HTTP while it follows a real, idle chain.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from random import Random

import requests
from eth_utils.address import to_checksum_address
from sqlalchemy import insert
from sqlmodel import SQLModel

from ledger.books import Books, PaymentKind
from ledger.books.payments import Payment, append_payments
from ledger.books.tables import AuditRow, JobRow, LeaseRow, ReputationRow, ResultRow, StakeRow
from market.settings.jobfile import JobFile
from market.settings.reading import load_settings
from node.operator.config import NodeFiles
from node.operator.connecting import connect_node
from node.poster.records.folder import JobFolder, JobState, LeaseCounts, Progress, Score
from node.poster.submit.draft import draft_job, file_job
from node.runtime.connection import Connection
from node.system.home import Home
from node.testnet.demo import JOB_FILE
from node.testnet.genesis import TIMING, Size
from node.testnet.testnet import Testnet
from tests.commands import Terminal, finish
from tests.parties import make_bid, make_terms

TARGET_MS = 200
YEAR = 365 * 86_400
MINERS, POSTERS, SHARDS, COMMITTEE = 5000, 500, 4, 3
POSTED_JOBS, CURVE_POINTS = 500, 200
PAYMENTS_A_JOB = 46
TRIES = 10


class History:
    """One miner, one wallet and one poster take part in every job, as the worst case for them."""

    def __init__(self, jobs: int) -> None:
        self._draw = Random(0)
        self.miners, self.wallets = ([self._address() for _ in range(MINERS)] for _ in "mw")
        self.posters = [self._address() for _ in range(POSTERS)]
        self.committee = [self._address() for _ in range(COMMITTEE)]
        self.jobs = [self._digest() for _ in range(jobs)]
        self.leases: dict[str, list[str]] = defaultdict(list)

    def write(self, books: Books) -> None:
        start, terms = int(time.time()) - YEAR, make_terms(budget=10**21).model_dump_json()
        bid = make_bid().model_dump_json()
        for first in range(0, len(self.jobs), 1000):
            self._rows: dict[type[SQLModel], list[dict[str, object]]] = defaultdict(list)
            self._payments: list[Payment] = []
            for number, job in enumerate(self.jobs[first : first + 1000], first):
                self._add_job(number, job, start + YEAR * number // len(self.jobs), terms, bid)
            with books.database.writing() as session:
                for table, rows in self._rows.items():
                    session.connection().execute(insert(table), rows)
                append_payments(session, self._payments)
        with books.database.writing() as session:
            for miner in self.miners:
                session.add(ReputationRow(miner=miner, finished=self._draw.randrange(100)))
                session.add(StakeRow(miner=miner, amount=10**21))

    def _add_job(self, number: int, job: str, now: int, terms: str, bid: str) -> None:
        def pay(kind: PaymentKind, account: str, amount: int, lease: str | None = None) -> None:
            of_job = None if kind in (PaymentKind.CLAIM, PaymentKind.STAKE) else job
            self._payments.append(
                Payment(number, now, self._digest(), kind, account, amount, of_job, lease)
            )

        draw, rows = self._draw, self._rows
        poster = self.posters[0] if number % 2 else draw.choice(self.posters)
        rows[JobRow].append(
            {"id": job, "poster": poster, "terms": terms, "is_open": number % 50 == 0}
        )
        pay(PaymentKind.ESCROW, poster, 10**21)
        for index in (0, *draw.sample(range(1, MINERS), SHARDS - 1)):
            lease, miner, is_slashed = self._digest(), self.miners[index], draw.random() < 0.02
            self.leases[job].append(lease)
            state = "slashed" if is_slashed else "finished"
            own = {"id": lease, "job": job, "miner": miner, "bid": bid, "block": number}
            rows[LeaseRow].append({**own, "state": state, "sound": 1000})
            for task in range(2):
                task_of = {"lease": lease, "number": task}
                replay = {"assignment": self._digest(), "output": job, "state": job}
                rows[ResultRow].append({**task_of, "delivery": ""})
                rows[AuditRow].append({**task_of, **replay, "agrees": not is_slashed})
            pay(PaymentKind.STAKE, miner, 10**19)
            pay(PaymentKind.BOND, miner, 10**19, lease)
            for _ in range(2):
                pay(PaymentKind.PAY, self.wallets[index], draw.randrange(10**19), lease)
                for member in self.committee:
                    pay(PaymentKind.FEE, member, 10**17, lease)
            for kind in (PaymentKind.COMPENSATION, PaymentKind.BURN) * is_slashed:
                pay(kind, miner, 10**19 // 2, lease)
            if not is_slashed:
                pay(PaymentKind.UNBOND, miner, 10**19, lease)
        pay(PaymentKind.REFUND, poster, 10**20)
        pay(PaymentKind.CLAIM, poster, 10**20)

    def _digest(self) -> str:
        return f"0x{self._draw.getrandbits(256):064x}"

    def _address(self) -> str:
        return to_checksum_address(f"0x{self._draw.getrandbits(160):040x}")


def post_jobs(home: Home, connection: Connection, history: History) -> None:
    """Give the home a folder for each of the oldest jobs, which are the furthest to find."""
    with draft_job(home, load_settings(JOB_FILE, JobFile)) as draft:
        record = file_job(home, draft, connection, "digits", lambda _: home.root / "out").record()
    curve = tuple(
        Score(round=n, step=n, metrics={"loss": 1 / (n + 1)}) for n in range(CURVE_POINTS)
    )
    for job in history.jobs[:POSTED_JOBS]:
        folder = JobFolder(home.jobs / job)
        folder.write_record(record.model_copy(update={"id": job}))
        leases = dict.fromkeys(history.leases[job], LeaseCounts(tasks=2, audited=2))
        folder.write_progress(Progress(state=JobState.DONE, curve=curve, leases=leases))


def routes(history: History) -> dict[str, str]:
    job, miner, wallet = history.jobs[0], history.miners[0], history.wallets[0]
    verifier, poster, most = history.committee[0], history.posters[0], "limit=100"
    middle = f"cursor={int(time.time()) - YEAR // 2}-0"
    api = {
        "network": "network",
        "miners": f"miners?{most}",
        "miners, last page": f"miners?{most}&cursor={MINERS - 100}",
        "jobs": f"jobs?{most}",
        "jobs, half a year back": f"jobs?{most}&{middle}",
        "jobs, open": f"jobs?{most}&scope=open",
        "jobs, open, of a poster": f"jobs?{most}&scope=open&poster={poster}",
        "jobs, posted here": f"jobs?{most}&scope=posted",
        "one job": f"jobs/{job}",
        "one job, by a short id": f"jobs/{history.jobs[-1][:10]}",
        "leases": f"leases?{most}",
        "leases of a miner": f"leases?{most}&miner={miner}&{middle}",
        "leases of a job": f"leases?job={job}",
        "leases of a miner in a job": f"leases?job={job}&miner={miner}",
        "audits": f"audits?{most}",
        "slashes": f"slashes?{most}",
        "slashes of a job": f"slashes?job={job}",
        "payments": f"payments?{most}",
        "payments, half a year back": f"payments?{most}&{middle}",
        "payments of a verifier": f"payments?{most}&account={verifier}&{middle}",
        "payments of a verifier in a job": f"payments?{most}&account={verifier}&job={job}",
        "payments of a job": f"payments?{most}&job={job}",
        "earnings": "earnings?periods=400",
        "earnings of a wallet": f"earnings?periods=400&account={wallet}",
        "account of a miner": f"accounts/{miner}",
        "account, by a short address": f"accounts/{wallet[:10]}",
        "account of a verifier": f"accounts/{verifier}",
        "OpenAPI": "openapi.json",
    }
    return {
        **{name: f"api/v1/{path}" for name, path in api.items()},
        "metrics": "metrics",
        "page": "",
    }


def measure(url: str, paths: dict[str, str]) -> float:
    """Return the slowest answer of all, in milliseconds. First answers count too."""
    slowest = 0.0
    print(f"{'route':<34}{'median ms':>10}{'slowest':>10}{'items':>8}")
    with requests.Session() as session:
        session.trust_env = False
        for name, path in paths.items():
            times = []
            for _ in range(TRIES):
                began = time.perf_counter()
                response = session.get(url + path, timeout=60)
                times.append(1000 * (time.perf_counter() - began))
                response.raise_for_status()
            items = len(response.json().get("items", ())) if path.startswith("api") else 0
            print(f"{name:<34}{statistics.median(times):>10.1f}{max(times):>10.1f}{items or '':>8}")
            slowest = max(slowest, *times)
    return slowest


def run(home: Home, payments: int, books: str | None) -> float:
    testnet, history = Testnet(home), History(payments // PAYMENTS_A_JOB + 1)
    try:
        testnet.start_chain(Size(miners=0), TIMING)
        config = testnet.files.config("verifier-1")
        if books and NodeFiles.load(config).config.books is None:
            config.write_text(f"books = {json.dumps(books)}\n{config.read_text()}")
        connection = connect_node(home, NodeFiles.load(config))
        if not connection.books.reports.counts().jobs:
            history.write(connection.books)
            post_jobs(home, connection, history)
        with connection.books.database.reading() as session:
            rows = session.connection().exec_driver_sql("SELECT count(*) FROM payments").scalar()
        print(f"{rows:,} payments, {connection.books.reports.counts()}")
        server = Terminal(home.root).start("dashboard", "--port=0", "--config", config, "--json")
        try:
            return measure(json.loads(server.stdout.readline())["url"], routes(history))
        finally:
            server.terminate()
            finish(server)
    finally:
        testnet.down()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--payments", type=int, default=1_000_000)
    parser.add_argument("--books", help="A PostgreSQL URL. By default the books are on SQLite.")
    parser.add_argument("--home", type=Path, help="Keep the books here for the next run.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = Home((options.home or Path(scratch)).absolute())
        slowest = run(home, options.payments, options.books)
    print(f"The slowest answer took {slowest:.0f} ms. The target is {TARGET_MS} ms.")
    sys.exit(slowest >= TARGET_MS)


if __name__ == "__main__":
    main()
