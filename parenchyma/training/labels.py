"""Reads and writes the files of labelled cases. Error messages name lines, never patients."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from analyzers.output import as_csv, write_atomically
from parenchyma.csv_input import MAX_LINES_REPORTED, CsvError, normalize, parse_path, parse_patient, read_rows

PAIR_COLUMNS = ("inspiration", "expiration")

_STANDARD_COLUMNS = {"path", *PAIR_COLUMNS, "patient", "label"}
# Spreadsheets translate TRUE and FALSE into the user's language.
_TRUE_WORDS = {"true", "yes", "y", "positive", "wahr", "vrai", "verdadero", "vero", "waar"}
_FALSE_WORDS = {"false", "no", "n", "negative", "falsch", "faux", "falso", "onwaar"}


class LabelsError(CsvError):
    """The labels file is unreadable, has errors, or does not suit the command."""


@dataclass(frozen=True)
class LabelledCase:
    """One row of a labels file."""

    line: int
    paths: tuple[Path, ...]  # absolute: one file or folder, or an inspiration and an expiration
    patient: str  # the first spelling of this ID in the file
    label: bool
    extra: Mapping[str, str] = field(default_factory=dict)  # the other columns, by `column_name`


def read_labels(csv_path: Path | str, titles: Mapping[str, str] | None = None) -> list[LabelledCase]:
    """Return the cases, or raise `LabelsError` with each bad row's line, value and fix.

    `titles` has the file's own titles for columns, such as {"label": "ILD"}.
    """
    csv_path = Path(csv_path)
    parser = _RowParser(csv_path.absolute().parent)
    try:
        read_rows(csv_path, "path,patient,label", _STANDARD_COLUMNS, _check_header, parser.add, titles)
    except CsvError as error:
        raise LabelsError(str(error)) from error
    return parser.rows


def describe_lines(rows: Sequence[LabelledCase]) -> str:
    """Return, for example, "lines 3, 5"."""
    numbers = ", ".join(str(row.line) for row in rows[:MAX_LINES_REPORTED])
    more = len(rows) - MAX_LINES_REPORTED
    return f"line{'s' * (len(rows) > 1)} {numbers}" + f" and {more} more" * (more > 0)


def patient_key(patient: str) -> str:
    """Normalise an ID so that a spreadsheet's changes do not matter: P7 equals p7, and 007 equals 7.0."""
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", normalize(patient))
    return number[1] if number else normalize(patient).casefold()


def _check_header(header: Collection[str]) -> None:
    is_pair = any(name in header for name in PAIR_COLUMNS) and "path" not in header
    needed = (*(PAIR_COLUMNS if is_pair else ["path"]), "patient", "label")
    if missing := [name for name in needed if name not in header]:
        flags = " ".join(f"--column {name}=TITLE" for name in missing)
        raise LabelsError(f"the header has no column {' or '.join(missing)}. Name yours with {flags}.")


@dataclass
class _RowParser:
    """Parses rows one at a time, and checks each against the earlier ones."""

    folder: Path
    rows: list[LabelledCase] = field(default_factory=list)
    spellings: dict[str, str] = field(default_factory=dict)
    listed: dict[Path, LabelledCase] = field(default_factory=dict)
    parents_of_listed: dict[Path, LabelledCase] = field(default_factory=dict)

    def add(self, line: int, named: Mapping[str, str]) -> None:
        typed = _path_cells(named)
        named = {name: normalize(value) for name, value in named.items()}
        extra = {name: value for name, value in named.items() if name not in _STANDARD_COLUMNS}
        paths = tuple(map(self._resolve, typed))
        row = LabelledCase(line, paths, parse_patient(named["patient"]), _parse_label(named["label"]), extra)
        row = replace(row, patient=self.spellings.setdefault(patient_key(row.patient), row.patient))
        for text, path in zip(typed, paths, strict=True):
            self._register(text, path, row)
        self.rows.append(row)

    def _resolve(self, typed: str) -> Path:
        if os.path.exists(path := parse_path(typed, self.folder)):  # noqa: PTH110  (never raises)
            return path.resolve()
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
