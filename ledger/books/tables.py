"""The books' tables. A change here needs a migration in `migrations/versions/`.

Signed messages are kept as the JSON in which they travel.
"""

from enum import StrEnum

from sqlalchemy import BigInteger, Dialect, Index, String, TypeDecorator, false, text
from sqlmodel import Field, SQLModel

ANY_ACCOUNT = text("ordinal > 0")
"""True of every payment. A query must say so to use the whole market's index, which PostgreSQL
would otherwise search from end to end for one account's or one job's payments."""


class Amount(TypeDecorator[int]):
    """Base units as decimal text, since they overflow every database's integers."""

    impl = String
    cache_ok = True

    def process_bind_param(self, value: int | None, dialect: Dialect) -> str | None:
        return None if value is None else str(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> int | None:
        return None if value is None else int(value)


class PaymentKind(StrEnum):
    STAKE = "stake"
    UNSTAKE = "unstake"
    ESCROW = "escrow"
    BOND = "bond"
    PAY = "pay"
    FEE = "fee"
    COMPENSATION = "compensation"
    BURN = "burn"
    UNBOND = "unbond"
    REFUND = "refund"
    CLAIM = "claim"


# The chain's part. It follows from the market's events alone.


class CursorRow(SQLModel, table=True):
    __tablename__ = "cursor"
    market: str = Field(primary_key=True)
    next_block: int = Field(sa_type=BigInteger)
    last_hash: str | None = None
    """Of the block before `next_block`. If the chain has another there, it has reorganised."""


class GapRow(SQLModel, table=True):
    """Blocks before the cursor whose events the books may lack."""

    __tablename__ = "gaps"
    first: int = Field(
        primary_key=True, sa_type=BigInteger, sa_column_kwargs={"autoincrement": False}
    )
    last: int = Field(sa_type=BigInteger)
    searched_for: str | None = None
    """An account whose transactions in these blocks the books do hold."""

    @property
    def blocks(self) -> range:
        return range(self.first, self.last + 1)


class BalanceRow(SQLModel, table=True):
    """The last block at which the market's tokens were what the books add up to."""

    __tablename__ = "balances"
    market: str = Field(primary_key=True)
    block: int = Field(sa_type=BigInteger)
    surplus: int = Field(default=0, sa_type=Amount)
    """Tokens that no event explains, such as those sent to the market directly."""
    searches: int = 0
    """How often a later difference has been looked for in vain."""


class JobRow(SQLModel, table=True):
    __tablename__ = "jobs"
    id: str = Field(primary_key=True)
    poster: str = Field(index=True)
    terms: str
    is_open: bool = Field(default=True, index=True)


class LeaseRow(SQLModel, table=True):
    __tablename__ = "leases"
    id: str = Field(primary_key=True)
    job: str = Field(foreign_key="jobs.id", index=True)
    miner: str = Field(index=True)
    bid: str
    block: int = Field(sa_type=BigInteger)
    state: str = Field(index=True)
    sound: int = Field(default=0, sa_type=Amount)
    has_ended: bool = Field(default=False, sa_column_kwargs={"server_default": false()})
    """Whether the contract has closed it. `state` stays open until the event is read."""


class PaymentRow(SQLModel, table=True):
    __tablename__ = "payments"
    __table_args__ = (
        Index(
            "payments_of_kind",
            "kind",
            "time",
            "id",
            sqlite_where=ANY_ACCOUNT,
            postgresql_where=ANY_ACCOUNT,
        ),
        Index("payments_of_account", "account", "kind", "time", "id"),
        Index("payments_of_job", "job", "kind"),
    )
    id: int | None = Field(default=None, primary_key=True)
    block: int = Field(sa_type=BigInteger, index=True)
    transaction: str
    kind: str
    account: str
    amount: int = Field(sa_type=Amount)
    job: str | None = None
    lease: str | None = None
    time: int = Field(sa_type=BigInteger, exclude=True)
    """Its block's. An estimate, where the endpoint's logs do not tell it."""
    ordinal: int = Field(sa_type=BigInteger, exclude=True)
    """How many payments of its kind there have been, with this one."""
    market_total: int = Field(sa_type=Amount, exclude=True)
    """Their sum."""
    account_total: int = Field(sa_type=Amount, exclude=True)
    """The sum of those among them that are this account's."""


class ReputationRow(SQLModel, table=True):
    __tablename__ = "reputation"
    miner: str = Field(primary_key=True)
    finished: int = 0
    slashed: int = 0


class StakeRow(SQLModel, table=True):
    """Free and bonded together. An auction reads every miner's at once."""

    __tablename__ = "stakes"
    miner: str = Field(primary_key=True)
    amount: int = Field(default=0, sa_type=Amount)


CHAIN_TABLES = (
    PaymentRow,
    LeaseRow,
    JobRow,
    ReputationRow,
    StakeRow,
    GapRow,
    BalanceRow,
    CursorRow,
)
"""In an order in which they can be emptied."""


# This node's own part.


class PostingRow(SQLModel, table=True):
    __tablename__ = "postings"
    job: str = Field(primary_key=True)
    posting: str


class ResultRow(SQLModel, table=True):
    __tablename__ = "results"
    lease: str = Field(primary_key=True)
    number: int = Field(primary_key=True)
    delivery: str


class ArchiveRow(SQLModel, table=True):
    """All that a miner keeps of its results and vouchers once their lease is closed."""

    __tablename__ = "archives"
    lease: str = Field(primary_key=True)
    tasks: int = 0
    time: int = Field(sa_type=BigInteger)


class AuditRow(SQLModel, table=True):
    """One replay of one task."""

    __tablename__ = "audits"
    lease: str = Field(primary_key=True)
    assignment: str = Field(primary_key=True)
    number: int
    output: str
    state: str
    agrees: bool = Field(index=True)


class VoucherRow(SQLModel, table=True):
    """A verifier's latest running voucher for a lease, or its latest final one."""

    __tablename__ = "vouchers"
    lease: str = Field(primary_key=True)
    verifier: str = Field(primary_key=True)
    is_final: bool = Field(primary_key=True)
    voucher: str
