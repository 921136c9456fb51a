"""A copy of the data directory as it was at one moment, made without stopping or holding up the node."""

import shutil
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import select, union
from sqlalchemy.exc import DatabaseError

from node.errors import StartError
from node.ledger.database import Ledger
from node.ledger.tables import InstanceRow, ObjectRow
from node.ledger.transfer import copy_rows
from node.site import Site
from node.storage import DataDirectory, sync_folder

LISTED = union(select(InstanceRow.path), select(ObjectRow.path).where(~ObjectRow.is_purged))


class BackupError(Exception):
    """No backup was made."""


@dataclass(frozen=True)
class Backup:
    files: int
    lost: frozenset[str]  # listed in the ledger, but not in the data directory either


def back_up(site: Site, folder: Path) -> Backup:
    """Fill a new folder. Its ledger is named last, so a backup that was cut short has none."""
    try:
        folder.mkdir(0o700)
    except OSError as error:
        raise BackupError(
            f"{folder} cannot be made: {error.strerror}. Name a new folder inside one that exists."
        ) from error
    try:
        return _fill(site, folder)
    except (OSError, sqlite3.Error, DatabaseError, StartError) as error:
        shutil.rmtree(folder)
        cause = str(error.orig if isinstance(error, DatabaseError) else error).rstrip(".")
        raise BackupError(f"No backup was made in {folder}: {cause}.") from error


def _fill(site: Site, folder: Path) -> Backup:
    (unfinished := folder / "unfinished").mkdir(0o700)
    with closing(Ledger(unfinished)) as draft:
        draft.upgrade()
        backup = _copy_until_whole(site, DataDirectory(folder), draft)
    draft.path.rename(folder / draft.path.name)
    unfinished.rmdir()  # closing the ledger has emptied and removed its log
    sync_folder(folder)
    sync_folder(folder.parent)
    return backup


def _copy_until_whole(site: Site, target: DataDirectory, draft: Ledger) -> Backup:
    """A file never changes, and goes only once the ledger has let go of it.

    So one that is missing calls for a newer ledger, and is lost only if that lists it too.
    """
    copied, missing = set[str](), set[str]()
    while True:
        listed = _copy_ledger(site, draft)
        copied |= {name for name in sorted(listed - copied) if _copy_file(name, site.data, target)}
        missed_before, missing = missing, listed - copied
        if missing <= missed_before:
            break
    for name in copied - listed:
        (target.root / name).unlink()
    return Backup(len(listed - missing), frozenset(missing))


def _copy_ledger(site: Site, draft: Ledger) -> set[str]:
    """Return the files that the copy lists. It is in SQLite whatever the original, so it stands alone."""
    if site.config.ledger:
        with site.ledger.read() as original, draft.write() as rows:
            copy_rows(original.connection(), rows.connection())
    else:
        with (
            closing(sqlite3.connect(site.ledger.path)) as source,
            closing(sqlite3.connect(draft.path)) as copy,
        ):
            source.backup(copy)
    with draft.read() as rows:
        return set(rows.scalars(LISTED))


def _copy_file(name: str, source: DataDirectory, target: DataDirectory) -> bool:
    with suppress(FileNotFoundError), (source.root / name).open("rb") as file, target.create(name) as copy:
        shutil.copyfileobj(file, copy)
        return True
    return False
