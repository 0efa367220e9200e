import pytest

from ledger.keys import load_key
from market.base.amounts import format_amount
from market.settings.network import Timing
from node.operator.deploy import DeploymentPlan, deploy_network, write_network
from node.system.home import Home
from node.testnet.genesis import CLAIM_WINDOW, Size
from node.testnet.testnet import Testnet
from tests.ledger.chains import CLOSING_FEE, LocalChain, open_proxy
from tests.ledger.postgres import running_postgres
from tests.parties import NETWORK


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """This market's verifier is the tests' own, and closing a lease costs a few base units."""
    testnet = Testnet(Home(tmp_path_factory.mktemp("chain")))
    try:
        testnet.start_chain(Size(miners=0), Timing(chain=8))
        home, first = testnet.home, testnet.network
        plan = DeploymentPlan(
            NETWORK.verifiers,
            first.token,
            claim_window=CLAIM_WINDOW,
            closing_fee=format_amount(CLOSING_FEE, first.decimals),
            timing=first.timing,
        )
        holder = load_key(testnet.files.faucet_key)
        network = deploy_network(home, holder, first.rpc_url, plan)
        home.network.unlink()
        write_network(home.network, network)
        yield LocalChain(home, network)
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
