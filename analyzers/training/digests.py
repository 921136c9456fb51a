"""Knowing a case by what its files hold, whatever they are called."""

import hashlib
from pathlib import Path

from analyzers.dicom.paths import walk_files


def content_digest(path: Path) -> str:
    """Return a SHA-256 of a file, or of the files that an analysis would find below a folder."""
    path.stat()  # a case that has gone is an error, while a broken link inside one is only left out
    files = filter(Path.is_file, walk_files([path], on_error=lambda failed, error: None))
    return hashlib.sha256(b"".join(sorted(map(_file_digest, files)))).hexdigest()


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
