import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from node.system.heap import finish_loading, start_loading
from tests.forks.client import forking

MEMORY = Path("/dev/shm")
ROOM_BYTES = 4 << 30

start_loading()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def has_room_in_memory():
    """Nodes flush every result. On a disk, that doubles what a write costs the processor."""
    if not os.access(MEMORY, os.W_OK):
        return False
    space = os.statvfs(MEMORY)
    return space.f_bavail * space.f_frsize > ROOM_BYTES and not space.f_flag & os.ST_NOEXEC


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    place = MEMORY if has_room_in_memory() else None
    config.option.basetemp = config.option.basetemp or tempfile.mkdtemp("", "pytest-", place)


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    """Keep the tests' files only if one has failed."""
    if not session.testsfailed:
        shutil.rmtree(session.config.option.basetemp, ignore_errors=True)


def pytest_runtest_logreport(report):
    """`make test` runs several suites at once, and repeats their failures at its end."""
    if report.failed and (path := os.environ.get("FAILURES")):
        with Path(path).open("a") as file:
            print(f"{report.longreprtext[-1500:]}\nFAILED {report.nodeid}\n", file=file)


def pytest_collection_finish():
    finish_loading()


@pytest.fixture(scope="session", autouse=True)
def forks():
    with forking():
        yield
