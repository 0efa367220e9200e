"""Token amounts are integers of base units everywhere, and decimals only for people."""

import re

from market.base.errors import InputError

MAX_AMOUNT = 2**128 - 1
_DECIMAL = re.compile(r"([0-9]{0,40})(?:\.([0-9]{0,80}))?")


def parse_amount(text: str, decimals: int) -> int:
    match = _DECIMAL.fullmatch(text.strip())
    if match is None or not any(match.groups()):
        raise InputError(f'{text!r:.50} is not an amount. Write digits with a point, like "12.5".')
    fraction = (match[2] or "").rstrip("0")
    if len(fraction) > decimals:
        raise InputError(f"{text!r} is finer than the token allows. Use {decimals} decimals.")
    amount = int((match[1] or "0") + fraction.ljust(decimals, "0"))
    if amount > MAX_AMOUNT:
        raise InputError(f"{text!r} is more than the market can hold. Use a smaller amount.")
    return amount


def format_amount(amount: int, decimals: int) -> str:
    """Return the exact decimal, so that what is shown can be typed back."""
    whole, fraction = divmod(amount, 10**decimals)
    return f"{whole}.{fraction:0{decimals}}".rstrip("0").rstrip(".")
