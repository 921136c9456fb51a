"""Reads a table of cases, as CSV or XLSX, as people save it. Error messages name lines, never patients."""

import csv
import io
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

from analyzers.output import unescape_csv_cell

MAX_LINES_REPORTED = 10
MAX_LINES_ABOVE_HEADER = 20
MAX_WORKBOOK_MB = 20  # unpacked
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")

_SEPARATORS = ",;\t|"
_SYNONYMS = {"patient_id": "patient", "patientid": "patient"}
_PLACEHOLDERS = {"", "-", "?", "na", "n/a", "nan", "none", "null", "unknown"}
_FORMULA_ERRORS = {"#n/a", "#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!", "#spill!", "#calc!"}
_UNCALCULATED = "\0"  # stands for a formula that has no result; no cell of a workbook can contain it
_CASE_DATA = re.compile(r"^\d+$|\d{3}|\.(dcm|nii|gz|png|jpe?g)$", re.IGNORECASE)  # not a column's title

_Row = tuple[int, list[str]]  # a line's number, and its cells


class CsvError(Exception):
    """The file is unreadable, or has errors."""


class _Table(NamedTuple):
    header_line: int
    titles: list[str]
    known_titles: int  # how many of them name a column that the caller reads
    rows: Iterable[_Row] = ()


def read_rows(
    csv_path: Path,
    example_header: str,
    known_columns: Collection[str],
    check_header: Callable[[Collection[str]], None],
    add_row: Callable[[int, Mapping[str, str]], None],
    titles_by_column: Mapping[str, str] | None = None,
) -> None:
    """Pass each row's line and cells to `add_row`. Raise what it and `check_header` raise, with the lines.

    `titles_by_column` gives the file's own title for any column that it names differently.
    """
    chosen = {column_name(name): title for name, title in (titles_by_column or {}).items()}
    table = _find_table(csv_path, {*known_columns, *map(column_name, chosen.values())})
    if len(table.titles) < 2:
        raise CsvError(f"{csv_path} has no header. Make its first line: {example_header}")
    try:
        check_header(indices := _column_indices(table.titles, chosen))
    except CsvError as error:
        found = ", ".join(map(repr, filter(None, table.titles)))
        raise CsvError(f"{csv_path}, line {table.header_line}: {error} Its columns are {found}.") from None
    header = list(map(column_name, table.titles))
    records = [(line, cells) for line, cells in table.rows if list(map(column_name, cells)) != header]
    errors = []
    for line, cells in records:
        try:
            _check_cells(cells, len(header), csv_path)
            add_row(line, {name: cells[at] if at < len(cells) else "" for name, at in indices.items()})
        except CsvError as error:
            errors.append(f"{csv_path}, line {line}: {error}")
    if len(errors) > MAX_LINES_REPORTED:
        errors[MAX_LINES_REPORTED:] = [f"More rows with errors: {len(errors) - MAX_LINES_REPORTED}."]
    if errors or not records:
        raise CsvError("\n".join(errors) or f"{csv_path} has no cases. Add a row for each one.")


def column_name(title: str) -> str:
    """Normalise a column title: "Scan date" becomes scan_date."""
    return _SYNONYMS.get(_folded(title), _folded(title))


def normalize(text: str) -> str:
    """Replace no-break spaces, full-width digits and combining accents with their ordinary forms."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def is_placeholder(cell: str) -> bool:
    return cell.casefold() in _PLACEHOLDERS | _FORMULA_ERRORS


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


def _folded(title: str) -> str:
    return re.sub(r"[\s_-]+", "_", normalize(title).casefold())


def _find_table(path: Path, known_columns: set[str]) -> _Table:
    """Choose the sheet, or the separator, that gives the likeliest header."""
    try:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            tables = {name: _below_header(rows, known_columns) for name, rows in _read_sheets(path).items()}
            if len(sheets := [repr(name) for name, each in tables.items() if each.known_titles > 1]) > 1:
                raise CsvError(f"{path} has cases in the sheets {', '.join(sheets)}. Hide all but one.")
        else:
            text, tables = path.read_text(encoding="utf-8-sig"), {}
            for separator in _SEPARATORS:
                tables[separator] = _below_header(_read_csv(text, separator, path), known_columns)
                if tables[separator].known_titles > 1:
                    break
    except OSError as error:
        raise CsvError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise CsvError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.') from None
    return max(tables.values(), key=_header_rank, default=_Table(0, [], 0))


def _below_header(rows: Iterable[_Row], known_columns: set[str]) -> _Table:
    """The header is the first row with two known titles. Failing that, find the likeliest, for the error."""
    filled = ((line, cells) for line, cells in rows if any(cells))
    best = _Table(0, [], 0)
    for line, cells in islice(filled, MAX_LINES_ABOVE_HEADER):
        table = _Table(line, cells, len(known_columns.intersection(map(column_name, cells))))
        if table.known_titles > 1:
            return table._replace(rows=filled)
        if not any(map(_CASE_DATA.search, cells)):
            best = max(best, table, key=_header_rank)
    return best


def _header_rank(table: _Table) -> tuple[int, int]:
    return table.known_titles, sum(map(bool, table.titles))


def _column_indices(titles: Sequence[str], chosen: Mapping[str, str]) -> dict[str, int]:
    """A chosen title takes the place of any other column of that name."""
    folded, indices = list(map(_folded, titles)), dict[str, int]()
    for name, title in chosen.items():
        if (count := folded.count(_folded(title))) != 1:
            raise CsvError(
                f"{name} is to be read from {title!r}, and {count or 'no'} columns have that title."
            )
        indices[name] = folded.index(_folded(title))
    taken = set(indices.values())
    for index, name in enumerate(map(column_name, titles)):
        if name and name not in chosen and index not in taken and indices.setdefault(name, index) != index:
            raise CsvError(f"two columns are named {name!r}. Rename or remove one.")
    return indices


def _check_cells(cells: Sequence[str], column_count: int, path: Path) -> None:
    if _UNCALCULATED in cells:
        raise CsvError("a formula has not been calculated. Recalculate the workbook, and save it.")
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return
    if any(cells[column_count:]):
        raise CsvError(
            f"it has {len(cells)} cells, and the header {column_count}. "
            "Name each column, and put double quotes enclosing a value that contains the separator."
        )
    # The rows that follow an unclosed quote have separators, unlike a note of several lines.
    later_lines = (line for cell in cells for line in cell.splitlines()[1:])
    if any(line.count(mark) >= column_count - 1 for line in later_lines for mark in _SEPARATORS):
        raise CsvError("a quoted cell continues over the rows below. Close its quote.")


def _read_csv(text: str, separator: str, csv_path: Path) -> Iterator[_Row]:
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield line, [unescape_csv_cell(cell.strip()) for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise CsvError(f"{csv_path}, line {line}: {error}. Look for an unclosed quote.") from error


def _read_sheets(path: Path) -> dict[str, list[_Row]]:
    """Return the rows of each sheet that is not hidden."""
    from openpyxl import load_workbook  # slow to import

    try:
        with ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > MAX_WORKBOOK_MB * 2**20:
                raise CsvError(f"{path} is over {MAX_WORKBOOK_MB} MB when unpacked. Save its cases as CSV.")
            # A program that cannot calculate formulas sets this, and may store 0 as the result of each.
            is_calculated = not re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
        with (
            warnings.catch_warnings(action="ignore"),  # of features that would be lost on saving
            closing(load_workbook(path, read_only=True, data_only=is_calculated)) as workbook,
        ):
            visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            for sheet in visible:
                sheet.reset_dimensions()  # some programs state too few rows
            return {s.title: list(enumerate(([*map(_cell_text, r)] for r in s.rows), 1)) for s in visible}
    except (CsvError, OSError):
        raise
    except Exception as error:  # openpyxl passes on whatever its ZIP and XML parsers raise
        raise CsvError(f"{path} is damaged, has a password, or is not an .xlsx workbook.") from error


def _cell_text(cell: Any) -> str:
    """Return a cell as a spreadsheet shows it, but with all of a number's digits, and a date in ISO form."""
    if cell.data_type == "f":
        return _UNCALCULATED
    if type(cell.value) in (int, float):
        # Excel keeps 15 digits, so a longer ID takes the form that `parse_patient` refuses.
        digits = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return f"{cell.value:.15G}".zfill(digits)
    text = "" if cell.value is None else str(cell.value)
    return text.removesuffix(" 00:00:00").replace("_x000D_", "").strip()  # the latter is a carriage return
