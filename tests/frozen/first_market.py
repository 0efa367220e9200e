"""Deploys the first release's contract from its stored bytecode, and opens jobs as it did."""

import json
from contextlib import contextmanager
from unittest.mock import patch

from ledger.chain.account import MarketAccount
from ledger.chain.client import Chain
from ledger.chain.sender import Sender
from market.settings.network import Network
from node.operator.deploy import deploy_network
from node.testnet.testnet import Testnet
from tests.frozen.record import STORED

FIRST = json.loads((STORED / "market-1.json").read_text())


def _deploy(home, key, rpc_url, plan):
    network, chain = deploy_network(home, key, rpc_url, plan), Chain(rpc_url)
    call = chain.web3.eth.contract(**FIRST).constructor(network.token, plan.claim_window)
    receipt = Sender(chain, key, home.locks, 8).send({"data": call.data_in_transaction})
    place = {"market": receipt["contractAddress"], "first_block": receipt["blockNumber"]}
    return network.model_copy(update={"version": 1, **place})


def _open(account, terms, _plan=0, _hand_off=None):
    view = account._view
    market = view.chain.web3.eth.contract(view.network.market, abi=FIRST["abi"])
    approve = view.token.encode_abi("approve", [market.address, terms.budget])
    opening = market.encode_abi("open", [terms.to_struct()])
    calls = ((view.token.address, approve), (market.address, opening))
    return [account._sender.send({"to": to, "data": data}) for to, data in calls]


@contextmanager
def first_release():
    """Within the block, a new testnet gets the first contract and stays on it, and jobs open."""
    with (
        patch("node.testnet.genesis.deploy_network", _deploy),
        patch.object(Testnet, "_move"),
        patch.object(Network, "validate_current"),
        patch.object(MarketAccount, "open", _open),
    ):
        yield
