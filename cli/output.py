"""Results go to stdout and everything else to stderr. No text is ever read as markup."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from market.base.text import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from market.settings.network import Tariff

_OWN_LOGGERS = ("cli", "ledger", "node")
_REPEAT_SECONDS = 600


@cache
def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    file = sys.stderr if stderr else sys.stdout
    # A pipe has no width, and an address that is cut in two cannot be copied.
    width = None if file.isatty() else 10_000
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def say(text: str) -> None:
    console().print(_plain(text), soft_wrap=True)


def note(text: str, style: str | None = None) -> None:
    console(stderr=True).print(_plain(text), style=style, soft_wrap=True)


def warn(text: str) -> None:
    note(text, "yellow")


def emit_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def emit(as_json: bool, value: Mapping[str, object], lines: Mapping[str, object] | str) -> None:
    """Print a command's one result: `value` as JSON, or else `lines` for a person."""
    if as_json:
        emit_json(value)
    elif isinstance(lines, str):
        say(lines)
    else:
        say_fields(lines)


def emit_amounts(
    as_json: bool, tariff: "Tariff", fields: Mapping[str, object], amounts: Mapping[str, int]
) -> None:
    """Print a result with amounts, which are decimals for people and base units in JSON."""
    emit(
        as_json,
        {**fields, **{name: str(amount) for name, amount in amounts.items()}},
        {**fields, **{name: tariff.show(amount) for name, amount in amounts.items()}},
    )


def say_fields(fields: Mapping[str, object], show: Callable[[str], None] = say) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        if value is not None:
            show(f"{name.replace('_', ' '):<{width}}  {value}")


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> "Table":
    from rich.table import Table
    from rich.text import Text

    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        made.add_column(heading, overflow="fold")
    for row in rows:
        made.add_row(*(Text(printable(str(cell))) for cell in row))
    return made


def set_up_logging(*, unattended: bool = False) -> None:
    """Log to stderr. An `unattended` log has timestamps, and no repeats or library messages."""
    handler = _StderrHandler()
    # The journal of systemd adds its own timestamps.
    is_timed = unattended and "JOURNAL_STREAM" not in os.environ
    handler.setFormatter(logging.Formatter("%(asctime)s " * is_timed + "%(message)s", "%F %T"))
    is_debugging = os.environ.get("TENSORBID_DEBUG") == "1"
    if unattended and not is_debugging:
        handler.addFilter(_RepeatFilter())
        # Libraries log what they recover from. Whatever matters reaches us as an exception.
        logging.captureWarnings(True)
        logging.getLogger().addHandler(logging.NullHandler())
    for name in _OWN_LOGGERS:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.DEBUG if is_debugging else logging.INFO)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A node whose terminal has closed must still get to leave its leases.
        with suppress(OSError):
            note(self.format(record), "yellow" if record.levelno >= logging.WARNING else None)


class _RepeatFilter(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._said: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        since, message = record.created - _REPEAT_SECONDS, record.getMessage()
        self._said = {said: when for said, when in list(self._said.items()) if when > since}
        is_new = message not in self._said
        self._said.setdefault(message, record.created)
        return is_new


def _plain(text: str) -> str:
    return "\n".join(printable(line, len(line)) for line in text.split("\n"))
