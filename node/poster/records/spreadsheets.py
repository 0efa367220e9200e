"""Keep a spreadsheet from running a CSV cell as a formula, and a terminal from obeying it.

A name may be changed freely to make it safe. A value is data, and is changed as little as can be.
"""

import re

from market.base.text import printable

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_FORMULA = re.compile(r'(?:^|(?<=[;\t]))(?=[\s"]*[=+@-])')
"""Where semicolons or tabs part the cells, a spreadsheet also starts one after each of those."""


def name_cell(name: str) -> str:
    """Return one short line that a spreadsheet shows as text, even if it looks like a number."""
    plain = printable(name).replace(";", " ")
    return plain if plain[:1].isalpha() else "'" + plain


def value_cell(value: str) -> str:
    """Put a `'` wherever a formula would start. Numbers, semicolons and line feeds are kept."""
    if _NUMBER.fullmatch(value):
        return value
    lines = (printable(line, len(line)) for line in value.split("\n"))
    return "\n".join(_FORMULA.sub("'", line) for line in lines)
