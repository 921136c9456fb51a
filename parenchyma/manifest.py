"""A manifest: a table with a row for each study, which names its patient, its scans and its masks."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from analyzers.dicom.instances import Patient
from analyzers.dicom.paths import display_path
from analyzers.dicom.stacks import is_axial_ct
from analyzers.dicom.studies import Study, is_volume_file, open_one_study
from analyzers.errors import UnfitInputError
from analyzers.protocol import Options
from parenchyma.csv_input import (
    WORKBOOK_SUFFIXES,
    CsvError,
    is_placeholder,
    normalize,
    parse_path,
    parse_patient,
    read_rows,
)

log = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
EXAMPLE_HEADER = "id,inspiration,expiration"
_IDS, _DATES = ("id", "patient", "subject", "subject_id"), ("date", "study_date", "scan_date")
_SCANS = ("path", "inspiration", "expiration")
_MASKS = {"inspiration_mask": "inspiration", "expiration_mask": "expiration", "lobes": "lobes"}
_COLUMNS = (*_IDS, *_DATES, *_SCANS, *_MASKS)
_DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y")


@dataclass(frozen=True)
class ManifestRow:
    """Its files are not read until it is analysed, so a shard reads only the files of its own rows."""

    study: Study  # has the row's ID and date, and its first path in place of a UID
    scans: Mapping[str, Path]  # by column
    masks: Mapping[str, Path]  # as in `Options`

    @contextmanager
    def open(self, options: Options) -> Iterator[tuple[Study, Options]]:
        """Yield the row's study, and the options that name its phases and masks, or raise UnfitInputError."""
        if not self.scans.keys() - {"expiration"}:
            raise UnfitInputError("The manifest names no inspiration for this study.")
        for path in (*self.scans.values(), *self.masks.values()):
            if not os.path.exists(path):  # noqa: PTH110  (never raises)
                raise UnfitInputError(f"There is no file or folder {path}.")
        with closing(open_one_study(list(self.scans.values()))) as found:
            (study,) = found.studies
            uid = self.study.uid if study.volume_files else study.uid  # patients' files often share a name
            patient = replace(study.patient, id=self.study.patient.id, issuer="")  # the ID is the manifest's
            series = {role: _series_in(path, study) for role, path in self.scans.items() if role != "path"}
            yield (
                replace(study, uid=uid, patient=patient, date=self.study.date),
                replace(options, series=series if all(series.values()) else {}, masks=self.masks),
            )


def _series_in(path: Path, study: Study) -> str:
    """Name the series in a path, unless it has several. The phases are then found from the images."""
    inside = (each for each in study.instances if display_path(each.path).is_relative_to(path))
    uids = {each.series_uid for each in inside if is_axial_ct(each)}
    return str(path) if is_volume_file(path) else uids.pop() if len(uids) == 1 else ""


def read_manifest(csv_path: Path) -> list[ManifestRow]:
    """Raise `CsvError` for what is wrong in the file itself. A missing scan affects only its own row."""
    folder = csv_path.resolve().parent
    rows: dict[int, ManifestRow] = {}
    readings: dict[int, dict[str, str]] = {}
    lines: dict[str, int] = {}

    def add_row(line: int, cells: Mapping[str, str]) -> None:
        id_column = next(name for name in _IDS if name in cells)
        patient = Patient(parse_patient(normalize(cells[id_column]), id_column))
        given = {name: cell for name, cell in cells.items() if not is_placeholder(cell)}
        scans = {name: parse_path(given[name], folder) for name in _SCANS if name in given}
        if "path" in scans and len(scans) > 1:
            raise CsvError("it has both a path and a phase. Give one or the other.")
        for name, path in scans.items():
            if (real := os.path.realpath(path)) in lines:
                raise CsvError(f"{given[name]!r} is already listed on line {lines[real]}. List a scan once.")
            lines[real] = line
        uid = next((given[name].replace("\\", "/") for name in scans), f"line {line}")
        if date := next((given[name] for name in _DATES if name in given), ""):
            readings[line] = _readings(normalize(date))
        masks = {role: parse_path(given[name], folder) for name, role in _MASKS.items() if name in given}
        rows[line] = ManifestRow(Study(uid, patient, ()), scans, masks)

    read_rows(csv_path, EXAMPLE_HEADER, _COLUMNS, _check_header, add_row)
    dates = dict(_dates_by_line(readings, csv_path))
    return [replace(row, study=replace(row.study, date=dates.get(line, ""))) for line, row in rows.items()]


def _check_header(header: Collection[str]) -> None:
    ids = [name for name in _IDS if name in header]
    if len(ids) != 1 or not {"path", "inspiration"}.intersection(header):
        raise CsvError("the header needs one column id, for the patient, and a column inspiration or path.")
    if unused := [name for name in header if name not in _COLUMNS]:
        log.warning("The manifest's columns %s are not used.", ", ".join(map(repr, unused)))


def _readings(typed: str) -> dict[str, str]:
    """Return the date in ISO form, by each format that fits it."""
    readings = {}
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            date = datetime.strptime(re.sub(r"[ T]\d+:.*", "", typed), date_format).date()
            if 1900 <= date.year < 2200:  # 240331 is not in the year 2403
                readings[date_format] = date.isoformat()
    if not readings:
        raise CsvError(f"the date {typed!r} is not valid. Write it as YYYY-MM-DD.")
    return readings


def _dates_by_line(readings: Mapping[int, Mapping[str, str]], csv_path: Path) -> Iterator[tuple[int, str]]:
    """A spreadsheet saves all dates in one order, so 28/11/2023 in one row tells how to read 05/03/2024."""
    certain = {date_format for each in readings.values() if len(each) == 1 for date_format in each}
    for line, each in readings.items():
        dates = {date for date_format, date in each.items() if date_format in certain} or set(each.values())
        if len(dates) > 1:
            either = " or ".join(sorted(dates))
            raise CsvError(f"{csv_path}, line {line}: the date may be {either}. Write dates as YYYY-MM-DD.")
        yield line, dates.pop()
