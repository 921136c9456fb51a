"""Opening and upgrading the ledger, its transactions, and its SQLite engine."""

import logging
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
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
from node.ledger.tables import (
    AuditRow,
    ClusterRow,
    DeliveryRow,
    EventRow,
    FetchRow,
    JobRow,
    ResultRow,
    StudyRow,
)
from node.lifecycle import TRANSITIONS, DeliveryState, Event, FetchState, JobState, StudyState, next_state

log = logging.getLogger(__name__)

# Statements that run for every image are built once: building one costs more than running it.
_STUDY = select(StudyRow).filter_by(uid=bindparam("uid"))


class Transaction(Session):
    """A session from `Ledger.read` or `Ledger.write`."""

    now: datetime  # when the transaction began

    def after(self, seconds: float) -> datetime:
        return self.now + timedelta(seconds=seconds)

    def apply(self, row: JobRow | ResultRow | DeliveryRow | FetchRow, event: Event) -> None:
        """Change a row's state as `node.lifecycle.TRANSITIONS` says. Nothing else may change a state."""
        column = TRANSITIONS[event].column
        setattr(row, column, next_state(getattr(row, column), event))
        if not isinstance(row, FetchRow):
            self.touch_study(row.study_id)

    def touch_study(self, study_id: int, review_after_seconds: float = 0) -> StudyRow:
        """Return a study, marked as changed so that the notice worker reviews it. Only for writers."""
        study = self.get_one(StudyRow, study_id)
        study.changed_at = self.after(review_after_seconds)
        return study

    def pull_back_timers(self) -> None:
        """Make every retry due now. After the clock is set back, it would wait for the old time to return."""
        for timer, *conditions in (
            (DeliveryRow.due_at, DeliveryRow.state == DeliveryState.PENDING),
            (JobRow.ready_at, JobRow.state == JobState.QUEUED),
            (FetchRow.due_at, FetchRow.state == FetchState.WANTED),
            (StudyRow.changed_at,),
            (StudyRow.prior_search_at,),
        ):
            self.execute(update(timer.class_).where(timer > self.now, *conditions).values({timer: self.now}))

    def mark_reviewed(self, study: StudyRow, state: StudyState) -> None:
        study.state, study.changed_at = state, None

    def find_study(self, uid: str) -> StudyRow | None:
        return self.scalar(_STUDY, {"uid": uid})

    def note(self, study: StudyRow, message: str, actor: str = "node") -> None:
        """Add an event to a study's timeline, and log it after the commit."""
        self.add(EventRow(study_id=study.id, at=self.now, actor=actor, message=message))
        self.touch_study(study.id)
        self.info.setdefault("notes", []).append(f"Study {study.uid}: {message}")

    def note_once(self, study: StudyRow, message: str, actor: str) -> None:
        """Add an event unless the timeline has it already, as when each image of a series causes it."""
        if not self.scalar(select(EventRow.id).filter_by(study_id=study.id, message=message).limit(1)):
            self.note(study, message, actor)

    def audit(self, actor: str, action: str, study_uid: str | None = None, detail: str = "") -> None:
        """Add to the audit trail. `action` is one verb, and `detail` must have no patient details."""
        self.add(AuditRow(at=self.now, actor=actor, action=action, study_uid=study_uid, detail=detail))


class Database(Protocol):
    """An engine that allows one writer at a time, across all machines, and gives each reader a snapshot."""

    name: str  # for messages, so without a password
    reader: Engine
    writer: Engine

    def now(self, transaction: Session) -> datetime: ...

    def lock_for_serving(self) -> None:
        """Stop any other node from serving this database, until `close`."""

    def migrating(self) -> AbstractContextManager[Connection]:
        """Begin the one transaction of a migration, or raise a `StartError`."""

    def check_exists(self) -> None: ...

    def erase_deleted_rows(self) -> None: ...

    def close(self) -> None: ...


class Ledger:
    """The node's database: PostgreSQL if there is a `url`, and otherwise SQLite in the data directory."""

    def __init__(
        self, data_dir: Path, clock: Callable[[], datetime] | None = None, *, url: SecretStr | None = None
    ) -> None:
        self.path = data_dir / pairing.SQLITE_FILE
        self.database = _open_postgresql(url) if url else SqliteDatabase(self.path)
        self._data_dir, self._clock, self._is_on_postgresql = data_dir, clock, url is not None
        self._write_lock = threading.Lock()  # SQLite polls for its own lock, which can starve a thread
        self._last_commit_is_unknown = False

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        # A commit whose connection was lost may still complete. Wait for it by taking the write lock,
        # because a reader that does not see the commit may delete the files that it refers to.
        if self._last_commit_is_unknown:
            with self.write():
                pass
        with Transaction(self.database.reader) as transaction:
            transaction.now = self._now(transaction)
            yield transaction

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Commit the block's changes to disk when it ends, or roll them all back if it raises."""
        with (
            self._holding_write_lock(),
            Transaction(self.database.writer) as transaction,
            transaction.begin(),
        ):
            transaction.now, self._last_commit_is_unknown = self._now(transaction), False
            yield transaction
        for message in transaction.info.get("notes", ()):
            log.info("%s", message)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn a database error into a `StartError` that names the ledger."""
        try:
            yield
        except DatabaseError as error:
            raise StartError(f"{self.database.name} cannot be used: {error.orig}.") from error

    def upgrade(self) -> None:
        """Create the ledger, or bring it to this version's schema."""
        self.migrate()
        if self._is_on_postgresql:
            with self.translate_errors():
                self._pair_with_data_directory()

    def migrate(self) -> None:
        try:
            with self.translate_errors(), self.database.migrating() as connection:
                command.upgrade(_alembic_config(connection), "head")
        except CommandError as error:
            advice = "was written by a newer version. Install that version."
            raise StartError(f"{self.database.name} {advice}") from error

    def check_schema(self) -> None:
        """Refuse another version's ledger. Only `serve` upgrades it, because a node may be using it."""
        self.database.check_exists()
        with self.translate_errors(), self.database.reader.connect() as connection:
            found = MigrationContext.configure(connection).get_current_revision()
            if found != ScriptDirectory.from_config(_alembic_config(connection)).get_current_head():
                state = "is of another version" if found else "is empty"
                raise StartError(f"{self.database.name} {state}. Start this version's `parenchyma serve`.")
            if self._is_on_postgresql:
                pairing.check(connection, self._data_dir)

    def erase_deleted_rows(self) -> None:
        """Overwrite what remains on disk of deleted rows, if the engine allows that."""
        with self._write_lock:
            self.database.erase_deleted_rows()

    def close(self) -> None:
        self.database.close()

    @contextmanager
    def _holding_write_lock(self) -> Iterator[None]:
        with self._write_lock:
            try:
                yield
            except DatabaseError as error:
                self._last_commit_is_unknown |= error.connection_invalidated
                raise

    def _now(self, transaction: Transaction) -> datetime:
        return self._clock() if self._clock else self.database.now(transaction)

    def _pair_with_data_directory(self) -> None:
        with self.database.writer.begin() as connection:
            if not pairing.are_both_new(connection, self._data_dir):
                pairing.check(connection, self._data_dir)
                connection.execute(update(ClusterRow).values(terms=None))  # the previous node's settings
                return
            token = pairing.new_token(connection)
        pairing.mark(self._data_dir, token)


def _open_postgresql(url: SecretStr) -> Database:
    from node.ledger.postgresql import PostgresqlDatabase  # psycopg is an extra

    return PostgresqlDatabase(url)


def _alembic_config(connection: Connection) -> AlembicConfig:
    config = AlembicConfig(attributes={"connection": connection})
    config.set_main_option("script_location", "node.ledger:migrations")
    return config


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
        """The node's lock on the data directory already covers this file."""

    @contextmanager
    def migrating(self) -> Iterator[Connection]:
        pairing.check_sqlite(self._path)
        self._path.touch(0o600)  # SQLite gives its journal the same mode
        with self.writer.connect() as connection:
            connection.detach()  # it is closed afterwards, and not reused with its foreign keys off
            # To alter a table, SQLite copies it and drops the original, which would delete the rows that
            # refer to it. The pragma has no effect inside a transaction, so it goes to the driver directly.
            connection.connection.cursor().execute("PRAGMA foreign_keys = OFF")
            with connection.begin():
                yield connection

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
        """Truncate the write-ahead log, which still contains the deleted rows."""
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


def audit_entries(
    ledger: Transaction, study: str | None, actor: str | None, since: datetime | None
) -> Iterator[AuditRow]:
    """Yield entries, oldest first. `study` is an accession number, or a UID (even of a deleted study)."""
    query = select(AuditRow).order_by(AuditRow.at, AuditRow.id)
    if study is not None:
        by_accession = select(StudyRow.uid).filter_by(accession_number=study)
        query = query.where(or_(AuditRow.study_uid == study, AuditRow.study_uid.in_(by_accession)))
    if actor is not None:
        query = query.filter_by(actor=actor)
    if since is not None:
        query = query.where(AuditRow.at >= since)
    yield from ledger.scalars(query.execution_options(yield_per=1000))
