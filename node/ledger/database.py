"""The ledger's connection, transactions and upgrades."""

import logging
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Protocol

from alembic import command
from alembic.config import Config as AlembicConfig
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from pydantic import SecretStr
from sqlalchemy import URL, Connection, Engine, bindparam, create_engine, event, or_, select, update
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session

from node.errors import StartError
from node.ledger import pairing
from node.ledger.tables import AuditRow, ClusterRow, EventRow, StudyRow

log = logging.getLogger(__name__)

# Statements that run for every image are built once: building one costs more than running it.
_STUDY = select(StudyRow).filter_by(uid=bindparam("uid"))


class Transaction(Session):
    now: datetime

    def after(self, seconds: float) -> datetime:
        return self.now + timedelta(seconds=seconds)

    def touch_study(self, study_id: int) -> StudyRow:
        """Return a study, marked as changed so that the clerk reviews it. For writers only."""
        study = self.get_one(StudyRow, study_id)
        study.changed_at = self.now
        return study

    def find_study(self, uid: str) -> StudyRow | None:
        return self.scalar(_STUDY, {"uid": uid})

    def note(self, study: StudyRow, message: str, actor: str = "node") -> None:
        """Add to a study's timeline, and to the log once that is committed."""
        self.add(EventRow(study_id=study.id, at=self.now, actor=actor, message=message))
        study.changed_at = self.now
        self.info.setdefault("notes", []).append(f"Study {study.uid}: {message}")

    def audit(self, actor: str, action: str, study_uid: str | None = None, detail: str = "") -> None:
        """Add to the audit trail. `action` is one verb, and `detail` holds no patient details."""
        self.add(AuditRow(at=self.now, actor=actor, action=action, study_uid=study_uid, detail=detail))

    def note_once(self, study: StudyRow, message: str, actor: str) -> None:
        """For what each image of a series would repeat."""
        if not self.scalar(select(EventRow.id).filter_by(study_id=study.id, message=message).limit(1)):
            self.note(study, message, actor)


class Database(Protocol):
    """One writer at a time, across all processes and machines. Each reader sees one moment."""

    name: str  # for messages, so without a password
    reader: Engine
    writer: Engine

    def now(self, transaction: Session) -> datetime: ...

    def lock_for_serving(self) -> None:
        """Keep other nodes out, until it is closed."""

    def prepare(self) -> None:
        """Make it ready for a migration, or raise a `StartError`."""

    def check_exists(self) -> None: ...

    def erase_deleted_rows(self) -> None: ...

    def close(self) -> None: ...


class Ledger:
    """On PostgreSQL if there is a `url`, and otherwise in the data directory."""

    def __init__(
        self, data_dir: Path, clock: Callable[[], datetime] | None = None, *, url: SecretStr | None = None
    ) -> None:
        self.path = data_dir / pairing.SQLITE_FILE
        self.database = _postgresql(url) if url else SqliteDatabase(self.path)
        self._data_dir, self._clock, self._is_apart = data_dir, clock, url is not None
        self._turn = threading.Lock()  # SQLite's own waiting polls, and can starve a thread
        self._is_in_doubt = False

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        if self._is_in_doubt:  # a commit that was cut off may yet land, and a reader may delete its files
            with self.write():
                pass
        with Transaction(self.database.reader) as transaction:
            transaction.now = self._now(transaction)
            yield transaction

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Everything done in the block is on disk when it ends, or nothing is."""
        with self._taking_turn(), Transaction(self.database.writer) as transaction, transaction.begin():
            transaction.now, self._is_in_doubt = self._now(transaction), False
            yield transaction
        for message in transaction.info.get("notes", ()):
            log.info("%s", message)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except DatabaseError as error:
            raise StartError(f"{self.database.name} cannot be used: {error.orig}.") from error

    def upgrade(self) -> None:
        """Create the ledger, or bring it to this version's schema."""
        self.migrate()
        if self._is_apart:
            with self.translate_errors():
                self._pair()

    def migrate(self) -> None:
        try:
            with self.translate_errors():
                self.database.prepare()
                with self.database.writer.begin() as connection:
                    command.upgrade(_migrations(connection), "head")
        except CommandError as error:
            advice = "was written by a newer version. Install that version."
            raise StartError(f"{self.database.name} {advice}") from error

    def check_schema(self) -> None:
        """For commands that run beside a node, and so must not upgrade the ledger under it."""
        self.database.check_exists()
        with self.translate_errors(), self.database.reader.connect() as connection:
            found = MigrationContext.configure(connection).get_current_revision()
            if found != ScriptDirectory.from_config(_migrations(connection)).get_current_head():
                state = "is of another version" if found else "is empty"
                raise StartError(f"{self.database.name} {state}. Start this version's `parenchyma serve`.")
            if self._is_apart:
                pairing.check(connection, self._data_dir)

    def erase_deleted_rows(self) -> None:
        """Overwrite what the database still holds of deleted rows, where it can."""
        with self._turn:
            self.database.erase_deleted_rows()

    def close(self) -> None:
        self.database.close()

    @contextmanager
    def _taking_turn(self) -> Iterator[None]:
        with self._turn:
            try:
                yield
            except DatabaseError as error:
                self._is_in_doubt |= error.connection_invalidated
                raise

    def _now(self, transaction: Transaction) -> datetime:
        return self._clock() if self._clock else self.database.now(transaction)

    def _pair(self) -> None:
        with self.database.writer.begin() as connection:
            if not pairing.are_both_new(connection, self._data_dir):
                pairing.check(connection, self._data_dir)
                connection.execute(update(ClusterRow).values(terms=None))  # they were the last node's
                return
            token = pairing.new_token(connection)
        pairing.mark(self._data_dir, token)


def _postgresql(url: SecretStr) -> Database:
    from node.ledger.postgresql import PostgresqlDatabase  # psycopg is an extra

    return PostgresqlDatabase(url)


def _migrations(connection: Connection) -> AlembicConfig:
    config = AlembicConfig(attributes={"connection": connection})
    config.set_main_option("script_location", "node.ledger:migrations")
    return config


# MERGED: The ledger as a file in the data directory.


class SqliteDatabase:
    def __init__(self, path: Path) -> None:
        self._path, self.name = path, str(path)
        self.reader = create_engine(
            URL.create("sqlite", database=str(path)),
            connect_args={"timeout": 60, "isolation_level": None},
            max_overflow=-1,
            hide_parameters=True,  # errors would quote patient names
        )
        event.listen(self.reader, "connect", _configure_sqlite)
        event.listen(self.reader, "begin", _begin_sqlite)
        self.writer = self.reader.execution_options(writes=True)

    def now(self, transaction: Session) -> datetime:
        return datetime.now(UTC)

    def lock_for_serving(self) -> None:
        """The lock on the data directory covers this file."""

    def prepare(self) -> None:
        pairing.check_sqlite(self._path)
        self._path.touch(0o600)  # SQLite gives its journal the same mode

    def check_exists(self) -> None:
        try:
            pairing.check_sqlite(self._path)
            self._path.stat()  # SQLite would create it
            self.reader.connect().close()
        except FileNotFoundError:
            raise StartError(f"There is no ledger at {self._path}. `parenchyma serve` creates it.") from None
        except (OSError, DatabaseError) as error:
            raise StartError(f"{self._path} cannot be read. Run this as the node's own user.") from error

    def erase_deleted_rows(self) -> None:
        """Empty the log, which still holds the rows that were deleted."""
        with closing(self.reader.raw_connection()) as connection:
            connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self.reader.dispose()


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin_sqlite(connection: Connection) -> None:
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")


# MERGED: Reading the audit trail.


def audit_entries(
    ledger: Transaction, study: str | None, actor: str | None, since: datetime | None
) -> Iterator[AuditRow]:
    """Yield entries, oldest first. `study` is an accession number, or the UID of even a deleted study."""
    query = select(AuditRow).order_by(AuditRow.at, AuditRow.id)
    if study is not None:
        by_accession = select(StudyRow.uid).filter_by(accession_number=study)
        query = query.where(or_(AuditRow.study_uid == study, AuditRow.study_uid.in_(by_accession)))
    if actor is not None:
        query = query.filter_by(actor=actor)
    if since is not None:
        query = query.where(AuditRow.at >= since)
    yield from ledger.scalars(query.execution_options(yield_per=1000))
