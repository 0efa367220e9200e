"""Keeps the secret that a replay yields, by which a verifier proves it."""

from alembic import op
from sqlalchemy import Column, String

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.add_column("audits", Column("secret", String))
