"""Copying a whole ledger between SQLite and PostgreSQL, for `move-ledger` and backups."""

from contextlib import closing
from pathlib import Path

from pydantic import SecretStr
from sqlalchemy import Connection, delete, func, insert, select

from node.errors import StartError
from node.ledger import pairing
from node.ledger.database import Ledger
from node.ledger.tables import SCHEMA, ClusterRow, StudyRow
from node.storage import DataDirectory, sync_folder

ROWS_PER_BATCH = 500
MOVED_FILE = "ledger.moved.sqlite"
_TABLES = [table for table in SCHEMA.sorted_tables if table is not ClusterRow.__table__]


def copy_rows(source: Connection, target: Connection) -> None:
    """Replace the target's rows, keeping their ids. Copy in id order: a result may refer to an older one."""
    for table in reversed(_TABLES):
        target.execute(delete(table))
    for table in _TABLES:
        rows = source.execute(select(table).order_by(table.c.id).execution_options(yield_per=ROWS_PER_BATCH))
        for batch in rows.partitions():
            target.execute(insert(table), [row._asdict() for row in batch])
    advance_id_sequences(target)


def advance_id_sequences(connection: Connection) -> None:
    """PostgreSQL does not advance a sequence when a row is inserted with its id."""
    for table in _TABLES if connection.dialect.name == "postgresql" else ():
        sequence = func.pg_get_serial_sequence(table.name, "id")
        connection.execute(select(func.setval(sequence, func.max(table.c.id))))


def move_to_postgresql(data_dir: Path, url: SecretStr) -> int:
    """Return the number of studies. The SQLite file is renamed last, so a failed move loses nothing."""
    with closing(Ledger(data_dir)) as source, closing(Ledger(data_dir, url=url)) as target:
        source.database.check_exists()
        with DataDirectory(data_dir).locked():
            source.upgrade()
            target.database.lock_for_serving()
            target.migrate()
            studies, token = _copy_ledger(source, target)
            source.erase_deleted_rows()
            source.close()
            pairing.mark(data_dir, token)
            source.path.rename(data_dir / MOVED_FILE)
            sync_folder(data_dir)
    return studies


def _copy_ledger(source: Ledger, target: Ledger) -> tuple[int, str]:
    with target.translate_errors(), source.read() as old, target.database.writer.begin() as new:
        if pairing.holds_studies(new):
            raise StartError(f"{target.database.name} already holds studies. Name an empty database.")
        copy_rows(old.connection(), new)
        return old.scalar(select(func.count(StudyRow.id))) or 0, pairing.new_token(new)
