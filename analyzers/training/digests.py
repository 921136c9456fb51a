"""Knowing a case by what its files hold, whatever they are called."""

import hashlib
from pathlib import Path


def content_digest(path: Path) -> str:
    """Return a SHA-256 of a file, or of all the files below a folder."""
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    return hashlib.sha256(b"".join(sorted(map(_file_digest, files)))).hexdigest()


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
