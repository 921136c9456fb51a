"""Checks that a ledger and a data directory belong together.

With the wrong pair, the node would delete images as unrecorded, or list images that it does not have.
"""

from pathlib import Path
from secrets import token_hex

from sqlalchemy import Connection, delete, exists, insert, inspect, select

from node.errors import StartError
from node.ledger.tables import ClusterRow, StudyRow
from node.storage import AREAS, DataDirectory

SQLITE_FILE, TOKEN_FILE = "ledger.sqlite", "ledger.id"


def check_sqlite(path: Path) -> None:
    folder = path.parent
    if (folder / TOKEN_FILE).exists() and path.exists():
        raise StartError(
            f"{folder} has both {SQLITE_FILE} and {TOKEN_FILE}. If `parenchyma move-ledger` was cut short, "
            f"delete {TOKEN_FILE}, and run it again with an empty database. If not, move {SQLITE_FILE} away."
        )
    if (folder / TOKEN_FILE).exists():
        raise StartError(f"{folder} belongs to a ledger on PostgreSQL. Give its URL under `ledger`.")
    if not path.exists() and _has_files(folder):
        raise StartError(f"{folder} holds images or results, but no ledger. Restore it, or change data_dir.")


def check(ledger: Connection, folder: Path) -> None:
    """Check a ledger on PostgreSQL, which stores the same random token as its data directory."""
    if (folder / SQLITE_FILE).exists():
        raise StartError(
            f"{folder} has a ledger of its own, {SQLITE_FILE}. Stop the node, and run "
            "`parenchyma move-ledger` to move it to PostgreSQL."
        )
    if (token := _token_in(folder)) is None:
        raise StartError(
            f"{folder} is not this ledger's data directory: it has no {TOKEN_FILE}. "
            "Mount the share there, or correct data_dir."
        )
    if not _is_created(ledger) or token != ledger.scalar(select(ClusterRow.token)):
        raise StartError(f"{folder} belongs to another ledger than this one. Correct `ledger` or data_dir.")


def are_both_new(ledger: Connection, folder: Path) -> bool:
    has_ledger = any((folder / name).exists() for name in (SQLITE_FILE, TOKEN_FILE))
    return not (has_ledger or _has_files(folder) or holds_studies(ledger))


def holds_studies(ledger: Connection) -> bool:
    return _is_created(ledger) and bool(ledger.scalar(select(exists().select_from(StudyRow))))


def new_token(ledger: Connection) -> str:
    """Commit the token before calling `mark`, so that a crash between the two leaves the folder as it was."""
    ledger.execute(delete(ClusterRow))
    ledger.execute(insert(ClusterRow).values(token=(token := token_hex(16))))
    return token


def mark(folder: Path, token: str) -> None:
    with DataDirectory(folder).create(TOKEN_FILE) as file:
        file.write(f"{token}\n".encode())


def _is_created(ledger: Connection) -> bool:
    return inspect(ledger).has_table(ClusterRow.__tablename__)


def _token_in(folder: Path) -> str | None:
    try:
        return (folder / TOKEN_FILE).read_text().strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StartError(
            f"{folder} cannot be read ({error.strerror}). Run this as the node's user."
        ) from error


def _has_files(folder: Path) -> bool:
    return any((folder / area).exists() for area in AREAS)
