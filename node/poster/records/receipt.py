"""Itemise what a job cost, lease by lease and payment by payment, as the chain recorded it."""

import csv
import io
from typing import Any, Literal

from ledger.books import Books
from market.base.amounts import format_amount
from market.base.record import Digest, Record
from node.poster.records.folder import JobRecord, Progress
from node.poster.records.spreadsheets import name_cell
from node.poster.records.summary import Amount, LeaseItem, Summary, itemise_lease, summarise

TOTALS = ("budget", "compensation", "paid", "fees", "refunded", "in_escrow")
_COLUMNS = (
    *("item", "kind", "amount", "token", "account", "lease", "miner", "wallet", "state"),
    *("units", "price", "pay", "fees", "tasks", "audited", "slashed", "block", "transaction"),
    *("job", "name"),
)


class PaymentItem(Record):
    kind: str
    amount: Amount
    account: str
    lease: Digest | None
    block: int
    transaction: str


class Receipt(Summary):
    """At any time, budget + compensation = paid + fees + refunded + in_escrow."""

    version: Literal[1] = 1
    chain_id: int
    market: str
    poster: str
    symbol: str
    decimals: int
    in_escrow: Amount
    leases: tuple[LeaseItem, ...]
    payments: tuple[PaymentItem, ...]


def itemise(record: JobRecord, progress: Progress, books: Books) -> Receipt:
    summary, network = summarise(record, progress, books), record.network
    payments = [payment for payment in books.payments(record.id) if payment.amount]
    leases = books.leases_of_job(record.id)
    went_out = summary.paid + summary.fees + summary.refunded
    return Receipt(
        **dict(summary),
        chain_id=network.chain_id,
        market=network.market,
        poster=record.payer,
        symbol=network.symbol,
        decimals=network.decimals,
        in_escrow=summary.budget + summary.compensation - went_out,
        leases=tuple(itemise_lease(lease, progress, payments) for lease in leases),
        payments=tuple(PaymentItem(**each.model_dump(exclude={"id", "job"})) for each in payments),
    )


def receipt_table(receipt: Receipt) -> str:
    """Return CSV with a row for each lease, payment and total. Amounts are in whole tokens."""

    def write(item: str, fields: dict[str, Any], *amounts: str) -> None:
        tokens = {name: format_amount(fields[name], receipt.decimals) for name in amounts}
        writer.writerow({"item": item, **fields, **tokens, **shared})

    shared = {
        "token": name_cell(receipt.symbol),
        "job": receipt.job,
        "name": name_cell(receipt.name),
    }
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    for lease in receipt.leases:
        write("lease", dict(lease), "price", "pay", "fees", "slashed")
    for payment in receipt.payments:
        write("payment", dict(payment), "amount")
    for name in TOTALS:
        write("total", {"kind": name, "amount": getattr(receipt, name)}, "amount")
    return text.getvalue()
