"""Blocks of the contract's calls, which count once they are confirmed and may be undone before."""

from market.base.errors import PeerError
from tests.simulator.contract import Contract, Reverted
from tests.simulator.scenario import BLOCK_SECONDS, CLAIM_WINDOW, CLOSING_FEE


class Chain:
    def __init__(self, world):
        seats = world.committee, world.scenario.threshold
        self.confirmed = self.head = Contract(world.domain, CLAIM_WINDOW, CLOSING_FEE, *seats)
        self.height = 0
        """The number of the last confirmed block."""
        self.opened_in = {}
        self._world, self._waiting, self._unconfirmed = world, [], []
        self._is_mining = False

    def submit(self, sender, call, arguments, finish):
        """`finish` gets None once the call is confirmed, or an error if it reverted."""
        self._waiting.append((sender, call, arguments, finish))
        if not self._is_mining:
            self._is_mining = True
            clock = self._world.clock
            clock.after(BLOCK_SECONDS - clock.now % BLOCK_SECONDS, self._mine)

    def _mine(self):
        world = self._world
        if self._unconfirmed and world.is_unlucky(3):
            self._reorganise()
        calls, self._waiting, outcomes = self._waiting, [], []
        if calls:
            self.head = self.head.copy()
            self.head.now = int(world.clock.now)
        for _, call, arguments, _ in calls:
            try:
                outcomes.append(getattr(self.head, call)(*arguments))
            except Reverted as error:
                outcomes.append(PeerError(error.name))
        self._unconfirmed.append((self.head, calls, outcomes))
        if len(self._unconfirmed) > world.scenario.confirmations:
            self._confirm(*self._unconfirmed.pop(0))
        if self._waiting or any(calls for _, calls, _ in self._unconfirmed):
            world.clock.after(BLOCK_SECONDS, self._mine)
        else:
            self._is_mining, self._unconfirmed = False, []

    def _reorganise(self):
        kept = self._world.random.randrange(len(self._unconfirmed))
        for _, calls, _ in self._unconfirmed[kept:]:
            self._waiting += calls
        del self._unconfirmed[kept:]
        self.head = self._unconfirmed[-1][0] if self._unconfirmed else self.confirmed
        self._world.random.shuffle(self._waiting)
        self._world.tell("chain", f"reorganises, and mines {len(self._waiting)} calls again")

    def _confirm(self, contract, calls, outcomes):
        if not calls:
            return
        world, before, self.confirmed = self._world, self.confirmed, contract
        self.height += 1
        for lease in contract.leases:
            self.opened_in.setdefault(lease, self.height)
        for (sender, call, _, finish), outcome in zip(calls, outcomes, strict=True):
            world.tell("chain", f"confirms {sender}'s {call}{f': {outcome}' if outcome else ''}")
            world.clock.after(0.1, finish, outcome)
        world.on_block(before, contract)
