"""The CSV of labelled cases that `train` and `evaluate` read. Messages name lines, never patients."""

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
MOST_MISTAKES_NAMED = 10
MOST_LINES_ABOVE_HEADER = 20

_SEPARATORS = ",;\t|"
_OWN_COLUMNS = {"path", *PAIR_COLUMNS, "patient", "label"}
_SYNONYMS = {"patient_id": "patient", "patientid": "patient"}
# A spreadsheet writes TRUE and FALSE in its user's language.
_PRESENT = {"true", "yes", "y", "positive", "wahr", "vrai", "verdadero", "vero", "waar"}
_ABSENT = {"false", "no", "n", "negative", "falsch", "faux", "falso", "onwaar"}
_PLACEHOLDERS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "#ref!", "#value!"}


class LabelsError(Exception):
    """The labels cannot be used as they are."""


@dataclass(frozen=True)
class LabelledCase:
    line: int
    paths: tuple[Path, ...]  # absolute: one file or folder, or an inspiration and an expiration
    patient: str  # spelled one way throughout the file
    label: bool
    extra: Mapping[str, str] = field(default_factory=dict)  # the further columns, by `column_name`


def read_labels(csv_path: Path | str) -> list[LabelledCase]:
    """Return the cases, or raise `LabelsError` with each bad row's line, value and fix."""
    csv_path = Path(csv_path)
    header, records = _table(csv_path)
    cases, mistakes = _Cases(csv_path.absolute().parent, header), []
    for line, cells in records:
        try:
            cases.add(line, cells)
        except LabelsError as mistake:
            mistakes.append(f"{csv_path}, line {line}: {mistake}")
    if len(mistakes) > MOST_MISTAKES_NAMED:
        mistakes[MOST_MISTAKES_NAMED:] = [f"Further bad rows: {len(mistakes) - MOST_MISTAKES_NAMED}."]
    if mistakes or not cases.rows:
        raise LabelsError("\n".join(mistakes) or f"{csv_path} has no cases under its header. Add a row each.")
    return cases.rows


def column_name(title: str) -> str:
    """Return the name that a column goes by, however its title was typed: "Scan date" is scan_date."""
    name = re.sub(r"[\s_-]+", "_", _plain(title).casefold())
    return _SYNONYMS.get(name, name)


def patient_key(patient: str) -> str:
    """Return what is left of an ID after a spreadsheet's changes: P7 is p7, and 007 is 7 and 7.0."""
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", _plain(patient))
    return number[1] if number else _plain(patient).casefold()


def _plain(text: str) -> str:
    """Return a text as it looks: no-break spaces, wide digits and loose accents become ordinary ones."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def _table(csv_path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header and the rows under it. The right separator is the one that shows a header."""
    text = _text(csv_path)
    for separator in _SEPARATORS:
        records = _records(text, separator, csv_path)
        for line, cells in islice(records, MOST_LINES_ABOVE_HEADER):
            header = list(map(column_name, cells))
            if len(_OWN_COLUMNS.intersection(header)) >= 2:
                _check_header(header, f"{csv_path}, line {line}")
                return header, [row for row in records if list(map(column_name, row[1])) != header]
    raise LabelsError(f"{csv_path} has no header. Make its first line: path,patient,label")


def _text(csv_path: Path) -> str:
    try:
        return csv_path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LabelsError(f"{csv_path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise LabelsError(f'{csv_path} is not UTF-8 text. Save it as "CSV UTF-8".') from None


def _records(text: str, separator: str, csv_path: Path) -> Iterator[tuple[int, list[str]]]:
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
class _Cases:
    folder: Path
    header: Sequence[str]
    rows: list[LabelledCase] = field(default_factory=list)
    spellings: dict[str, str] = field(default_factory=dict)
    listed: dict[Path, LabelledCase] = field(default_factory=dict)
    above_listed: dict[Path, LabelledCase] = field(default_factory=dict)

    def add(self, line: int, cells: Sequence[str]) -> None:
        named = self._named(cells)
        typed = _typed_paths(named)
        named = {name: _plain(value) for name, value in named.items()}
        extra = {name: value for name, value in named.items() if name and name not in _OWN_COLUMNS}
        paths = tuple(map(self._existing, typed))
        row = LabelledCase(line, paths, _patient(named["patient"]), _label(named["label"]), extra)
        row = replace(row, patient=self.spellings.setdefault(patient_key(row.patient), row.patient))
        for text, path in zip(typed, paths, strict=True):
            self._claim(text, path, row)
        self.rows.append(row)

    def _named(self, cells: Sequence[str]) -> dict[str, str]:
        if any(cells[len(self.header) :]):
            raise LabelsError(
                f"it has {len(cells)} cells, and the header {len(self.header)}. "
                "Name each column, and put double quotes around a value that holds the separator."
            )
        named = dict.fromkeys(self.header, "") | dict(zip(self.header, cells, strict=False))
        if any(self._holds_a_row(cell) for cell in cells):
            raise LabelsError("a quoted cell runs on over the rows below. Close its quote.")
        return named

    def _holds_a_row(self, cell: str) -> bool:
        """Tell the rows that an unclosed quote has swallowed from a note of several lines."""
        later = cell.splitlines()[1:]
        return any(line.count(mark) >= len(self.header) - 1 for line in later for mark in _SEPARATORS)

    def _existing(self, typed: str) -> Path:
        text = os.path.expanduser(typed.replace("\\", "/"))  # noqa: PTH111  (never raises)
        # A Mac spells an accented letter in a file's name as two characters.
        for spelling in (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)):
            if os.path.exists(self.folder / spelling):  # noqa: PTH110  (never raises)
                return (self.folder / spelling).resolve()
        raise LabelsError(f"there is no file or folder {typed!r}. Give its path from {self.folder}.")

    def _claim(self, typed: str, path: Path, row: LabelledCase) -> None:
        """Refuse what would count twice: a path listed before, or one inside or around such a path."""
        around = (self.listed[parent] for parent in path.parents if parent in self.listed)
        if earlier := self.listed.get(path) or self.above_listed.get(path) or next(around, None):
            raise LabelsError(_repeat(typed, row, earlier, is_same=path in self.listed))
        self.listed[path] = row
        self.above_listed.update(dict.fromkeys(path.parents, row))


def _repeat(typed: str, row: LabelledCase, earlier: LabelledCase, *, is_same: bool) -> str:
    if earlier is row:
        return f"{typed!r} is in both phases. Give each its own path, or their folder in a column path."
    clash = "is already listed on" if is_same else "shares files with the path on"
    if earlier.patient != row.patient:
        return f"{typed!r} {clash} line {earlier.line}, under another patient. Correct one of the two."
    return f"{typed!r} {clash} line {earlier.line}. Keep one of the two."


def _typed_paths(named: Mapping[str, str]) -> list[str]:
    is_pair = all(name in named for name in PAIR_COLUMNS)
    if is_pair and named.get("path") and any(named[name] for name in PAIR_COLUMNS):
        raise LabelsError("it has both a path and a phase. Give a path, or an inspiration and an expiration.")
    columns = PAIR_COLUMNS if is_pair and not named.get("path") else ("path",)
    if empty := [name for name in columns if not named[name]]:
        raise LabelsError(f"{empty[0]} is empty. Give a file or a folder, or remove the row.")
    return [named[name] for name in columns]


def _patient(typed: str) -> str:
    if typed.casefold() in _PLACEHOLDERS:
        raise LabelsError(f"patient is {typed!r}. Give an ID that all of this patient's rows share.")
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+", typed, re.IGNORECASE):
        raise LabelsError(
            "patient is a number that a spreadsheet has rounded, like 1.23E+11. "
            "Format the column as text, and enter the IDs again."
        )
    return typed


def _label(typed: str) -> bool:
    if number := re.fullmatch(r"([01])([.,]0{1,2})?", typed):
        return number[1] == "1"
    if typed.casefold() not in _PRESENT | _ABSENT:
        raise LabelsError(f"label is {typed!r}. Write 1 if the finding is present and 0 if it is not.")
    return typed.casefold() in _PRESENT


# MERGED: The CSV files that a training leaves. They name patients, so they lie beside the model and not in it.  # noqa: E501


def write_cases(path: Path, cases: Sequence[tuple[LabelledCase, Mapping[str, object]]]) -> None:
    """Write rows as `read_labels` takes them, each with further columns. No rows leave no file."""
    if not cases:
        path.unlink(missing_ok=True)
        return
    records = [{**_cells(row), **further} for row, further in cases]
    columns = list(dict.fromkeys(name for record in records for name in record))
    write_atomically(path, as_csv(columns, records).encode("utf-8-sig"))


def _cells(row: LabelledCase) -> dict[str, object]:
    columns = PAIR_COLUMNS if len(row.paths) == 2 else ("path",)
    paths = dict(zip(columns, row.paths, strict=True))
    return {**paths, "patient": row.patient, "label": int(row.label), **row.extra}
