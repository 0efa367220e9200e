"""Appends payments with their running totals.

No database can sum amounts this large. So each payment carries the sum up to and including it,
and the total at any moment is one look-up in an index.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, and_, bindparam, insert, select
from sqlmodel import Session, col

from ledger.books.tables import ANY_ACCOUNT, PaymentKind, PaymentRow


class Payment(NamedTuple):
    block: int
    time: int
    transaction: str
    kind: PaymentKind
    account: str
    amount: int
    job: str | None
    lease: str | None


def of(kind: object, account: object | None) -> ColumnElement[bool]:
    """One account's payments of a kind, or everyone's. An index holds either in order."""
    whose = ANY_ACCOUNT if account is None else col(PaymentRow.account) == account
    return and_(col(PaymentRow.kind) == kind, whose)


def latest(where: ColumnElement[bool], *columns: Any) -> Select[Any]:
    order = col(PaymentRow.time).desc(), col(PaymentRow.id).desc()
    return select(*columns).where(where).order_by(*order).limit(1)


_LAST_OF_KIND = latest(
    of(bindparam("kind"), None), PaymentRow.time, PaymentRow.ordinal, PaymentRow.market_total
)
_LAST_OF_ACCOUNT = latest(of(bindparam("kind"), bindparam("account")), PaymentRow.account_total)


def append_payments(session: Session, payments: Sequence[Payment]) -> None:
    link = session.connection()
    kinds: dict[str, Sequence[int]] = {}
    accounts: dict[tuple[str, str], int] = {}
    rows = []
    for payment in payments:
        kind, account = payment.kind, payment.account
        if kind not in kinds:
            kinds[kind] = link.execute(_LAST_OF_KIND, {"kind": kind}).first() or (0, 0, 0)
        if (kind, account) not in accounts:
            stored = link.scalar(_LAST_OF_ACCOUNT, {"kind": kind, "account": account})
            accounts[kind, account] = stored or 0
        time, ordinal, total = kinds[kind]
        # The last payment is found by its time, so times must not run backwards.
        kinds[kind] = time, ordinal, total = (
            max(time, payment.time),
            ordinal + 1,
            total + payment.amount,
        )
        accounts[kind, account] += payment.amount
        running = {"ordinal": ordinal, "market_total": total}
        rows.append(
            {**payment._asdict(), **running, "time": time, "account_total": accounts[kind, account]}
        )
    if rows:
        link.execute(insert(PaymentRow), rows)
