"""Defines the books' tables. A change here needs a migration in `migrations/versions/`.

Signed messages are kept as the JSON in which they travel.
"""

from enum import StrEnum

from sqlalchemy import BigInteger, Dialect, Index, String, TypeDecorator, false, text
from sqlmodel import Field, SQLModel

ANY_ACCOUNT = text("ordinal > 0")
"""This is true of every payment. A query must state it to use the whole market's index, which
PostgreSQL would otherwise search from end to end for one account's or one job's payments."""


class Amount(TypeDecorator[int]):
    """Stores base units as decimal text, since they overflow every database's integers."""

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
    SURPLUS = "surplus"
    """The part of a job's compensation that it did not need, which is burned when it is over."""
    UNBOND = "unbond"
    REFUND = "refund"
    CLAIM = "claim"


# These tables are the chain's part of the books, and follow from the market's events alone.


class CursorRow(SQLModel, table=True):
    __tablename__ = "cursor"
    market: str = Field(primary_key=True)
    next_block: int = Field(sa_type=BigInteger)
    last_hash: str | None = None
    """This is the hash of the block before `next_block`. Another hash there means a reorg."""


class GapRow(SQLModel, table=True):
    """A gap is a range of blocks before the cursor whose events the books may lack."""

    __tablename__ = "gaps"
    first: int = Field(
        primary_key=True, sa_type=BigInteger, sa_column_kwargs={"autoincrement": False}
    )
    last: int = Field(sa_type=BigInteger)
    searched_for: str | None = None
    """The books do hold this account's transactions in these blocks."""

    @property
    def blocks(self) -> range:
        return range(self.first, self.last + 1)


class BalanceRow(SQLModel, table=True):
    """Records the last block at which the market's token balance agreed with the books."""

    __tablename__ = "balances"
    market: str = Field(primary_key=True)
    block: int = Field(sa_type=BigInteger)
    surplus: int = Field(default=0, sa_type=Amount)
    """No event explains these tokens, which may have been sent to the market directly."""
    searches: int = 0
    """This counts the searches that failed to explain a later difference."""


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
    """This is the block's time, or an estimate if the endpoint's logs leave it out."""
    ordinal: int = Field(sa_type=BigInteger, exclude=True)
    """This counts the payments of its kind, up to and including this one."""
    market_total: int = Field(sa_type=Amount, exclude=True)
    """This is the sum of those payments."""
    account_total: int = Field(sa_type=Amount, exclude=True)
    """This is the sum of those payments that are this account's."""


class ReputationRow(SQLModel, table=True):
    __tablename__ = "reputation"
    miner: str = Field(primary_key=True)
    finished: int = 0
    slashed: int = 0


class StakeRow(SQLModel, table=True):
    """Holds a miner's free and bonded stake together. An auction reads every miner's at once."""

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
"""These tables can be emptied in this order without breaking a foreign key."""


# These tables hold the node's own records.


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
    """This is all that a miner keeps of its results and vouchers once their lease is closed."""

    __tablename__ = "archives"
    lease: str = Field(primary_key=True)
    tasks: int = 0
    time: int = Field(sa_type=BigInteger)


class AuditRow(SQLModel, table=True):
    """Records the outcome of one replay of a task."""

    __tablename__ = "audits"
    lease: str = Field(primary_key=True)
    assignment: str = Field(primary_key=True)
    number: int
    output: str
    state: str
    agrees: bool = Field(index=True)
    secret: str | None = None


class VoucherRow(SQLModel, table=True):
    """Holds a verifier's latest running voucher for a lease, or its latest final one."""

    __tablename__ = "vouchers"
    lease: str = Field(primary_key=True)
    verifier: str = Field(primary_key=True)
    is_final: bool = Field(primary_key=True)
    voucher: str
