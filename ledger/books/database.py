"""Opens the books' database and brings its schema up to date."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import cast

from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, Executable, event, inspect, make_url
from sqlalchemy.exc import ArgumentError, DatabaseError, DBAPIError, OperationalError
from sqlalchemy.schema import CreateSchema
from sqlmodel import Session, SQLModel, create_engine

from market.errors import InputError, TensorbidError
from market.extras import require_extra
from market.text import printable

REVISION = "1"
"""Of the last migration."""
_BUSY_SECONDS = 30
_CONNECT_SECONDS = 10
_MIGRATING = threading.Lock()
"""Alembic keeps the migration in hand in a global."""


class BooksError(TensorbidError):
    """The database is out of reach, or cannot be used."""


@dataclass(frozen=True)
class Schema:
    """One set of books on a PostgreSQL server."""

    url: str = field(repr=False)
    name: str


class Database:
    """On either database, one writer runs at a time and readers do not wait."""

    def __init__(self, place: Path | Schema) -> None:
        opening: AbstractContextManager[object] = nullcontext()
        if isinstance(place, Path):
            self.engine, self._name = _open_sqlite(place), str(place)
            self._fix = "Check the disk, or restore the file from a backup."
            # SQLite does not wait its turn when two processes switch a new file to WAL.
            opening = FileLock(f"{place}.lock", timeout=_BUSY_SECONDS)
        else:
            self.engine = _open_postgresql(place)
            self._name = self.engine.url.set(query={}).render_as_string(hide_password=True)
            self._fix = "Check the server, and books in the node's config."
        self._writer = self.engine.execution_options(writes=True)
        with self._explained(DatabaseError), opening, _MIGRATING, self._writer.begin() as link:
            if isinstance(place, Schema):
                link.execute(CreateSchema(place.name, if_not_exists=True))
            if _revision(link) != REVISION:
                self._migrate(link)

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with self._explained(OperationalError), Session(self.engine) as session:
            yield session

    @contextmanager
    def writing(self) -> Iterator[Session]:
        with self._explained(OperationalError), Session(self._writer) as session, session.begin():
            yield session

    def insert(self, row: SQLModel, *, replacing: bool = False) -> None:
        """Every task stores a few rows, and a session would cost three times as much."""
        statement = _insertion(type(row), self.engine.name, replacing)
        with self._explained(OperationalError), self._writer.begin() as link:
            link.execute(statement, row.model_dump())

    def _migrate(self, connection: Connection) -> None:
        # Alembic is slow to load, and most books are up to date.
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        config = Config(attributes={"connection": connection})
        folder = Path(__file__).parent / "migrations"
        config.set_main_option("script_location", str(folder).replace("%", "%%"))
        try:
            command.upgrade(config, "head")
        except CommandError:
            raise BooksError(f"A newer Tensorbid wrote {self._name}. Upgrade this one.") from None

    @contextmanager
    def _explained(self, expected: type[DBAPIError]) -> Iterator[None]:
        try:
            yield
        except expected as error:
            cause = printable(str(error.orig).partition("\n")[0].rstrip("."))
            raise BooksError(
                f"Cannot use the books at {self._name}: {cause}. {self._fix}"
            ) from None


@cache
def _insertion(kind: type[SQLModel], dialect: str, replacing: bool) -> Executable:
    table = SQLModel.metadata.tables[str(kind.__tablename__)]
    plain = import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    upsert = plain.on_conflict_do_update(index_elements=table.primary_key, set_=plain.excluded)
    return cast(Executable, upsert if replacing else plain)


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def _open_sqlite(path: Path) -> Engine:
    path.parent.mkdir(parents=True, exist_ok=True)
    url = URL.create("sqlite", database=str(path))
    engine = create_engine(url, connect_args={"timeout": _BUSY_SECONDS})
    event.listen(engine, "connect", _configure_sqlite)
    event.listen(engine, "begin", _begin_sqlite)
    return engine


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode = WAL")
    # What is signed must survive a power cut.
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA foreign_keys = ON")


def _begin_sqlite(connection: Connection) -> None:
    # A reader that turns into a writer fails at once if another process wrote in between.
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")


def _open_postgresql(schema: Schema) -> Engine:
    try:
        url = make_url(schema.url)
    except (ArgumentError, ValueError):
        url = None
    # With a second @, a part of the password would be taken for the host, and shown.
    is_plain = schema.url.count("@") <= 1
    if url is None or url.get_backend_name() not in ("postgresql", "postgres") or not is_plain:
        raise InputError(
            'books is not a PostgreSQL URL. Write it like "postgresql://USER:PASSWORD@HOST/NAME", '
            "with %40 for an @ in the password."
        )
    deadlines = {"connect_timeout": _CONNECT_SECONDS, "tcp_user_timeout": 1000 * _BUSY_SECONDS}
    require_extra("postgresql", "psycopg", "Keeping books on PostgreSQL")
    engine = create_engine(
        url.set(drivername="postgresql+psycopg"),
        connect_args={key: value for key, value in deadlines.items() if key not in url.query},
        pool_pre_ping=True,
    )
    event.listen(engine, "begin", partial(_begin_postgresql, schema.name))
    return engine


def _begin_postgresql(schema: str, connection: Connection) -> None:
    # For this transaction only, so that a pooler may share the server's connection.
    connection.exec_driver_sql(
        "SELECT set_config('search_path', %s, true), set_config('statement_timeout', %s, true)",
        (schema, f"{_BUSY_SECONDS}s"),
    )
    if connection.get_execution_options().get("writes"):
        connection.exec_driver_sql(
            "SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", (schema,)
        )
