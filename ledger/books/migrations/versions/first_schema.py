"""Creates the books' first tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Integer, String, text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "cursor",
        Column("market", String, primary_key=True),
        Column("next_block", BigInteger, nullable=False),
        Column("last_hash", String),
    )
    op.create_table(
        "jobs",
        Column("id", String, primary_key=True),
        Column("poster", String, nullable=False, index=True),
        Column("terms", String, nullable=False),
        Column("is_open", Boolean, nullable=False, index=True),
    )
    op.create_table(
        "leases",
        Column("id", String, primary_key=True),
        Column("job", String, ForeignKey("jobs.id"), nullable=False, index=True),
        Column("miner", String, nullable=False, index=True),
        Column("bid", String, nullable=False),
        Column("block", BigInteger, nullable=False),
        Column("state", String, nullable=False, index=True),
        Column("sound", String, nullable=False),
    )
    op.create_table(
        "payments",
        Column("id", Integer, primary_key=True),
        Column("block", BigInteger, nullable=False),
        Column("transaction", String, nullable=False),
        Column("kind", String, nullable=False),
        Column("account", String, nullable=False),
        Column("amount", String, nullable=False),
        Column("job", String),
        Column("lease", String),
        Column("time", BigInteger, nullable=False),
        Column("ordinal", BigInteger, nullable=False),
        Column("market_total", String, nullable=False),
        Column("account_total", String, nullable=False),
        Index(
            "payments_of_kind",
            "kind",
            "time",
            "id",
            sqlite_where=text("ordinal > 0"),
            postgresql_where=text("ordinal > 0"),
        ),
        Index("payments_of_account", "account", "kind", "time", "id"),
        Index("payments_of_job", "job", "kind"),
    )
    op.create_table(
        "reputation",
        Column("miner", String, primary_key=True),
        Column("finished", Integer, nullable=False),
        Column("slashed", Integer, nullable=False),
    )
    op.create_table(
        "stakes",
        Column("miner", String, primary_key=True),
        Column("amount", String, nullable=False),
    )
    op.create_table(
        "postings",
        Column("job", String, primary_key=True),
        Column("posting", String, nullable=False),
    )
    op.create_table(
        "results",
        Column("lease", String, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("delivery", String, nullable=False),
    )
    op.create_table(
        "archives",
        Column("lease", String, primary_key=True),
        Column("tasks", Integer, nullable=False),
        Column("time", BigInteger, nullable=False),
    )
    op.create_table(
        "audits",
        Column("lease", String, primary_key=True),
        Column("assignment", String, primary_key=True),
        Column("number", Integer, nullable=False),
        Column("output", String, nullable=False),
        Column("state", String, nullable=False),
        Column("agrees", Boolean, nullable=False, index=True),
    )
    op.create_table(
        "vouchers",
        Column("lease", String, primary_key=True),
        Column("verifier", String, primary_key=True),
        Column("is_final", Boolean, primary_key=True),
        Column("voucher", String, nullable=False),
    )
