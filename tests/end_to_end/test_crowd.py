import pytest

from tests.crowd import Crowd

pytestmark = pytest.mark.slow


def test_two_jobs_at_once_from_one_key_leave_the_books_balanced(market, tmp_path):
    crowd = Crowd(market, tmp_path, posters=1)
    crowd.examine(crowd.run(jobs=2, rounds=3))
