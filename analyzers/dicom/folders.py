"""The files under the paths that a user names."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path


def walk(paths: Iterable[Path | str], on_error: Callable[[Path, OSError], None]) -> Iterator[Path]:
    """Yield each file once, in order of name, following links. A DICOMDIR stands for its folder."""
    pending = [_folder_if_index(Path(path)) for path in paths][::-1]
    seen: set[int | Path] = set()
    while pending:
        path = pending.pop()
        try:
            if (identity := _identity(path)) in seen:
                continue
            seen.add(identity)
            if path.is_dir():
                pending += sorted(filter(_is_content, path.iterdir()), reverse=True)
                continue
        except OSError as error:
            on_error(path, error)
        else:
            yield path


def _identity(path: Path) -> int | Path:
    status = path.stat()
    # Some network shares number no files.
    return status.st_dev << 128 | status.st_ino if status.st_ino else path.resolve()


def _is_index(path: Path) -> bool:
    return path.name.upper() == "DICOMDIR" and path.is_file()


def _folder_if_index(path: Path) -> Path:
    return path.parent if _is_index(path) else path


def _is_content(path: Path) -> bool:
    """Hidden files are AppleDouble forks, half-made copies and the contents of waste baskets."""
    return not path.name.startswith(".") and not _is_index(path)
