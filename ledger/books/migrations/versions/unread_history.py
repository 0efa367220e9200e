"""Lets the books skip blocks and read them later, and remember what they have checked."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Integer, String, false

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "gaps",
        Column("first", BigInteger, primary_key=True, autoincrement=False),
        Column("last", BigInteger, nullable=False),
        Column("searched_for", String),
    )
    op.create_table(
        "balances",
        Column("market", String, primary_key=True),
        Column("block", BigInteger, nullable=False),
        Column("surplus", String, nullable=False),
        Column("searches", Integer, nullable=False),
    )
    op.add_column("leases", Column("has_ended", Boolean, nullable=False, server_default=false()))
    op.create_index("ix_payments_block", "payments", ["block"])
