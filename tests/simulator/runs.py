"""Runs seeds, and adds up what they reached and found."""

from collections import Counter
from dataclasses import dataclass, field
from time import process_time

from market.protocol.closing import CLOSING
from market.protocol.miner_lease import MINER_LEASE
from market.protocol.poster_lease import POSTER_LEASE
from market.protocol.settlement import VERIFIER_LEASE
from market.protocol.training_rounds import TRAINING_ROUNDS
from tests.simulator.promises import BrokenPromise
from tests.simulator.signatures import cheap_signatures
from tests.simulator.world import World

MACHINES = (MINER_LEASE, VERIFIER_LEASE, POSTER_LEASE, CLOSING, TRAINING_ROUNDS)
TRANSITIONS = {
    (source, transition.target, transition.reason)
    for machine in MACHINES
    for transition in machine.transitions
    for source in transition.sources
}


@dataclass
class Findings:
    seeds: int = 0
    seconds: float = 0
    """Of one core."""
    broken: dict = field(default_factory=dict)
    """The promise that each failing seed broke."""
    reached: dict = field(default_factory=dict)
    """The first seed that took each transition."""
    tally: Counter = field(default_factory=Counter)

    def add(self, other):
        self.seeds += other.seeds
        self.seconds += other.seconds
        self.broken |= other.broken
        self.reached = other.reached | self.reached
        self.tally.update(other.tally)


def simulate(seeds, trace=None):
    findings, start = Findings(seeds=len(seeds)), process_time()
    with cheap_signatures():
        for seed in seeds:
            world = World(seed, trace)
            try:
                world.run()
            except BrokenPromise as error:
                findings.broken[seed] = str(error)
            except Exception as error:
                error.add_note(f"`make simulate SEED={seed}` repeats this.")
                raise
            findings.reached = dict.fromkeys(world.reached, seed) | findings.reached
            findings.tally.update(world.tally)
    findings.seconds = process_time() - start
    return findings
