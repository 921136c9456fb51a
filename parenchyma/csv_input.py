"""Reads a CSV file of cases as people and spreadsheets save it. Error messages name lines, never patients."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from analyzers.output import unescape_csv_cell

MAX_LINES_REPORTED = 10
MAX_LINES_ABOVE_HEADER = 20

_SEPARATORS = ",;\t|"
_SYNONYMS = {"patient_id": "patient", "patientid": "patient"}
_PLACEHOLDERS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "#ref!", "#value!"}


class CsvError(Exception):
    """The file is unreadable, or has errors."""


def read_rows(
    csv_path: Path,
    example_header: str,
    known_columns: Collection[str],
    check_header: Callable[[Sequence[str]], None],
    add_row: Callable[[int, Mapping[str, str]], None],
) -> None:
    """Pass each row's line and cells to `add_row`. Raise what it and `check_header` raise, with the lines."""
    header_line, header, records = _read_table(csv_path, example_header, known_columns)
    try:
        check_header(header)
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise CsvError(f"two columns are named {twice[0]!r}. Rename or remove one.")
    except CsvError as error:
        raise CsvError(f"{csv_path}, line {header_line}: {error}") from None
    errors = []
    for line, cells in records:
        try:
            add_row(line, _by_column(header, cells))
        except CsvError as error:
            errors.append(f"{csv_path}, line {line}: {error}")
    if len(errors) > MAX_LINES_REPORTED:
        errors[MAX_LINES_REPORTED:] = [f"More rows with errors: {len(errors) - MAX_LINES_REPORTED}."]
    if errors or not records:
        raise CsvError("\n".join(errors) or f"{csv_path} has no cases. Add a row for each one.")


def column_name(title: str) -> str:
    """Normalise a column title: "Scan date" becomes scan_date."""
    name = re.sub(r"[\s_-]+", "_", normalize(title).casefold())
    return _SYNONYMS.get(name, name)


def normalize(text: str) -> str:
    """Replace no-break spaces, full-width digits and combining accents with their ordinary forms."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def is_placeholder(cell: str) -> bool:
    return cell.casefold() in _PLACEHOLDERS


def parse_patient(typed: str, column: str = "patient") -> str:
    if is_placeholder(typed):
        raise CsvError(f"{column} is {typed!r}. Give an ID that all of this patient's rows share.")
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+", typed, re.IGNORECASE):
        raise CsvError(
            f"{column} is a number that a spreadsheet has rounded, like 1.23E+11. "
            "Format the column as text, and enter the IDs again."
        )
    return typed


def parse_path(typed: str, folder: Path) -> Path:
    """Return the path that a cell names, relative to `folder`. It may not exist."""
    text = os.path.expanduser(typed.replace("\\", "/"))  # noqa: PTH111  (never raises)
    # macOS stores an accented letter in a file name as two characters.
    spellings = (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))
    return next(filter(os.path.exists, (folder / each for each in spellings)), folder / text)


def _read_table(
    csv_path: Path, example_header: str, known_columns: Collection[str]
) -> tuple[int, list[str], list[tuple[int, list[str]]]]:
    """Return the header, after its line, and the rows under it. Use the first separator that yields one."""
    text = _read_text(csv_path)
    for separator in _SEPARATORS:
        records = _read_records(text, separator, csv_path)
        for line, cells in islice(records, MAX_LINES_ABOVE_HEADER):
            header = list(map(column_name, cells))
            if len(set(header).intersection(known_columns)) >= 2:
                return line, header, [row for row in records if list(map(column_name, row[1])) != header]
    raise CsvError(f"{csv_path} has no header. Make its first line: {example_header}")


def _read_text(csv_path: Path) -> str:
    try:
        return csv_path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CsvError(f"{csv_path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise CsvError(f'{csv_path} is not UTF-8 text. Save it as "CSV UTF-8".') from None


def _read_records(text: str, separator: str, csv_path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with the line that it starts on."""
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(stripped := [unescape_csv_cell(cell.strip()) for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise CsvError(f"{csv_path}, line {line}: {error}. Look for an unclosed quote.") from error


def _by_column(header: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    if any(cells[len(header) :]):
        raise CsvError(
            f"it has {len(cells)} cells, and the header {len(header)}. "
            "Name each column, and put double quotes enclosing a value that contains the separator."
        )
    named = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
    if any(_contains_rows(header, cell) for cell in cells):
        raise CsvError("a quoted cell continues over the rows below. Close its quote.")
    return named


def _contains_rows(header: Sequence[str], cell: str) -> bool:
    """Distinguish rows that follow an unclosed quote from a legitimate multi-line note."""
    later = cell.splitlines()[1:]
    return any(line.count(mark) >= len(header) - 1 for line in later for mark in _SEPARATORS)
