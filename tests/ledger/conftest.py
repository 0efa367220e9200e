import pytest

from market.settings.network import Timing
from node.system.home import Home
from node.testnet.genesis import Size
from node.testnet.testnet import Testnet
from tests.ledger.chains import LocalChain, open_proxy
from tests.ledger.postgres import running_postgres


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    testnet = Testnet(Home(tmp_path_factory.mktemp("chain")))
    try:
        testnet.start_chain(Size(miners=0), Timing(chain=8))
        yield LocalChain(testnet.home, testnet.network)
    finally:
        testnet.down()


@pytest.fixture
def proxy(chain):
    with open_proxy(chain.network.rpc_url) as server:
        yield server


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as server:
        yield server
