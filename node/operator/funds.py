"""Checks that a node's key has the gas and the stake that its work needs. Every call blocks."""

from ledger.chain.contracts import MarketView
from market.base.amounts import format_amount
from market.settings.network import Network
from node.operator.config import NodeConfig

_RESERVE_GAS = 1_000_000
"""This is enough for a few claims, or to close a lease that the committee leaves open."""


def handles_money(config: NodeConfig, network: Network) -> bool:
    if config.role == "miner":
        return network.parse(config.min_rate or network.rate) > 0
    return config.role == "verifier" and network.has_chain


def gas_trouble(config: NodeConfig, view: MarketView, address: str) -> str | None:
    if not handles_money(config, view.network):
        return None
    wanted = _RESERVE_GAS * min(view.chain.gas_price(), view.network.gas_ceiling)
    if (held := view.chain.gas_balance(address)) >= wanted:
        return None
    return (
        f"The node's key has {format_amount(held, 18)} of the chain's coin for gas. Send {address} "
        f"at least {wanted / 1e18:.2g}; on a testnet, run `tensorbid testnet faucet {address}`."
    )


def stake_trouble(config: NodeConfig, view: MarketView, address: str) -> str | None:
    if config.role != "miner" or not handles_money(config, view.network):
        return None
    stake = view.stake_of(address)
    if stake.free + stake.bonded:
        return None
    if (owner := view.stake_owner(address)) != address:
        return (
            f"This miner has no stake, so it cannot bid. With the stake's owner, {owner}, run "
            f"`tensorbid stake add AMOUNT --miner {address}`."
        )
    first = "Run" if view.balance(address) else f"Send {address} tokens, then run"
    return f"This miner has no stake, so it cannot bid. {first} `tensorbid stake add AMOUNT`."


def market_trouble(config: NodeConfig, view: MarketView, address: str) -> str | None:
    """Say so if the network must be upgraded, or if the node left money in its previous market."""
    network = view.network
    if network.has_first_contract:
        return (
            "This network runs the first market contract, so no new jobs come. Get the "
            "network.toml that its operator makes with `tensorbid network upgrade`."
        )
    if network.previous is None:
        return None
    old = MarketView(network.previous_network, view.chain)
    stake = old.stake_of(address)
    if not (left := stake.free + stake.bonded + old.credit(config.wallet or address)):
        return None
    return (
        f"{network.show(left)} is still in the network's previous market. Run `tensorbid rewards "
        "claim --previous`, and then `tensorbid stake withdraw --previous`."
    )


def money_troubles(config: NodeConfig, view: MarketView, address: str) -> list[str]:
    found = (check(config, view, address) for check in (gas_trouble, market_trouble, stake_trouble))
    return list(filter(None, found))
