"""The ledger's PostgreSQL engine. It has its own module because psycopg is an optional dependency."""

from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.types.string import StrDumperUnknown
from pydantic import SecretStr
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DatabaseError, OperationalError
from sqlalchemy.orm import Session

from node.errors import StartError

WRITE_LOCK, SERVE_LOCK = 0x50415245_4E430001, 0x50415245_4E430002  # advisory locks, scoped to one database
# Unless the URL says otherwise, a connection to a silent server fails within half a minute.
CONNECTION_DEFAULTS = {
    "application_name": "parenchyma",
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
}
SESSION_SETUP = """
    SET lock_timeout = '60s'; SET jit = off;
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_NOW = select(func.clock_timestamp())


class PostgresqlDatabase:
    def __init__(self, secret: SecretStr) -> None:
        url = make_url(secret.get_secret_value()).set(drivername="postgresql+psycopg")
        url = url.set(query={**CONNECTION_DEFAULTS, **url.query, "client_encoding": "utf8"})
        self.name = f"The ledger at {url.host or 'localhost'}:{url.port or 5432}/{url.database or ''}"
        self._is_serving = False
        self.reader = _engine(url, "REPEATABLE READ", pool_size=8, max_overflow=16)
        self.writer = _engine(url, "READ COMMITTED", pool_size=1, max_overflow=0)
        event.listen(self.writer, "connect", self._connect_writer)
        event.listen(self.writer, "begin", _take_write_lock)

    def now(self, transaction: Session) -> datetime:
        """Use the server's clock, because one machine grants a lease and another checks it."""
        moment: datetime = transaction.connection().execute(_NOW).scalar_one()
        return moment.astimezone(UTC)

    def lock_for_serving(self) -> None:
        """The only writing connection takes the lock as it connects, so no write happens without it."""
        self._is_serving = True
        self.writer.dispose()

    def migrating(self) -> AbstractContextManager[Connection]:
        with self.reader.connect() as connection:
            encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":
            raise StartError(f"{self.name} is in {encoding}, and names need UTF8. Use `createdb -E UTF8`.")
        return self.writer.begin()

    def check_exists(self) -> None:
        """Nothing to check: unlike SQLite, connecting does not create the database."""

    def erase_deleted_rows(self) -> None:
        """Not possible: a client cannot overwrite the server's pages or its log."""

    def close(self) -> None:
        self._is_serving = False
        self.reader.dispose()
        self.writer.dispose()

    def _connect_writer(self, connection: psycopg.Connection[Any], _record: object) -> None:
        # A machine that freezes while it has the write lock must not block the others for long.
        connection.execute("SET idle_in_transaction_session_timeout = '30s'")
        if self._is_serving and (False,) in connection.execute(f"SELECT pg_try_advisory_lock({SERVE_LOCK})"):
            connection.close()
            raise psycopg.OperationalError("another node is serving it")
        connection.commit()


class _TextDumper(StrDumperUnknown):
    def dump(self, obj: str) -> Buffer:
        """PostgreSQL refuses NUL in text, but a search or a peer's message may contain one."""
        return obj.replace("\0", "\N{REPLACEMENT CHARACTER}").encode(errors="replace")


def _engine(url: URL, isolation_level: str, **pool: int) -> Engine:
    engine = create_engine(
        url,
        isolation_level=isolation_level,
        connect_args={"prepare_threshold": None},  # a prepared LIKE query cannot use an index
        pool_pre_ping=True,  # the server may have restarted
        hide_parameters=True,
        **pool,
    )
    event.listen(engine, "connect", _configure)
    event.listen(engine, "handle_error", _remove_values_from_error)
    return engine


def _configure(connection: psycopg.Connection[Any], _record: object) -> None:
    connection.adapters.register_dumper(str, _TextDumper)
    connection.execute(SESSION_SETUP)
    connection.commit()


def _take_write_lock(connection: Connection) -> None:
    """Serialise writers, as SQLite does. Each then sees every earlier commit, and none can deadlock."""
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({WRITE_LOCK})")


def _remove_values_from_error(context: ExceptionContext) -> DatabaseError | None:
    """Keep patient details out of errors: the server quotes values in DETAIL, CONTEXT and data errors."""
    error = context.original_exception
    if not isinstance(error, psycopg.Error):
        return None
    first_line = error.diag.message_primary or str(error).partition("\n")[0]
    error.args = (type(error).__name__ if isinstance(error, psycopg.DataError) else first_line,)
    transient = (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction)  # read-only in a failover
    kind = OperationalError if context.is_disconnect or isinstance(error, transient) else DatabaseError
    return kind(context.statement, None, error, connection_invalidated=context.is_disconnect)
