"""What the API answers. These shapes are a promise: add to them, and change none."""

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
    """The `cursor` of the next page, if there is one."""


class Source(Answer):
    state: Literal["starting", "up", "down"] = "starting"
    error: str | None = None
    answered: Time | None = None
    """When it last did."""


class Token(Answer):
    address: str | None
    """Null on a network with no chain, where every amount is 0."""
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
    """The one whose books these are, if the dashboard was started with its config."""
    chain: Source
    verifiers: Source
    block: int | None
    """The last in the books."""
    head: int | None
    """The chain's newest block, while the books are still catching up with it."""
    unread_blocks: int
    """Older blocks that are not in the books yet. While there are any, totals are partial."""
    miners_online: int | None
    """Null while no verifier answers."""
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


class Listing(Answer):
    """The miner's own word."""

    device: str
    memory: int
    """In bytes."""
    speed: int
    """In operations a second."""
    price: Amount
    """Of 10^12 operations, in base units."""


class Miner(Answer):
    address: str
    stake: Amount
    """Free and bonded together, in base units."""
    finished: int
    """Leases, of those that this network's verifiers judged."""
    slashed: int
    listing: Listing | None
    """Null unless it is known to be online."""


class Account(Answer):
    address: str
    claimable: Amount
    """What `rewards claim` would pay it, as of the books' last block. In base units."""
    credited: Amount
    """The part of `claimable` that the contract has credited already. In base units."""
    vouchered: Amount
    """The part for open leases, by the vouchers of this home's miners or of `--config`."""
    unseen_leases: int
    """Its open leases whose vouchers are on another node, and so are not counted."""
    earned: Amount
    refunded: Amount
    claimed: Amount
    escrowed: Amount
    stake: Amount
    bonded: Amount
    slashed: Amount
    earning_since: Time | None
    miner: Miner | None
    is_verifier: bool


class Score(Answer):
    round: int
    step: int
    metrics: dict[str, float]


class Progress(Answer):
    """What only the job's poster knows."""

    name: str
    kind: str
    state: JobState
    error: str | None
    rounds: int
    """0 unless it is a training job."""
    rounds_done: int
    inputs: int
    """0 unless it is a batch job."""
    inputs_done: int
    inputs_failed: int
    """Among those that are done."""
    tasks: int
    train_seconds: float
    """From the first assignment to the latest result, in a job of any kind."""
    warnings: list[str]
    """Reasons to doubt the model of a job that is over."""
    curve: list[Score]
    """Held-out scores. A long curve is thinned evenly, and keeps its ends."""


class Job(Answer):
    id: str
    poster: str
    opened: Time
    escrow: Literal["unseen", "open", "closed"]
    """`unseen` until the books show a job that this home posted."""
    deadline: Time
    shards: int
    budget: Amount
    max_cost: Amount | None
    """The most that it spends of its budget. Null unless this home posted it. In base units."""
    spent: Amount
    """Pay and fees. If this home posted it, with what open leases are owed. In base units."""
    compensation: Amount
    paid: Amount
    fees: Amount
    refunded: Amount
    in_escrow: Amount
    progress: Progress | None
    """Null unless this home posted it."""


class Lease(Answer):
    id: str
    job: str
    job_name: str | None
    miner: str
    wallet: str
    opened: Time
    state: LeaseState
    units: int
    """The most units of work that it may do. In training, a unit is a step."""
    sound_units: int
    """Once it is closed, how many of them the committee stands behind."""
    price: Amount
    """Of one unit, in base units."""
    bond: Amount
    paid: Amount
    fees: Amount
    slashed: Amount
    tasks: int | None
    """Null unless these books or this home's jobs tell. So are `replayed` and `differed`."""
    replayed: int | None
    differed: int | None


class Audits(Page[Lease]):
    source: Literal["verifier", "poster"]
    """A verifier's books, or what verifiers told this home about its own jobs."""
    replayed: int
    """Tasks, over all pages."""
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
