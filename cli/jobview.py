"""Shows a job on a terminal: live while it runs, and as a summary afterwards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from cli.output import console, emit_json, note, say, say_fields, table, warn
from market.settings.network import Tariff
from node.poster.batch.plan import FAILURES
from node.poster.records.metrics import show_metrics, show_number
from node.poster.records.receipt import TOTALS, Receipt
from node.poster.records.summary import Summary

_LINES_IN_A_LOG = 10
_SHOWN_DECIMALS = 6
_SHOWN_FAILURES = 5


@contextmanager
def live_view() -> Iterator[Callable[[Tariff, Summary], None]]:
    """Yield a function that redraws the job, or logs each tenth of it if there is no terminal."""
    logged = 0

    def log_progress(tariff: Tariff, summary: Summary) -> None:
        nonlocal logged
        _, done, total = summary.count
        reached = _LINES_IN_A_LOG * done // total if total else done.bit_length()
        if reached != logged:
            logged = reached
            scores = (f"{name}: {text}" for name, text in _scores(summary).items() if text)
            note("; ".join((_headline(tariff, summary), *scores)))

    if not console(stderr=True).is_terminal:
        yield log_progress
        return
    with Live(console=console(stderr=True), transient=True, auto_refresh=False) as live:
        yield lambda tariff, summary: live.update(_panel(tariff, summary), refresh=True)


def emit_summary(as_json: bool, tariff: Tariff, summary: Summary, **more: object) -> None:
    """Print a job's summary. Only its JSON has the keys of `more`."""
    if as_json:
        emit_json(summary.model_dump(mode="json") | more)
        return
    sent = ", ".join(f"{size / 1e6:.1f} MB {kind}" for kind, size in summary.bytes)
    noun, done, total = summary.count
    early = ", stopped early" if summary.state == "done" and done < summary.rounds else ""
    counted = f"{done}{f' of {total}' if total else ''}{early}, {summary.train_seconds:.1f} s"
    money = ("budget", "compensation", "paid", "fees", "refunded")
    say_fields(
        {
            "job": summary.job,
            "state": summary.state,
            "error": summary.error,
            "coordinator": summary.coordinator,
            f"{noun}s": counted,
            "failed": summary.inputs_failed or None,
            **_scores(summary),
            "model": summary.model,
            "output": summary.out if summary.inputs_done else None,
            **{name: tariff.show(getattr(summary, name)) for name in money if summary.budget},
            "gas": f"{summary.gas_used:,}" if summary.gas_used else None,
            "sent": sent,
        }
    )
    if summary.miners:
        console().print(_miners(tariff, summary))
    for warning in summary.warnings:
        warn(warning)
    for failure in summary.failures[:_SHOWN_FAILURES]:
        warn(str(failure))
    if summary.failures and summary.state.is_over:
        warn(f"{Path(summary.out, FAILURES)} lists every input that failed.")


def emit_receipt(as_json: bool, tariff: Tariff, receipt: Receipt) -> None:
    if as_json:
        emit_json(receipt.model_dump(mode="json"))
        return
    totals = {name: tariff.show(getattr(receipt, name)) for name in TOTALS}
    say_fields({"job": receipt.job, "state": receipt.state, **totals})
    leases = [
        (
            *(each.miner[:10], each.state, each.units, f"{each.audited}/{each.tasks}"),
            *(_rounded(tariff, amount) for amount in (each.pay, each.fees, each.slashed)),
        )
        for each in receipt.leases
    ]
    payments = [
        (each.block, each.transaction[:10], each.kind, each.account[:10], tariff.show(each.amount))
        for each in receipt.payments
    ]
    for headings, rows in (
        (("miner", "lease", "units", "audited", "pay", "fees", "slashed"), leases),
        (("block", "transaction", "kind", "account", "amount"), payments),
    ):
        if rows:
            say("")
            console().print(table(headings, rows))


def jobs_table(jobs: Iterable[tuple[Tariff, Summary]]) -> Table:
    rows = [
        (s.job[:10], s.name, s.state, f"{s.count} {s.count.noun}s", _rounded(tariff, s.spent))
        for tariff, s in jobs
    ]
    return table(("job", "name", "state", "done", "spent"), rows)


def _headline(tariff: Tariff, summary: Summary) -> str:
    parts = (
        f"{summary.count.noun} {summary.count}",
        f"{summary.inputs_failed} failed" if summary.inputs_failed else None,
        f"spent {_rounded(tariff, summary.spent)}" if summary.budget else None,
    )
    return ", ".join(part for part in parts if part)


def _rounded(tariff: Tariff, amount: int) -> str:
    """Format an amount rounded up to a few decimals, so that a table fits the screen."""
    step = 10 ** max(0, tariff.decimals - _SHOWN_DECIMALS)
    return tariff.show(-(-amount // step) * step)


def _panel(tariff: Tariff, summary: Summary) -> RenderableType:
    top = Table.grid(padding=(0, 2))
    bar = ProgressBar(total=summary.count.total, completed=summary.count.done, width=14)
    top.add_row(bar, Text(_headline(tariff, summary)))
    for name, text in _scores(summary).items():
        if text:
            top.add_row(name, Text(text))
    return Group(top, _miners(tariff, summary)) if summary.miners else top


def _miners(tariff: Tariff, summary: Summary) -> Table:
    rows = [
        (
            miner.address[:10],
            miner.tasks,
            miner.audited,
            _rounded(tariff, miner.earned) if miner.earned else "",
            _rounded(tariff, miner.slashed) if miner.slashed else "",
        )
        for miner in summary.miners
    ]
    headings = ("miner", "tasks", "audited", *(("paid", "slashed") if summary.budget else ()))
    return table(headings, (row[: len(headings)] for row in rows))


def _scores(summary: Summary) -> dict[str, str | None]:
    loss, lr, kept = summary.train_loss, summary.lr, summary.kept_round
    training = (
        None if loss is None else f"loss {show_number(loss)}",
        None if lr is None else f"lr {lr:.3g}",
    )
    is_earlier = kept is not None and kept < summary.rounds_done
    return {
        "training": ", ".join(filter(None, training)) or None,
        "kept": f"round {kept}, which has the best held-out loss" if is_earlier else None,
        "held out": show_metrics(summary.metrics) or None,
    }
