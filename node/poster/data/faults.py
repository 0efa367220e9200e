"""All readers of data share these limits, this error and these ways to quote a text."""

from collections.abc import Sequence

MAX_CLASSES = 1_000_000
MAX_COLUMNS = 100_000
MAX_ROW_CHARACTERS = 1 << 23
MAX_EXAMPLE_BYTES = 64 << 20


class DataError(Exception):
    """A fault in the data. `read_examples` adds the path and raises it as an `InputError`."""


def quote(text: str) -> str:
    """Quote the user's text, shortened and with no control characters."""
    return repr(text if len(text) <= 40 else text[:40] + "...")


def quote_all(texts: Sequence[str]) -> str:
    """Quote as many texts as fit a line. Keep both ends, where a label column usually is."""
    if len(texts) <= 12:
        return ", ".join(map(quote, texts))
    return f"{quote_all(texts[:6])}, ... {len(texts) - 9:,} more ..., {quote_all(texts[-3:])}"
