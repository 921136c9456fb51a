"""The ledger on PostgreSQL, with SQLite's guarantees: one writer at a time, and a snapshot to a reader."""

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

WRITING, SERVING = 0x50415245_4E430001, 0x50415245_4E430002  # advisory locks, which hold within one database
# Unless the URL says otherwise, a server that has gone silent is given up within half a minute.
CONNECTION = {
    "application_name": "parenchyma",
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
}
SESSION = """
    SET lock_timeout = '60s'; SET jit = off;
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_NOW = select(func.clock_timestamp())


class PostgresqlDatabase:
    def __init__(self, secret: SecretStr) -> None:
        url = make_url(secret.get_secret_value()).set(drivername="postgresql+psycopg")
        url = url.set(query={**CONNECTION, **url.query, "client_encoding": "utf8"})
        self.name = f"The ledger at {url.host or 'localhost'}:{url.port or 5432}/{url.database or ''}"
        self._is_serving = False
        self.reader = _engine(url, "REPEATABLE READ", pool_size=8, max_overflow=16)
        self.writer = _engine(url, "READ COMMITTED", pool_size=1, max_overflow=0)
        event.listen(self.writer, "connect", self._connect_writer)
        event.listen(self.writer, "begin", _take_turn)

    def now(self, transaction: Session) -> datetime:
        """Leases are granted and judged on different machines, so all go by the server's clock."""
        moment: datetime = transaction.connection().execute(_NOW).scalar_one()
        return moment.astimezone(UTC)

    def lock_for_serving(self) -> None:
        """The lock belongs to the one connection that writes, so nothing is ever written without it."""
        self._is_serving = True
        self.writer.dispose()

    def prepare(self) -> None:
        with self.reader.connect() as connection:
            encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":
            raise StartError(f"{self.name} is in {encoding}, and names need UTF8. Use `createdb -E UTF8`.")

    def check_exists(self) -> None:
        """Connecting creates nothing."""

    def erase_deleted_rows(self) -> None:
        """No client can overwrite the server's pages or its log."""

    def close(self) -> None:
        self._is_serving = False
        self.reader.dispose()
        self.writer.dispose()

    def _connect_writer(self, connection: psycopg.Connection[Any], _record: object) -> None:
        # A machine that freezes in the middle of its turn must not hold up the others for long.
        connection.execute("SET idle_in_transaction_session_timeout = '30s'")
        if self._is_serving and (False,) in connection.execute(f"SELECT pg_try_advisory_lock({SERVING})"):
            connection.close()
            raise psycopg.OperationalError("another node is serving it")
        connection.commit()


class _TextDumper(StrDumperUnknown):
    def dump(self, obj: str) -> Buffer:
        """PostgreSQL has no NUL in text, and a search or a peer's message may hold one."""
        return obj.replace("\0", "\N{REPLACEMENT CHARACTER}").encode(errors="replace")


def _engine(url: URL, isolation_level: str, **pool: int) -> Engine:
    engine = create_engine(
        url,
        isolation_level=isolation_level,
        connect_args={"prepare_threshold": None},  # a plan made without the pattern cannot use an index
        pool_pre_ping=True,  # the server may have restarted
        hide_parameters=True,
        **pool,
    )
    event.listen(engine, "connect", _configure)
    event.listen(engine, "handle_error", _without_values)
    return engine


def _configure(connection: psycopg.Connection[Any], _record: object) -> None:
    connection.adapters.register_dumper(str, _TextDumper)
    connection.execute(SESSION)
    connection.commit()


def _take_turn(connection: Connection) -> None:
    """Each later statement sees all that was committed before. With one lock, there is no deadlock."""
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({WRITING})")


def _without_values(context: ExceptionContext) -> DatabaseError | None:
    """The server quotes rows in an error's DETAIL and CONTEXT, and a value in a data error's first line."""
    error = context.original_exception
    if not isinstance(error, psycopg.Error):
        return None
    first_line = error.diag.message_primary or str(error).partition("\n")[0]
    error.args = (type(error).__name__ if isinstance(error, psycopg.DataError) else first_line,)
    passing = (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction)  # the latter in a failover
    kind = OperationalError if context.is_disconnect or isinstance(error, passing) else DatabaseError
    return kind(context.statement, None, error, connection_invalidated=context.is_disconnect)
