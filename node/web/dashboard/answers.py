"""Defines the API's responses. Clients rely on them, so add fields and change none."""

from typing import Annotated, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, WithJsonSchema

from ledger.books import PaymentKind
from market.protocol.lease import LeaseState
from node.poster.records.folder import JobState

T = TypeVar("T")
Amount = Annotated[
    int,
    # A balance can be below zero while the books hold only a part of the history.
    PlainSerializer(lambda amount: str(max(0, amount)), when_used="json"),
    WithJsonSchema({"type": "string", "pattern": "^[0-9]+$", "description": "In base units."}),
]
Time = Annotated[int, Field(description="In Unix seconds.")]


class Answer(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Failure(Answer):
    error: str


class Page(Answer, Generic[T]):
    items: list[T]
    next: str | None
    """This is the `cursor` of the next page, if there is one."""


class Source(Answer):
    state: Literal["starting", "up", "down"] = "starting"
    error: str | None = None
    answered: Time | None = None
    """This is when the source last answered."""


class Token(Answer):
    address: str | None
    """This is null on a network with no chain, where every amount is 0."""
    symbol: str
    decimals: int


class Node(Answer):
    role: str
    address: str | None
    wallet: str | None


class Network(Answer):
    chain_id: int
    market: str
    token: Token
    committee: list[str]
    threshold: int
    confirmations: int
    node: Node | None
    """The books are this node's, if the dashboard was started with its config."""
    chain: Source
    verifiers: Source
    block: int | None
    """This is the last block in the books."""
    head: int | None
    """This is the chain's newest block, while the books are still catching up with it."""
    unread_blocks: int
    """This many older blocks are not in the books yet. While there are any, totals are partial."""
    miners_online: int | None
    """This is null while no verifier answers."""
    jobs: int
    open_jobs: int
    leases: int
    open_leases: int
    slashes: int
    paid: Amount
    fees: Amount
    in_escrow: Amount
    staked: Amount
    slashed: Amount
    earning_since: Time | None


class ArithmeticClass(Answer):
    name: str
    is_replayable: bool
    """Enough of the verifiers that answered have this class too, to replay its work bit for bit."""


class Listing(Answer):
    """The miner states these figures itself, and nobody checks them."""

    device: str
    devices: list[str]
    """These are all of its devices. `memory` and `speed` describe the first, which is `device`."""
    ranks: int
    """A rig has several ranks, and its `speed` is that of all of them together."""
    kinds: list[str]
    """It runs these kinds of task, and meets these other needs of jobs."""
    classes: list[ArithmeticClass]
    """The first is the one in which it trains, and each batch kind has its own."""
    memory: int
    """The memory is in bytes."""
    speed: int
    """The speed is in operations a second."""
    price: Amount
    """This is the price of 10^12 operations, in base units."""


class Miner(Answer):
    address: str
    stake: Amount
    """This is the free and bonded stake together, in base units."""
    finished: int
    """The miner finished this many of the leases that this network's verifiers judged."""
    slashed: int
    listing: Listing | None
    """This is null unless the miner is known to be online."""


class MinerPay(Answer):
    """A miner's pay is credited to a wallet, which other miners may share."""

    earned: Amount
    leases: int
    """`earned` is the settled pay of this many leases."""
    is_partial: bool
    """The miner has more leases than are added up, so only the newest count."""
    wallet: str
    """Its newest lease pays this wallet."""


class Account(Answer):
    address: str
    claimable: Amount
    """`rewards claim` would pay this many base units, as of the books' last block."""
    credited: Amount
    """The contract has already credited this part of `claimable`, in base units."""
    vouchered: Amount
    """This part is owed on open leases. Only the first contract pays that before they close."""
    pending: Amount
    """Open leases pay this as they close, by the vouchers of this home's miners or `--config`."""
    unseen_leases: int
    """This many open leases have their vouchers on another node, and so are not counted."""
    earned: Amount
    refunded: Amount
    claimed: Amount
    escrowed: Amount
    stake: Amount
    bonded: Amount
    slashed: Amount
    earning_since: Time | None
    miner: Miner | None
    miner_pay: MinerPay | None
    """This is null unless the address has been hired as a miner."""
    is_verifier: bool


class Score(Answer):
    round: int
    step: int
    metrics: dict[str, float]


class Progress(Answer):
    """Only the job's poster knows its progress."""

    name: str
    kind: str
    state: JobState
    error: str | None
    pause_reason: str | None
    """This is null unless the job is paused."""
    next_steps: str | None
    """If the job waits for its poster, this names the commands to type, between backticks."""
    rounds: int
    """This is 0 unless it is a training job."""
    rounds_done: int
    inputs: int
    """This is 0 unless it is a batch job."""
    inputs_done: int
    inputs_failed: int
    """Failed inputs are also counted in `inputs_done`."""
    tasks: int
    train_seconds: float
    """This runs from the first assignment to the latest result, in a job of any kind."""
    warnings: list[str]
    """These are reasons to doubt the model of a job that is over."""
    curve: list[Score]
    """These are the held-out scores. A long curve is thinned evenly, and keeps its ends."""


class HandOff(Answer):
    coordinator: str | None
    """For another home's job, this is null until a poll of the chain after `jobs/ID` was asked."""
    is_held: bool | None
    """A coordinator holds this home's job until it is fetched, resumed here or cancelled, and its
    `progress` is unchecked until then. It holds another home's until that is closed or the
    coordinator is dismissed, which is null until that same poll."""
    asked: Time | None
    """This home last asked the coordinator about a job that it holds at this time."""


class Job(Answer):
    id: str
    poster: str
    opened: Time
    escrow: Literal["unseen", "open", "closed"]
    """The escrow of a job that this home posted is `unseen` until the books show it."""
    deadline: Time
    shards: int
    budget: Amount
    max_cost: Amount | None
    """The job spends at most this many base units. It is null unless this home posted the job."""
    spent: Amount
    """This is pay and fees in base units. For this home's jobs, it includes what is still owed."""
    compensation: Amount
    paid: Amount
    fees: Amount
    refunded: Amount
    in_escrow: Amount
    progress: Progress | None
    """This is null unless this home posted the job."""
    hand_off: HandOff | None
    """This is null unless the job was handed off."""


class Member(Answer):
    address: str
    fees: Amount
    """The job has paid this verifier this much for judging, closing leases and coordinating."""


class Checks(Answer):
    tasks: int
    proved: int
    """Verifiers have proved with the tasks' witness keys that they replayed this many."""
    unproved: int
    """They report this many more, on leases for which this home has checked no proof."""


class JobDetails(Job):
    committee: list[Member]
    """These verifiers judge the job, even if the network's have changed since it was opened."""
    threshold: int
    checks: Checks | None
    """This is null unless this home posted the job and has counts of its leases' tasks."""


class Lease(Answer):
    id: str
    job: str
    job_name: str | None
    miner: str
    wallet: str
    opened: Time
    state: LeaseState
    units: int
    """The miner may do at most this many units of work. In training, a unit is a step."""
    sound_units: int
    """Once the lease is closed, this is how many of its units the committee accepted."""
    price: Amount
    """This is the price of one unit, in base units."""
    bond: Amount
    paid: Amount
    fees: Amount
    slashed: Amount
    tasks: int | None
    """This, `replayed` and `differed` are null unless the books or this home's jobs record them."""
    replayed: int | None
    differed: int | None
    proved: int | None
    """This home has checked proofs of this many replays. It asks for them as the lease ends."""
    is_inexact: bool
    """The miner lacks the committee's class, so replays compare by distance and cannot slash."""


class Audits(Page[Lease]):
    source: Literal["verifier", "poster"]
    """The counts come from a verifier's books, or from what verifiers told this home's jobs."""
    replayed: int
    """This counts the replayed tasks of all pages."""
    proved: int | None
    """This many of them have been proved to this home. It is null for a verifier's books."""
    differed: int | None


class Slash(Answer):
    time: Time
    block: int
    transaction: str
    miner: str
    job: str
    job_name: str | None
    lease: str
    compensation: Amount
    burned: Amount


class Payment(Answer):
    time: Time
    block: int
    transaction: str
    kind: PaymentKind
    account: str
    amount: Amount
    job: str | None
    job_name: str | None
    lease: str | None


class Period(Answer):
    start: Time
    pay: Amount
    fees: Amount


class Earnings(Answer):
    step: int
    periods: list[Period]
