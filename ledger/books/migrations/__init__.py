"""This package holds the Alembic migrations of the books."""
