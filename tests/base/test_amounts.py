import pytest
from hypothesis import given
from hypothesis import strategies as st

from market.base.amounts import MAX_AMOUNT, format_amount, parse_amount
from market.base.errors import InputError


@pytest.mark.parametrize(
    ("text", "decimals", "units"),
    [("12.5", 18, 125 * 10**17), (" 100 ", 6, 10**8), (".5", 1, 5), ("3.000", 0, 3), ("0", 18, 0)],
)
def test_decimals_become_exact_base_units(text, decimals, units):
    assert parse_amount(text, decimals) == units


@pytest.mark.parametrize(
    "text", ["", ".", "-1", "1e3", "1,5", "1,000", "NaN", "0.0000001", "9" * 40]
)
def test_what_is_not_exactly_an_amount_is_refused(text):
    with pytest.raises(InputError):
        parse_amount(text, 6)


@given(st.integers(0, MAX_AMOUNT), st.sampled_from([0, 6, 18]))
def test_what_is_shown_can_be_typed_back(amount, decimals):
    assert parse_amount(format_amount(amount, decimals), decimals) == amount
