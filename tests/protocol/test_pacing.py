from hypothesis import given
from hypothesis import strategies as st

from market.protocol.pacing import most_units, share_units

PLENTY = [1000] * 4


def steady(*seconds):
    return [[each] * 3 for each in seconds]


def test_a_miner_at_a_third_of_the_speed_costs_a_fifth_more_time():
    assert share_units(100, steady(0.1, 0.1, 0.3, 0.1), PLENTY) == [120, 120, 40, 120]


def test_small_differences_hiccups_and_trifles_change_nothing():
    for paces in (
        steady(0.1, 0.14, 0.1, 0.12),
        [[0.1, 9, 0.1], *steady(0.1, 0.1, 0.1)],
        [[9, 9], *steady(0.1, 0.1, 0.1)],
        steady(0.0001, 0.0001, 0.0003, 0.0001),
    ):
        assert share_units(100, paces, PLENTY) == [100] * 4


@given(
    st.integers(1, 300),
    st.lists(st.tuples(st.floats(0.001, 10), st.integers(-50, 200)), min_size=1, max_size=8),
)
def test_the_total_stays_and_no_lease_runs_short(units, miners):
    seconds, spare = zip(*miners, strict=True)
    shares = share_units(units, steady(*seconds), spare)
    assert sum(shares) == units * len(miners)
    for share, pace, room in zip(shares, seconds, spare, strict=True):
        assert units / 3 <= share <= min(most_units(units), units + max(room, 0))
        assert share * pace <= units * max(seconds)
