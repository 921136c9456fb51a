"""result.json and results.csv: every study of a run in one file each."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from analyzers.output import as_csv, write_whole
from node.cohort.records import Entry, Record, as_json

_LEADING = ("patient_id", "study", "analyzer", "status", "region")
_TRAILING = ("reason", "warnings", "notes", "lifted_limits", "parameters")


def write_tables(out: Path, records: Sequence[Record], unreadable: Mapping[Path, str]) -> None:
    whole = {
        "results": [result for record in records for result in record.results],
        "not_analysed": [
            {"study": record.study, "patient_id": record.patient_id, "reason": record.reason}
            for record in records
            if not record.results
        ],
        "unreadable_files": {str(path): why for path, why in unreadable.items()},
    }
    write_whole(out / "result.json", as_json(whole))
    write_whole(out / "results.csv", _table([row for record in records for row in _rows(record)]))


def _rows(record: Record) -> Iterator[Entry]:
    """A row for each region of each result, and one for whatever has no regions."""
    study = {"patient_id": record.patient_id, "study": record.study}
    if not record.results:
        yield study | {"status": "not analysed", "reason": record.reason}
    for result in record.shown_results:
        remarks = {key: " ".join(result[key]) for key in ("warnings", "notes", "lifted_limits")}
        remarks["parameters"] = "; ".join(result.get("parameters", ()))
        shared = study | {key: result[key] for key in ("analyzer", "status", "reason")} | remarks
        for cells in region_rows(result["measurements"], result["scores"]):
            yield shared | cells | result["quality"] | result["inputs"]


def region_rows(measurements: Mapping[str, Entry], scores: Sequence[Entry]) -> Iterator[Entry]:
    """A score is of the whole, which is the first region."""
    for place, (region, values) in enumerate(measurements.items() or [("", Entry())]):
        yield {"region": region} | values | _score_cells(scores if place == 0 else [])


def _score_cells(scores: Sequence[Entry]) -> Entry:
    columns = ("score", "evidence", "finding", "model", "checksum")
    return {f"{score['task']}_{column}": score[column] for score in scores for column in columns}


def _table(rows: Sequence[Entry]) -> bytes:
    fullest_first = sorted(rows, key=len, reverse=True)
    middle = dict.fromkeys(key for row in fullest_first for key in row if key not in _LEADING + _TRAILING)
    return as_csv([*_LEADING, *middle, *_TRAILING], rows).encode(errors="backslashreplace")
