"""Appends payments with their running totals.

No database can sum amounts this large. So each payment carries the sum up to and including it,
and the total at any moment is one look-up in an index.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Executable, Select, and_, bindparam, insert, select, update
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


def payments_of(kind: object, account: object | None) -> ColumnElement[bool]:
    """Match one account's payments of a kind, or everyone's. An index holds either in order."""
    whose = ANY_ACCOUNT if account is None else col(PaymentRow.account) == account
    return and_(col(PaymentRow.kind) == kind, whose)


def latest(where: ColumnElement[bool], *columns: Any) -> Select[Any]:
    order = col(PaymentRow.time).desc(), col(PaymentRow.id).desc()
    return select(*columns).where(where).order_by(*order).limit(1)


_TIME, _ID = col(PaymentRow.time), col(PaymentRow.id)
_OF_KIND, _BY_THEN = payments_of(bindparam("kind"), None), bindparam("then") >= _TIME
_LAST_OF_KIND = latest(_OF_KIND & _BY_THEN, PaymentRow.ordinal, PaymentRow.market_total)
_LAST_OF_ACCOUNT = latest(
    payments_of(bindparam("kind"), bindparam("account")) & _BY_THEN, PaymentRow.account_total
)
_LATER: Executable = (
    select(_ID.label("row"), _TIME, col(PaymentRow.account), col(PaymentRow.amount))
    .where(_OF_KIND, bindparam("then") < _TIME)
    .order_by(_TIME, _ID)
)
_UPDATE = update(PaymentRow).where(bindparam("row") == _ID)
_RUNNING = ("ordinal", "market_total", "account_total")


def append_payments(session: Session, payments: Sequence[Payment]) -> None:
    """Add payments, and correct the running totals of any later ones that the books hold."""
    connection = session.connection()
    rows = [payment._asdict() for payment in payments]
    for kind in {payment.kind for payment in payments}:
        new = [row for row in rows if row["kind"] == kind]
        before = {"kind": kind, "then": min(row["time"] for row in new)}
        later = [dict(row) for row in connection.execute(_LATER, before).mappings()]
        last: Sequence[int] = connection.execute(_LAST_OF_KIND, before).first() or (0, 0)
        ordinal, total = last
        accounts: dict[str, int] = {}
        # New rows get higher ids, so within a second they come after the others.
        for row in sorted([*later, *new], key=itemgetter("time")):
            if (account := row["account"]) not in accounts:
                stored = connection.scalar(_LAST_OF_ACCOUNT, {**before, "account": account})
                accounts[account] = stored or 0
            ordinal, total = ordinal + 1, total + row["amount"]
            accounts[account] += row["amount"]
            row.update(zip(_RUNNING, (ordinal, total, accounts[account]), strict=True))
        if later:
            connection.execute(
                _UPDATE, [{key: row[key] for key in ("row", *_RUNNING)} for row in later]
            )
    if rows:
        connection.execute(insert(PaymentRow), rows)
