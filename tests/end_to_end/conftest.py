import pytest

from node.testnet.genesis import Size
from tests.markets import open_market


@pytest.fixture(scope="package")
def running(tmp_path_factory):
    size = Size(miners=4, cheaters=1, containers="podman")
    with open_market(tmp_path_factory.mktemp("market"), size) as market:
        yield market


@pytest.fixture
def market(running):
    """One verifier, four honest miners and a scripted one, whatever an earlier test stopped."""
    for member in running.testnet.files.read().members:
        running.start(member.name)
    running.testnet.wait_until_ready()
    return running
