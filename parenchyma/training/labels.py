"""Reads and writes the CSV files of labelled cases. Error messages name lines, never patients."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from analyzers.output import as_csv, unescape_csv_cell, write_atomically

PAIR_COLUMNS = ("inspiration", "expiration")
MAX_LINES_REPORTED = 10
MAX_LINES_ABOVE_HEADER = 20

_SEPARATORS = ",;\t|"
_STANDARD_COLUMNS = {"path", *PAIR_COLUMNS, "patient", "label"}
_SYNONYMS = {"patient_id": "patient", "patientid": "patient"}
# Spreadsheets translate TRUE and FALSE into the user's language.
_TRUE_WORDS = {"true", "yes", "y", "positive", "wahr", "vrai", "verdadero", "vero", "waar"}
_FALSE_WORDS = {"false", "no", "n", "negative", "falsch", "faux", "falso", "onwaar"}
_PLACEHOLDERS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "#ref!", "#value!"}


class LabelsError(Exception):
    """The labels file is unreadable, has errors, or does not suit the command."""


@dataclass(frozen=True)
class LabelledCase:
    """One row of a labels file."""

    line: int
    paths: tuple[Path, ...]  # absolute: one file or folder, or an inspiration and an expiration
    patient: str  # the first spelling of this ID in the file
    label: bool
    extra: Mapping[str, str] = field(default_factory=dict)  # the other columns, by `column_name`


def read_labels(csv_path: Path | str) -> list[LabelledCase]:
    """Return the cases, or raise `LabelsError` with each bad row's line, value and fix."""
    csv_path = Path(csv_path)
    header, records = _read_table(csv_path)
    parser, errors = _RowParser(csv_path.absolute().parent, header), []
    for line, cells in records:
        try:
            parser.add(line, cells)
        except LabelsError as error:
            errors.append(f"{csv_path}, line {line}: {error}")
    if len(errors) > MAX_LINES_REPORTED:
        errors[MAX_LINES_REPORTED:] = [f"More rows with errors: {len(errors) - MAX_LINES_REPORTED}."]
    if errors or not parser.rows:
        raise LabelsError("\n".join(errors) or f"{csv_path} has no cases. Add a row for each one.")
    return parser.rows


def describe_lines(rows: Sequence[LabelledCase]) -> str:
    """Return, for example, "lines 3, 5"."""
    numbers = ", ".join(str(row.line) for row in rows[:MAX_LINES_REPORTED])
    more = len(rows) - MAX_LINES_REPORTED
    return f"line{'s' * (len(rows) > 1)} {numbers}" + f" and {more} more" * (more > 0)


def column_name(title: str) -> str:
    """Normalise a column title: "Scan date" becomes scan_date."""
    name = re.sub(r"[\s_-]+", "_", _normalize(title).casefold())
    return _SYNONYMS.get(name, name)


def patient_key(patient: str) -> str:
    """Normalise an ID so that a spreadsheet's changes do not matter: P7 equals p7, and 007 equals 7.0."""
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", _normalize(patient))
    return number[1] if number else _normalize(patient).casefold()


def _normalize(text: str) -> str:
    """Replace no-break spaces, full-width digits and combining accents with their ordinary forms."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def _read_table(csv_path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header and the rows under it, using the first separator that yields a header."""
    text = _read_text(csv_path)
    for separator in _SEPARATORS:
        records = _read_records(text, separator, csv_path)
        for line, cells in islice(records, MAX_LINES_ABOVE_HEADER):
            header = list(map(column_name, cells))
            if len(_STANDARD_COLUMNS.intersection(header)) >= 2:
                _check_header(header, f"{csv_path}, line {line}")
                return header, [row for row in records if list(map(column_name, row[1])) != header]
    raise LabelsError(f"{csv_path} has no header. Make its first line: path,patient,label")


def _read_text(csv_path: Path) -> str:
    try:
        return csv_path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LabelsError(f"{csv_path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise LabelsError(f'{csv_path} is not UTF-8 text. Save it as "CSV UTF-8".') from None


def _read_records(text: str, separator: str, csv_path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with the line that it starts on."""
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(stripped := [unescape_csv_cell(cell.strip()) for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise LabelsError(f"{csv_path}, line {line}: {error}. Look for an unclosed quote.") from error


def _check_header(header: Sequence[str], where: str) -> None:
    is_pair = any(name in header for name in PAIR_COLUMNS) and "path" not in header
    for name in (*(PAIR_COLUMNS if is_pair else ["path"]), "patient", "label"):
        if name not in header:
            raise LabelsError(
                f"{where}: the header has no column {name}. It needs path (or inspiration and expiration), "
                f"patient and label, and has {', '.join(map(repr, header))}."
            )
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise LabelsError(f"{where}: two columns are named {twice[0]!r}. Rename or remove one.")


@dataclass
class _RowParser:
    """Parses rows one at a time, and checks each against the earlier ones."""

    folder: Path
    header: Sequence[str]
    rows: list[LabelledCase] = field(default_factory=list)
    spellings: dict[str, str] = field(default_factory=dict)
    listed: dict[Path, LabelledCase] = field(default_factory=dict)
    parents_of_listed: dict[Path, LabelledCase] = field(default_factory=dict)

    def add(self, line: int, cells: Sequence[str]) -> None:
        named = self._by_column(cells)
        typed = _path_cells(named)
        named = {name: _normalize(value) for name, value in named.items()}
        extra = {name: value for name, value in named.items() if name and name not in _STANDARD_COLUMNS}
        paths = tuple(map(self._resolve, typed))
        row = LabelledCase(line, paths, _parse_patient(named["patient"]), _parse_label(named["label"]), extra)
        row = replace(row, patient=self.spellings.setdefault(patient_key(row.patient), row.patient))
        for text, path in zip(typed, paths, strict=True):
            self._register(text, path, row)
        self.rows.append(row)

    def _by_column(self, cells: Sequence[str]) -> dict[str, str]:
        if any(cells[len(self.header) :]):
            raise LabelsError(
                f"it has {len(cells)} cells, and the header {len(self.header)}. "
                "Name each column, and put double quotes enclosing a value that contains the separator."
            )
        named = dict.fromkeys(self.header, "") | dict(zip(self.header, cells, strict=False))
        if any(self._contains_rows(cell) for cell in cells):
            raise LabelsError("a quoted cell continues over the rows below. Close its quote.")
        return named

    def _contains_rows(self, cell: str) -> bool:
        """Distinguish rows that follow an unclosed quote from a legitimate multi-line note."""
        later = cell.splitlines()[1:]
        return any(line.count(mark) >= len(self.header) - 1 for line in later for mark in _SEPARATORS)

    def _resolve(self, typed: str) -> Path:
        text = os.path.expanduser(typed.replace("\\", "/"))  # noqa: PTH111  (never raises)
        # macOS stores an accented letter in a file name as two characters.
        for spelling in (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)):
            if os.path.exists(self.folder / spelling):  # noqa: PTH110  (never raises)
                return (self.folder / spelling).resolve()
        raise LabelsError(f"there is no file or folder {typed!r}. Give a path relative to {self.folder}.")

    def _register(self, typed: str, path: Path, row: LabelledCase) -> None:
        """Refuse a path that equals, contains or lies inside an earlier one: its images would count twice."""
        enclosing = (self.listed[parent] for parent in path.parents if parent in self.listed)
        if earlier := self.listed.get(path) or self.parents_of_listed.get(path) or next(enclosing, None):
            raise LabelsError(_describe_overlap(typed, row, earlier, is_same=path in self.listed))
        self.listed[path] = row
        self.parents_of_listed.update(dict.fromkeys(path.parents, row))


def _describe_overlap(typed: str, row: LabelledCase, earlier: LabelledCase, *, is_same: bool) -> str:
    if earlier is row:
        return f"{typed!r} is in both phases. Give each its own path, or their folder in a column path."
    clash = "is already listed on" if is_same else "shares files with the path on"
    if earlier.patient != row.patient:
        return f"{typed!r} {clash} line {earlier.line}, under another patient. Correct one of the two."
    return f"{typed!r} {clash} line {earlier.line}. Keep one of the two."


def _path_cells(named: Mapping[str, str]) -> list[str]:
    is_pair = all(name in named for name in PAIR_COLUMNS)
    if is_pair and named.get("path") and any(named[name] for name in PAIR_COLUMNS):
        raise LabelsError("it has both a path and a phase. Give a path, or an inspiration and an expiration.")
    columns = PAIR_COLUMNS if is_pair and not named.get("path") else ("path",)
    if empty := [name for name in columns if not named[name]]:
        raise LabelsError(f"{empty[0]} is empty. Give a file or a folder, or remove the row.")
    return [named[name] for name in columns]


def _parse_patient(typed: str) -> str:
    if typed.casefold() in _PLACEHOLDERS:
        raise LabelsError(f"patient is {typed!r}. Give an ID that all of this patient's rows share.")
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+", typed, re.IGNORECASE):
        raise LabelsError(
            "patient is a number that a spreadsheet has rounded, like 1.23E+11. "
            "Format the column as text, and enter the IDs again."
        )
    return typed


def _parse_label(typed: str) -> bool:
    if number := re.fullmatch(r"([01])([.,]0{1,2})?", typed):
        return number[1] == "1"
    if typed.casefold() not in _TRUE_WORDS | _FALSE_WORDS:
        raise LabelsError(f"label is {typed!r}. Write 1 if the finding is present and 0 if it is not.")
    return typed.casefold() in _TRUE_WORDS


def write_cases(path: Path, cases: Sequence[tuple[LabelledCase, Mapping[str, object]]]) -> None:
    """Write cases with added columns, in a form that `read_labels` reads. With no cases, remove the file."""
    if not cases:
        path.unlink(missing_ok=True)
        return
    records = [{**_to_cells(row), **added} for row, added in cases]
    columns = list(dict.fromkeys(name for record in records for name in record))
    write_atomically(path, as_csv(columns, records).encode("utf-8-sig"))


def _to_cells(row: LabelledCase) -> dict[str, object]:
    columns = PAIR_COLUMNS if len(row.paths) == 2 else ("path",)
    paths = dict(zip(columns, row.paths, strict=True))
    return {**paths, "patient": row.patient, "label": int(row.label), **row.extra}
