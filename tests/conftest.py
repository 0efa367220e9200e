from hypothesis import settings

from node.heap import finish_loading, start_loading

start_loading()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    finish_loading()
