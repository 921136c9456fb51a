"""The CSV files that a training leaves. They name patients, so they lie beside the model and not in it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from analyzers.output import as_csv, write_atomically
from analyzers.training.labels import PAIR_COLUMNS, Row


def write_cases(path: Path, cases: Sequence[tuple[Row, Mapping[str, object]]]) -> None:
    """Write rows as `read_labels` takes them, each with further columns. No rows leave no file."""
    if not cases:
        path.unlink(missing_ok=True)
        return
    records = [{**_cells(row), **further} for row, further in cases]
    columns = list(dict.fromkeys(name for record in records for name in record))
    write_atomically(path, as_csv(columns, records).encode("utf-8-sig"))


def _cells(row: Row) -> dict[str, object]:
    columns = PAIR_COLUMNS if len(row.paths) == 2 else ("path",)
    paths = dict(zip(columns, row.paths, strict=True))
    return {**paths, "patient": row.patient, "label": int(row.label), **row.extra}
