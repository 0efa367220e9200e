"""What a seed decides: the job, who lies and how, and what goes wrong until when."""

from dataclasses import dataclass
from typing import NamedTuple

from market.protocol.kinds import CONTAINER, STAGE, TRAINING, WASM

POLL = 1
TASK_SECONDS = 8
BLOCK_SECONDS = 2
AMPLE_DEADLINE = 500
CLAIM_WINDOW = 240
CLOSING_FEE = 700
LONGEST_FAULT = 100

MINER_LIES = (
    "fakes",  # Every output is false from its turn on.
    "fakes_once",
    "sends_garbage",  # The output fails the screens.
    "forges_a_state",
    "forges_a_witness",  # The work is true, and no verifier could prove its replay.
    "hides_its_states",  # It fakes, and opens no state.
    "stalls_one_member",  # It fakes, and serves one verifier nothing but outputs.
    "is_two_faced",  # One verifier gets a false result, and the others the true one.
    "redeems_early",  # It fakes, and redeems its running vouchers all the time.
    "refuses",  # It says that the task cannot be run.
    "is_slow",
    "drips_its_output",
    "has_other_bits",
    "vanishes",
    "attests_falsely",  # A live reply is false, and the result that it signs is true.
    "attests_falsely_and_leaves",
)
POSTER_LIES = (
    "vanishes",
    "withholds_inputs",
    "orders_past_the_reserve",
    "orders_twice",  # Each number goes to two different tasks.
    "ends_leases_mid_task",
    "needs_every_member",  # Its threshold is the whole committee.
    "inflates_its_terms",
    "pays_no_fee",
    "reads_stray_memory",  # Its tasks give other bits in every process.
    "diverges",  # One of its tasks cannot be run.
    "forges_evidence",
    "doubts_every_result",  # It asks for a replay of each.
    "hires_for_nothing",  # It takes more leases than it has work for, and lets them idle.
)
VERIFIER_LIES = (
    "passes_everything",
    "replays_only_the_first",
    "copies_a_proof",  # It replays nothing, and claims another member's replays.
    "claims_all_the_fees",  # It passes on no other member's proof, and names only itself.
    "accuses_everyone",
    "hides_its_vouchers",
    "inflates_its_counts",
    "signs_for_nothing",  # Its final voucher says that nothing was earned.
    "shows_an_empty_log",
    "forges_signatures",
    "gives_other_results",
    "is_mute",
)


class Fault(NamedTuple):
    """`what` is a crash with the disk "kept", "lost" or "restored", or "cut_off", "blind",
    "drain", "leave" or "replace"."""

    at: float
    seconds: float
    what: str
    who: tuple[str, ...]


@dataclass
class Scenario:
    kind: str
    verifiers: int
    threshold: int
    miners: int
    shards: int
    rounds: int
    coverage: int
    is_inexact: bool
    confirmations: int
    deadline: int
    is_handed_off: bool
    """If true, a coordinator runs the job. It has the poster's name, lies and faults."""
    without_gas: tuple[str, ...]
    lies: dict[str, str]
    """The lie of each party that has one, by its name."""
    turn: int
    """The task or the round at which a liar begins."""
    faults: list[Fault]
    noise: float
    """The chance that a message is lost, late or repeated, that a worker fails, or of a reorg."""
    calm_at: float

    @property
    def lying_verifiers(self):
        return sum(name.startswith("verifier") for name in self.lies)


def draw(random):
    verifiers = random.choice((1, 1, 2, 3, 3, 3, 4, 5))
    threshold = verifiers // 2 + 1 + (verifiers > 2 and random.random() < 0.1)
    kind = random.choice((TRAINING, TRAINING, STAGE, WASM, CONTAINER))
    is_long = random.random() < 0.02
    shards = 1 if is_long else random.choice((1, 1, 1, 2, 2, 3))
    miners, rounds = shards + 1, 20 if is_long else random.randint(1, 4)
    names = ["poster", *(f"miner-{n}" for n in range(miners))]
    members = [f"verifier-{n}" for n in range(verifiers)]
    lies = {}
    if random.random() < 0.25:
        lies["poster"] = random.choice(POSTER_LIES)
    for name in names[2:]:
        if random.random() < 0.3:
            lies[name] = random.choice(MINER_LIES)
    if random.random() < 0.4:
        for name in random.sample(members, random.randint(0, verifiers - threshold)):
            lies[name] = random.choice(VERIFIER_LIES)
    if lies.get("poster") == "needs_every_member" and verifiers > threshold:
        # The two collude, to have work done that is never paid.
        lies = {name: lie for name, lie in lies.items() if name not in members}
        lies[members[0]] = "hides_its_vouchers"
    if is_long and random.random() < 0.3:
        # More lie than the market's trust allows, which tests how much a miner can then lose.
        lies |= dict.fromkeys(members, "hides_its_vouchers")
    span = 15 + 6 * rounds
    faults = [_draw_fault(random, names, members, span) for _ in range(random.choice((0, 1, 2, 3)))]
    noise = random.choice((0, 0, 0.01, 0.03, 0.1))
    return Scenario(
        kind=kind,
        verifiers=verifiers,
        threshold=threshold,
        miners=miners,
        shards=shards,
        rounds=rounds,
        coverage=random.choice((50_000, 300_000, 1_000_000)),
        is_inexact=kind == TRAINING and _draw_inexact(random),
        confirmations=random.choice((0, 1, 2)),
        deadline=random.randint(10, span) if random.random() < 0.04 else AMPLE_DEADLINE,
        is_handed_off=kind != STAGE and random.random() < 0.25,
        without_gas=tuple(members[: random.randint(1, verifiers)]) * (random.random() < 0.1),
        lies=lies,
        turn=random.randrange(min(rounds, 4)),
        faults=sorted(faults),
        noise=noise,
        calm_at=max([span * bool(noise), *(fault.at + fault.seconds for fault in faults)]),
    )


def _draw_inexact(random):
    """The second number is unused. Tests name seeds, whose later draws must stay as they are."""
    chance, _ = random.random(), random.random()
    return chance < 0.1


def _draw_fault(random, others, members, span):
    what = random.choices(
        ("kept", "lost", "restored", "cut_off", "blind", "drain", "leave", "replace"),
        (5, 3, 3, 5, 1, 1, 1, 2),
    )[0]
    if what == "cut_off":
        who = random.sample(others + members, random.choice((1, 1, 2)))
    elif what in ("leave", "replace"):
        who = random.sample(members, random.randint(1, len(members)))
    elif what == "drain":
        who = [random.choice(others[1:])]
    else:
        who = [random.choice(members if random.random() < 0.55 else others)]
    seconds = random.uniform(0.5, random.choice((4, 4, 15, LONGEST_FAULT)))
    return Fault(round(random.uniform(3, span), 2), round(seconds, 2), what, tuple(who))
