"""Finding input files in folders and ZIP archives, and naming them in messages."""

import os
import re
import shutil
import sys
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from analyzers.input_checks import printable

if sys.platform == "win32":
    from pathlib import WindowsPath as NativePath
else:
    from pathlib import PosixPath as NativePath  # before Python 3.12, Path itself cannot be subclassed

MAX_ENTRIES = 100_000
MAX_UNPACKED_BYTES = 32 * 2**30
MAX_RATIO = 100  # unpacked size over archive size; it is about 2 for CT
_RATIO_EXEMPT_BYTES = 256 * 2**20  # masks and phantoms compress far better, and this much is harmless
_SPARE_DISK_BYTES = 256 * 2**20
_ENCRYPTED_FLAG = 0x1
# zipfile unpacks bzip2 and LZMA with no bound on memory, and cannot unpack Deflate64.
_SUPPORTED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)


class ArchiveError(Exception):
    """An archive cannot be used. All of it is refused, since any of its files may be part of a scan."""


class UnpackedFile(NativePath):
    """The temporary copy of an archive member. It keeps its `Archive`, and so the unpacked files, alive."""

    archive: "Archive | None" = None  # None in a path that is derived from this one
    member = ""

    def __reduce__(self) -> tuple[object, ...]:
        """A copy in a worker process can name its archive, but does not keep the unpacked files alive."""
        return type(self), self.parts, {"archive": self.archive, "member": self.member}


class Archive:
    """A ZIP file, unpacked into a private temporary folder until it is closed or garbage collected."""

    def __init__(self, path: Path, title: str = "", unpack_in: Path | None = None) -> None:
        self.path, self._title = path, title or f'Archive "{printable(path.name)}"'  # in messages
        self._unpack_in = unpack_in  # or else in the system's temporary folder
        self._remove: Callable[[], object] = lambda: None

    def __reduce__(self) -> tuple[object, ...]:
        return Archive, (self.path,)

    def unpack(self) -> list[UnpackedFile]:
        """Return the files in order of name, or raise `ArchiveError` and leave nothing behind."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                members = self._checked_members(archive.infolist())
                folder = Path(tempfile.mkdtemp(prefix="parenchyma-", dir=self._unpack_in))
                self._remove = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
                return self._copy(archive, members, folder)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise self._error(f"cannot be unpacked: {error.strerror}") from error
            if isinstance(error, _ZIP_ERRORS):
                raise self._error("is cut short, damaged, or not a ZIP file") from error
            raise

    def close(self) -> None:
        """Remove the unpacked files now."""
        self._remove()

    def _checked_members(self, entries: Sequence[zipfile.ZipInfo]) -> list[zipfile.ZipInfo]:
        """Check the limits. The declared sizes can be trusted, since zipfile never unpacks more."""
        if len(entries) > MAX_ENTRIES:
            raise self._error(f"has {len(entries):,} entries, past the limit of {MAX_ENTRIES:,}")
        members = sorted(filter(_is_input_member, entries), key=lambda member: member.filename)
        size_bytes = sum(member.file_size for member in members)
        unpacks = f"unpacks to {size_bytes / 2**30:.1f} GiB"
        if size_bytes > MAX_UNPACKED_BYTES:
            raise self._error(f"{unpacks}, past the limit of {MAX_UNPACKED_BYTES >> 30} GiB")
        if size_bytes > max(_RATIO_EXEMPT_BYTES, MAX_RATIO * self.path.stat().st_size):
            raise self._error(f"{unpacks}, past the limit of {MAX_RATIO} times its own size")
        if any(member.flag_bits & _ENCRYPTED_FLAG for member in members):
            raise self._error("is encrypted. Unpack it with its password, and give the folder")
        if any(member.compress_type not in _SUPPORTED_METHODS for member in members):
            raise self._error("is compressed by a method other than Deflate. Unpack it, and give the folder")
        if size_bytes + _SPARE_DISK_BYTES > shutil.disk_usage(self._unpack_in or tempfile.gettempdir()).free:
            advice = (
                "" if self._unpack_in else ". Give fewer archives at a time, or set TMPDIR to a larger disk"
            )
            raise self._error(f"{unpacks}, and the temporary folder has no room for that{advice}")
        return members

    def _copy(
        self, archive: zipfile.ZipFile, members: Sequence[zipfile.ZipInfo], folder: Path
    ) -> list[UnpackedFile]:
        """Name the folders and files by number, so that no member's name is ever used as a path."""
        folder_numbers: dict[PurePosixPath, int] = {}
        changed_ns, files = self.path.stat().st_mtime_ns, []
        for number, member in enumerate(members):
            name = _name_of(member)
            file = UnpackedFile(folder, str(folder_numbers.setdefault(name.parent, number)), str(number))
            file.archive, file.member = self, str(name)
            file.parent.mkdir(exist_ok=True)
            try:
                with archive.open(member) as packed, file.open("xb") as copy:
                    shutil.copyfileobj(packed, copy)
            except _ZIP_ERRORS as error:
                raise self._error(f'is damaged: "{printable(name.name)}" cannot be unpacked') from error
            # A resumed run compares names, sizes and times, so these must be the same on each unpacking.
            os.utime(file, ns=(changed_ns, changed_ns))
            files.append(file)
        return files

    def _error(self, problem: str) -> ArchiveError:
        return ArchiveError(f"{self._title} {problem}.")


def walk_files(paths: Iterable[Path | str], on_error: Callable[[Path, OSError], None]) -> Iterator[Path]:
    """Yield each file once, in order of name, following links. A DICOMDIR stands for its folder."""
    pending = [path.parent if _is_dicomdir(path) else path for path in map(Path, paths)][::-1]
    seen: set[int | Path] = set()
    while pending:
        path = pending.pop()
        try:
            if (identity := _identity(path)) in seen:
                continue
            seen.add(identity)
            if path.is_dir():
                pending += sorted(filter(_is_input_path, path.iterdir()), reverse=True)
                continue
        except OSError as error:
            on_error(path, error)
        else:
            yield path


def file_message(path: Path, problem: str) -> str:
    """Return a sentence about a file. It leaves out the folders, which are often named after the patient."""
    place = f' in "{printable(archive.name)}"' if (archive := archive_of(path)) else ""
    return f'File "{printable(display_path(path).name)}"{place} {problem}.'


def is_archive(path: Path) -> bool:
    """Check the name and not the contents, since Office documents and many other files are also ZIPs."""
    return path.suffix.lower() == ".zip"


def archive_of(path: Path) -> Path | None:
    return path.archive.path if isinstance(path, UnpackedFile) and path.archive else None


def display_path(path: Path) -> Path:
    """Return the path to show to users. For an unpacked file, that is ARCHIVE/MEMBER."""
    if isinstance(path, UnpackedFile) and path.archive:
        return Path(f"{path.archive.path}/{path.member}")
    return path


def _identity(path: Path) -> int | Path:
    status = path.stat()
    # Some network shares have no inode numbers.
    return status.st_dev << 128 | status.st_ino if status.st_ino else path.resolve()


def _is_dicomdir(path: Path) -> bool:
    return path.name.upper() == "DICOMDIR" and path.is_file()


def _is_input_path(path: Path) -> bool:
    """Skip hidden files: they are AppleDouble forks, unfinished copies and trash folders."""
    return not path.name.startswith(".") and not _is_dicomdir(path)


def _name_of(member: zipfile.ZipInfo) -> PurePosixPath:
    return PurePosixPath(member.filename.replace("\\", "/"))


def _is_input_member(member: zipfile.ZipInfo) -> bool:
    """Skip what `walk_files` would skip in the unpacked folder: hidden files and the DICOMDIR."""
    name = _name_of(member)
    is_hidden = any(re.match(r"\.(?!\.$)", part) for part in name.parts)
    return not (member.filename.endswith(("/", "\\")) or is_hidden or name.name.upper() == "DICOMDIR")
