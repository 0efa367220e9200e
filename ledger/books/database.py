"""Opens the books' database and brings its schema up to date."""

import logging
import shutil
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast

from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, Executable, event, inspect, make_url
from sqlalchemy.exc import ArgumentError, DatabaseError, DBAPIError, OperationalError
from sqlalchemy.schema import CreateSchema
from sqlmodel import Session, SQLModel, create_engine
from sqlmodel.sql.expression import SelectOfScalar

from ledger.books.salvage import salvage
from ledger.damage import set_aside
from market.base.errors import InputError, TensorbidError
from market.base.extras import require_extra
from market.base.files import NoRoomError, writing
from market.base.text import printable

log = logging.getLogger(__name__)
T = TypeVar("T")

REVISION = "3"
"""This is the revision of the last migration."""
_BUSY_SECONDS = 30
_CONNECT_SECONDS = 10
_LEAST_ROOM_BYTES = 1 << 20
_CHECKED_BYTES = 32 << 20
_CHECKED: dict[Path, tuple[int, int, int]] = {}
"""This maps each file that this process has checked to its inode, size and time back then."""
_MIGRATING = threading.Lock()
"""Alembic keeps the running migration in a global, so only one thread may migrate at a time."""


class BooksError(TensorbidError):
    """The database is out of reach, or cannot be used."""


class BooksFullError(BooksError, NoRoomError):
    """The books' disk is full."""


class _DamagedFileError(Exception):
    """SQLite found that its file is not whole."""


@dataclass(frozen=True)
class Schema:
    """A schema holds one set of books on a PostgreSQL server."""

    url: str = field(repr=False)
    name: str


class Database:
    """The books are in SQLite or PostgreSQL. One writer runs at a time, and readers do not wait.

    A damaged SQLite file is set aside and replaced. Every process that shares it then moves over.
    """

    def __init__(self, place: Path | Schema) -> None:
        self._place = place
        self._inode: int | None = None
        """This is the inode of the file that the engine's connections have open."""
        self._reopening = threading.RLock()
        if isinstance(place, Path):
            self.engine, self._name = _open_sqlite(place), str(place)
            self._fix = "Check the disk, and the file's permissions."
        else:
            self.engine = _open_postgresql(place)
            self._name = self.engine.url.set(query={}).render_as_string(hide_password=True)
            self._fix = "Check the server, and books in the node's config."
        self._writer = self.engine.execution_options(writes=True)
        if isinstance(place, Path):
            self._open_file(place)
        else:
            self._update_schema()

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with self._using(), Session(self.engine) as session:
            yield session

    @contextmanager
    def writing(self) -> Iterator[Session]:
        with self._using(), Session(self._writer) as session, session.begin():
            yield session

    def all(self, query: SelectOfScalar[T]) -> list[T]:
        """Return the results of a query for one table or one column."""
        with self.reading() as session:
            return list(session.exec(query))

    def rows(self, query: Executable) -> Sequence[Any]:
        """Return the results of a query as tuples of plain values."""
        with self.reading() as session:
            return session.connection().execute(query).all()

    def get(self, kind: type[T], key: str) -> T | None:
        with self.reading() as session:
            return session.get(kind, key)

    def execute(self, change: Executable) -> None:
        with self.writing() as session:
            session.connection().execute(change)

    def insert(self, row: SQLModel, *, replacing: bool = False) -> None:
        """Store a row without a session, which would cost each task three times as much."""
        statement = _insertion(type(row), self.engine.name, replacing)
        with self._using(), self._writer.begin() as connection:
            connection.execute(statement, row.model_dump())

    @contextmanager
    def _using(self) -> Iterator[None]:
        place = self._place
        if isinstance(place, Path) and _inode(place) != self._inode:
            self._open_file(place)
        inode = self._inode
        try:
            with self._explained(OperationalError):
                yield
        except _DamagedFileError:
            assert isinstance(place, Path)
            self._open_file(place, damaged=inode)
            raise BooksError(
                f"The books at {place} were damaged, and have been replaced. Try again."
            ) from None

    def _open_file(self, path: Path, damaged: int | None = None) -> None:
        """Open the file. Replace it if it is damaged, or if its inode is still `damaged`."""
        with self._reopening, self._locking(path):
            self.engine.dispose()
            try:
                if damaged is not None and damaged == _inode(path):
                    raise _DamagedFileError
                self._validate_file(path)
                self._update_schema()
            except _DamagedFileError:
                self._replace_file(path)
            self._inode = _inode(path)

    @contextmanager
    def _locking(self, path: Path) -> Iterator[None]:
        """Lock the file, since SQLite does not wait when two processes switch a new one to WAL."""
        with ExitStack() as stack:
            with writing(path):
                try:
                    stack.enter_context(FileLock(f"{path}.lock", timeout=_BUSY_SECONDS))
                except TimeoutError:
                    raise BooksError(f"Another program is opening {path}. Try again.") from None
            yield

    def _validate_file(self, path: Path) -> None:
        """Check all of a small file. In a large one, damage is found when a query reaches it."""
        found = path.stat() if path.exists() else None
        if found is None or found.st_size > _CHECKED_BYTES:
            return
        if (mark := (found.st_ino, found.st_size, found.st_mtime_ns)) != _CHECKED.get(path):
            with self._explained(DatabaseError), self.engine.connect() as connection:
                if connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() != "ok":
                    raise _DamagedFileError
            _CHECKED[path] = mark

    def _replace_file(self, path: Path) -> None:
        kept = set_aside(path, "-wal", "-shm")
        self.engine.dispose()
        self._update_schema()
        count = 0
        with self._explained(OperationalError), self._writer.begin() as connection:
            for row in salvage(kept):
                connection.execute(_insertion(type(row), self.engine.name, True), row.model_dump())
                count += 1
        log.warning(
            "The books at %s were damaged, and are being rebuilt from the chain. The old file is "
            "now %s, and %d of this node's own records could be read from it.",
            path,
            kept.name,
            count,
        )

    def _update_schema(self) -> None:
        with self._explained(DatabaseError), _MIGRATING, self._writer.begin() as connection:
            if isinstance(self._place, Schema):
                connection.execute(CreateSchema(self._place.name, if_not_exists=True))
            is_new = not inspect(connection).has_table("alembic_version")
            query = "SELECT version_num FROM alembic_version"
            if is_new or connection.exec_driver_sql(query).scalar() != REVISION:
                self._migrate(connection)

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
        except DBAPIError as error:
            code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise _DamagedFileError from None
            if not isinstance(error, expected):
                raise
            cause = printable(str(error.orig).partition("\n")[0].rstrip("."))
            problem = f"Cannot use the books at {self._name}: {cause}."
            if isinstance(self._place, Path) and _is_out_of_room(code, self._place):
                fix = "Free some space on that disk."
                raise BooksFullError(f"{problem} {fix}", self._place) from None
            fix = "Another program holds them." if code == sqlite3.SQLITE_BUSY else self._fix
            raise BooksError(f"{problem} {fix}") from None


def _is_out_of_room(code: int, path: Path) -> bool:
    """Return whether the disk is full, for which SQLite may name other causes."""
    if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN) and path.parent.exists():
        return shutil.disk_usage(path.parent).free < _LEAST_ROOM_BYTES
    return code == sqlite3.SQLITE_FULL


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


@cache
def _insertion(kind: type[SQLModel], dialect: str, replacing: bool) -> Executable:
    table = SQLModel.metadata.tables[str(kind.__tablename__)]
    plain = import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    upsert = plain.on_conflict_do_update(index_elements=table.primary_key, set_=plain.excluded)
    return cast(Executable, upsert if replacing else plain)


def _open_sqlite(path: Path) -> Engine:
    with writing(path):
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
    # These apply to this transaction only, so that a pooler may share the server's connection.
    connection.exec_driver_sql(
        "SELECT set_config('search_path', %s, true), set_config('statement_timeout', %s, true)",
        (schema, f"{_BUSY_SECONDS}s"),
    )
    if connection.get_execution_options().get("writes"):
        connection.exec_driver_sql(
            "SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", (schema,)
        )
