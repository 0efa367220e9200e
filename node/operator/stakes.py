"""Moves a miner's stake with the key that owns it. Every call blocks."""

from dataclasses import dataclass

from market.base.errors import InputError
from node.runtime.connection import Connection


@dataclass(frozen=True)
class StakeAccess:
    """The connection's key acts on a miner's stake. Each step is checked before gas is spent."""

    connection: Connection
    miner: str

    @property
    def owner(self) -> str:
        return self.connection.view.stake_owner(self.miner)

    def add(self, units: int) -> None:
        self.validate_owner("add AMOUNT")
        self.connection.account.stake(units, self.miner)

    def withdraw(self, units: int) -> None:
        self.validate_owner("withdraw")
        held = self.connection.view.stake_of(self.miner)
        if units > held.free:
            fix = "Ask for less, or wait for leases to close." if held.bonded else "Ask for less."
            raise InputError(f"Only {self.connection.network.show(held.free)} is free. {fix}")
        if units:
            self.connection.account.unstake(units, self.miner)

    def validate_owner(self, command: str) -> None:
        """`command` is what the user asked of `tensorbid stake`, for the owner to run instead."""
        caller, owner = self.connection.key.address, self.owner
        if caller == owner:
            return
        if owner == self.miner:
            raise InputError(
                f"The stake of {self.miner} belongs to that node's own key. To give it to this "
                f"wallet, run `tensorbid stake hand-over {caller}` on the node."
            )
        who = "the node's key" if caller == self.miner else caller
        raise InputError(
            f"The stake belongs to {owner}, so {who} cannot move it. With that wallet, run "
            f"`tensorbid stake {command} --miner {self.miner}`."
        )

    def validate_new_owner(self, owner: str) -> list[str]:
        """Refuse an owner that would lose the stake, and return the doubts about any other."""
        network, chain = self.connection.network, self.connection.view.chain
        if owner in (network.market, network.token):
            raise InputError("That is one of the network's contracts, where a stake would be lost.")
        self.validate_owner(f"hand-over {owner}")
        if chain.has_code(owner):
            return [f"{owner} is a contract. It gets the stake only if it can call `unstakeFor`."]
        if not chain.nonce(owner) and not chain.gas_balance(owner):
            return [f"{owner} has never been used on this chain. Be sure that you hold its key."]
        return []
