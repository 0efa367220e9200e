"""Looks up the jobs that this home has posted. Nothing here needs the chain or a key."""

from ledger.books import Books
from node.connection import open_books
from node.home import Home
from node.poster.folder import JobFolder, JobRecord, Progress
from node.poster.receipt import Receipt, itemise
from node.poster.summary import Summary, summarise


def job_summary(home: Home, folder: JobFolder) -> Summary:
    return summarise(*_look_up(home, folder))


def job_receipt(home: Home, folder: JobFolder) -> Receipt:
    return itemise(*_look_up(home, folder))


def _look_up(home: Home, folder: JobFolder) -> tuple[JobRecord, Progress, Books]:
    record = folder.record()
    return record, folder.current_progress(), open_books(home.poster_data, record.network)
