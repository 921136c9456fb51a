"""The data directory. Names in it are generated, relative to it, and never built from received values."""

import fcntl
import json
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

from node.errors import StartError

AREAS = ("images", "results")
PAUSE_MARKER = "delivery-paused"  # nothing is sent while the data directory has this file

IsRecorded = Callable[[str], bool]


def new_name(area: str, suffix: str = "") -> str:
    """Return a new path. Paths sort by time, which keeps folders small and the ledger's index compact."""
    return f"{area}/{time.strftime('%Y-%m-%d/%H', time.gmtime())}/{time.time_ns():x}-{token_hex(4)}{suffix}"


class DataDirectory:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.scratch = root / "partial"
        self.pause_marker = root / PAUSE_MARKER
        self._synced_folders: set[Path] = {root}
        self._unresolved: deque[tuple[Path, IsRecorded]] = deque()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock out other nodes. The system releases the lock however this process ends."""
        try:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            self.scratch.mkdir(0o700, exist_ok=True)
            sync_folder(self.root.parent)
            lock = open(self.root / "lock", "wb", opener=_private)  # noqa: SIM115
        except OSError as error:
            raise StartError(
                f"The data directory {self.root} cannot be written ({error.strerror}). "
                "Change data_dir, or give this user the folder."
            ) from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartError(f"Another node is using {self.root}. Stop it, or change data_dir.") from None
            yield

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """Write a new file. When the block ends, it and its name would survive a power cut."""
        path = self.root / name
        self._make_folder(path.parent)
        with open(path, "xb", opener=_private) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        sync_folder(path.parent)

    @contextmanager
    def tentative(self, name: str, is_recorded: IsRecorded) -> Iterator[None]:
        """Delete `name` after the block, or after a crash in it, unless the ledger then refers to it."""
        marker = self.scratch / quote(name, safe="")
        marker.touch(0o600)
        try:
            yield
        finally:
            try:
                self._resolve(marker, is_recorded)
            except Exception:
                self._unresolved.append((marker, is_recorded))
                raise

    def sweep(self, is_recorded: IsRecorded, is_being_written: Callable[[str], bool]) -> None:
        """Clean up after the processes that died inside a `tentative` block."""
        for marker in self.scratch.iterdir():
            if not is_being_written(unquote(marker.name)):
                self._resolve(marker, is_recorded)

    def sweep_unresolved(self) -> None:
        """Clean up after the `tentative` blocks that ended while the ledger could not be read."""
        while self._unresolved:
            self._resolve(*self._unresolved[0])
            self._unresolved.popleft()

    def load_state(self, name: str) -> dict[str, Any]:
        """Return what `save_state` wrote, or nothing if the file is missing or damaged."""
        try:
            return dict(json.loads((self.root / name).read_bytes()))
        except (OSError, ValueError):
            return {}

    def save_state(self, name: str, state: dict[str, Any]) -> None:
        """Save which messages were sent. Losing this only repeats some, so a full disk is ignored."""
        with suppress(OSError):
            with open(draft := self.root / f"{name}.new", "w", opener=_private) as file:
                json.dump(state, file)
            draft.replace(self.root / name)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.root).free

    def _resolve(self, marker: Path, is_recorded: IsRecorded) -> None:
        name = unquote(marker.name)
        if name.startswith(tuple(f"{area}/" for area in AREAS)) and not is_recorded(name):
            if (self.root / name).is_dir():
                shutil.rmtree(self.root / name)
            else:
                (self.root / name).unlink(missing_ok=True)
        marker.unlink(missing_ok=True)

    def _make_folder(self, folder: Path) -> None:
        if folder not in self._synced_folders or not (folder == self.root or folder.is_dir()):
            self._make_folder(folder.parent)
            folder.mkdir(0o700, exist_ok=True)
            sync_folder(folder.parent)
            self._synced_folders.add(folder)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
