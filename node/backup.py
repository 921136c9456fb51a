"""A consistent copy of the ledger and the data directory, made without stopping or blocking the node."""

import shutil
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import CompoundSelect, select, union
from sqlalchemy.exc import DatabaseError

from node.errors import StartError
from node.ledger.database import Ledger
from node.ledger.tables import IMAGE, InstanceRow, ObjectRow, ResultRow
from node.ledger.transfer import copy_rows
from node.site import Site
from node.storage import PAUSE_MARKER, DataDirectory, sync_folder

_LISTED_FILES: "CompoundSelect[str]" = union(
    select(InstanceRow.path),
    select(ObjectRow.path).where(~ObjectRow.is_purged, ObjectRow.kind != IMAGE),
    select(ResultRow.slices_path).where(ResultRow.slices_path.is_not(None)),
)


class BackupError(Exception):
    """No backup was made."""


@dataclass(frozen=True)
class Backup:
    files: int
    lost: frozenset[str]  # files that the ledger lists, but that are missing from the data directory


def back_up(site: Site, folder: Path) -> Backup:
    """Back up into a new folder. The ledger file comes last, so an interrupted backup cannot be used."""
    try:
        folder.mkdir(0o700)
    except OSError as error:
        raise BackupError(
            f"{folder} cannot be made: {error.strerror}. Name a new folder inside one that exists."
        ) from error
    try:
        return _write_backup(site, folder)
    except (OSError, sqlite3.Error, DatabaseError, StartError) as error:
        shutil.rmtree(folder)
        cause = str(error.orig if isinstance(error, DatabaseError) else error).rstrip(".")
        raise BackupError(f"No backup was made in {folder}: {cause}.") from error


def _write_backup(site: Site, folder: Path) -> Backup:
    (unfinished := folder / "unfinished").mkdir(0o700)
    with closing(Ledger(unfinished)) as draft:
        draft.upgrade()
        backup = _copy_until_consistent(site, DataDirectory(folder), draft)
    # Patients may be corrected after this moment, and a node restored from here would not know of it.
    with DataDirectory(folder).create(PAUSE_MARKER) as marker:
        marker.write(b"A node that starts here sends nothing until `parenchyma studies resume`.\n")
    draft.path.rename(folder / draft.path.name)
    unfinished.rmdir()  # closing the ledger has removed its write-ahead log
    sync_folder(folder)
    sync_folder(folder.parent)
    return backup


def _copy_until_consistent(site: Site, target: DataDirectory, draft: Ledger) -> Backup:
    """Copy the ledger, then the files that it lists, and repeat if any of them has gone meanwhile.

    The node never edits a file, and deletes one only after its row. So a missing file is lost only if
    a newer copy of the ledger still lists it.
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
    """Return the files that the copy lists. It is always SQLite, so a backup needs no server."""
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
        return set(rows.scalars(_LISTED_FILES))


def _copy_file(name: str, source: DataDirectory, target: DataDirectory) -> bool:
    with suppress(FileNotFoundError), (source.root / name).open("rb") as file, target.create(name) as copy:
        shutil.copyfileobj(file, copy)
        return True
    return False
