"""The tables of an output folder: result.json, results.csv and studies.csv. They are made from records."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

from analyzers.dicom.facts import StudyFacts
from analyzers.output import JsonObject, as_csv, as_json, region_rows, unescape_csv_cell, write_atomically
from analyzers.results import Acquisition
from parenchyma.output_folder import NOT_ANALYSED, UNREADABLE, StudyRecord

_ACQUISITION = [each.name for each in fields(Acquisition)]
_FACTS = (
    *(each.name for each in fields(StudyFacts)), "source_path",
    *_ACQUISITION, *(f"expiration_{name}" for name in _ACQUISITION), "release",
)  # fmt: skip
_FIRST_COLUMNS = ("patient_id", "study", "analyzer", "status", "region")
_LAST_COLUMNS = ("reason", "warnings", "notes", "lifted_limits", "parameters", *_FACTS)
STUDY_COLUMNS = ("patient_id", "study", "outcome", "analyzer", "reason", "fallback_reason", *_FACTS, "folder")


@dataclass(frozen=True)
class Tables:
    records: Sequence[StudyRecord]
    unreadable_files: Mapping[Path, str] = field(default_factory=dict)
    unreadable_scans: Mapping[Path, str] = field(default_factory=dict)  # see `FoundStudies`
    unfinished: int = 0  # the studies that have no record yet

    @property
    def not_analysed(self) -> list[JsonObject]:
        empty = (record for record in self.records if not record.results)
        return [{"study": each.study, "patient_id": each.patient_id, "reason": each.reason} for each in empty]

    @property
    def outcomes(self) -> dict[str, int]:
        outcomes = [record.outcome for record in self.records] + [UNREADABLE] * len(self.unreadable_scans)
        return dict(Counter(outcomes))

    def results(self) -> tuple[list[str], list[JsonObject]]:
        """Return the columns and the rows of results.csv.

        Between the first and last columns come the measurements, scores, quality figures and inputs that any
        result has, in the order of the fullest rows. Those that only a follow-up has come after the others.
        """
        rows = [row for record in self.records for row in _result_rows(record)]
        fullest_first = sorted(rows, key=lambda row: ("prior" in row, -len(row)))
        keys = dict.fromkeys(key for row in fullest_first for key in row)
        middle = (key for key in keys if key not in _FIRST_COLUMNS + _LAST_COLUMNS)
        return [*_FIRST_COLUMNS, *middle, *_LAST_COLUMNS], rows

    def studies(self) -> list[JsonObject]:
        """Return the rows of studies.csv."""
        unreadable = [
            {"outcome": UNREADABLE, "reason": why, "source_path": str(path.absolute())}
            for path, why in sorted(self.unreadable_scans.items())
        ]
        return with_columns(STUDY_COLUMNS, [*map(_study_row, self.records), *unreadable])

    def write(self, out: Path) -> None:
        contents = {
            "results": [result for record in self.records for result in record.results],
            "not_analysed": self.not_analysed,
            "unreadable_files": {str(path): why for path, why in self.unreadable_files.items()},
            "unfinished_studies": self.unfinished,
        }
        write_atomically(out / "results.csv", _encode(as_csv(*self.results())))
        write_atomically(out / "studies.csv", _encode(as_csv(STUDY_COLUMNS, self.studies())))
        write_atomically(out / "result.json", as_json(contents))


def append_rows(out: Path, record: StudyRecord) -> bool:
    """Add a study to both CSV files. Return False if they must be written anew, as for a new column."""
    for name, rows in (("results.csv", list(_result_rows(record))), ("studies.csv", [_study_row(record)])):
        with (out / name).open("a+b") as file:
            file.seek(0)
            header = next(csv.reader([file.readline().decode(errors="replace")]))
            columns = list(map(unescape_csv_cell, header))
            if {key for row in rows for key in row}.difference(columns):
                return False
            file.write(_encode(as_csv(columns, rows, with_header=False)))
    return True


def with_columns(columns: Sequence[str], rows: Iterable[JsonObject]) -> list[JsonObject]:
    return [{column: row.get(column) for column in columns} for row in rows]


def _result_rows(record: StudyRecord) -> Iterator[JsonObject]:
    """Yield a row for each region of each result, or one row if there are no regions or no results."""
    if not record.results:
        yield _facts(record, {}) | {"status": NOT_ANALYSED, "reason": record.reason}
    for result in record.shown_results:
        remarks = {key: " ".join(result[key]) for key in ("warnings", "notes", "lifted_limits")}
        remarks["parameters"] = "; ".join(result.get("parameters", ()))
        shared = _facts(record, result) | {key: result[key] for key in ("analyzer", "status", "reason")}
        change = {key: result[key] for key in ("prior", "changed") if result.get(key) is not None}
        for cells in region_rows(result["measurements"], result["scores"]):
            yield shared | remarks | change | cells | result["quality"] | result["inputs"]


def _study_row(record: StudyRecord) -> JsonObject:
    """The result that decides a study's outcome gives its analyzer, its reason and its scanner."""
    shown, outcome = record.shown_results, record.outcome
    result = next((each for each in shown if each["status"] == outcome), {"reason": record.reason})
    declines = [each["reason"] for each in record.results if each not in shown]
    return _facts(record, result) | {
        "outcome": outcome,
        "analyzer": result.get("analyzer"),
        "reason": result["reason"],
        "fallback_reason": " ".join(each for each in dict.fromkeys(declines) if each != result["reason"]),
        "folder": record.folder,
    }


def _facts(record: StudyRecord, result: JsonObject) -> JsonObject:
    cells = {"patient_id": record.patient_id, "study": record.study} | record.facts
    scans = result.get("acquisitions", {})
    expiration = {f"expiration_{name}": value for name, value in scans.get("expiration", {}).items()}
    return cells | next(iter(scans.values()), {}) | expiration


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a path need not be valid Unicode
