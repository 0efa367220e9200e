import pytest
from hypothesis import settings

from node.heap import finish_loading, start_loading
from tests.forks.client import forking, not_forking

start_loading()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    finish_loading()


@pytest.fixture(scope="session", autouse=True)
def forks():
    with forking():
        yield


@pytest.fixture
def true_executables():
    with not_forking():
        yield
