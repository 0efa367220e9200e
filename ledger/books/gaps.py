"""Keeps the ranges of blocks before the books' position whose events have yet to be read."""

from sqlmodel import Session, col, select

from ledger.books.tables import GapRow

ALL_GAPS = select(GapRow).order_by(col(GapRow.first))
"""This query gives the gaps, oldest first. No two gaps overlap."""


def add_gap(session: Session, blocks: range, searched_for: str | None = None) -> None:
    if not blocks:
        return
    remove_gap(session, blocks)
    first, last = blocks[0], blocks[-1]
    for other in _overlapping(session, first - 1, last + 1):
        if other.searched_for == searched_for:
            first, last = min(first, other.first), max(last, other.last)
            session.delete(other)
    session.flush()
    session.add(GapRow(first=first, last=last, searched_for=searched_for))
    session.flush()


def remove_gap(session: Session, blocks: range) -> None:
    for gap in _overlapping(session, blocks.start, blocks.stop - 1):
        session.delete(gap)
        session.flush()
        for first, last in ((gap.first, blocks.start - 1), (blocks.stop, gap.last)):
            if first <= last:
                session.add(GapRow(first=first, last=last, searched_for=gap.searched_for))
        session.flush()


def _overlapping(session: Session, first: int, last: int) -> list[GapRow]:
    return list(session.exec(select(GapRow).where(GapRow.first <= last, GapRow.last >= first)))
