"""Output for people: atomic files, CSV that a spreadsheet will not run as formulas, and counts in words."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

JsonObject = dict[str, Any]

DECIMALS = 4  # of measurements in JSON and CSV
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_SCORE_COLUMNS = ("score", "evidence", "finding", "model", "checksum")


def write_atomically(path: Path, content: bytes) -> None:
    """If the process is stopped, the path has either the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def as_json(value: object) -> bytes:
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def region_rows(measurements: Mapping[str, JsonObject], scores: Sequence[JsonObject]) -> Iterator[JsonObject]:
    """Yield a result's CSV cells for each region. Scores go in the first row, which is the whole lung's."""
    score_cells = {f"{score['task']}_{key}": score[key] for score in scores for key in _SCORE_COLUMNS}
    for index, (region, values) in enumerate(measurements.items() or [("", JsonObject())]):
        yield {"region": region} | values | (score_cells if index == 0 else {})


def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]], *, with_header: bool = True) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    if with_header:
        writer.writerow({column: _escape_cell(column) for column in columns})
    writer.writerows({column: _escape_cell(cell) for column, cell in row.items()} for row in rows)
    return text.getvalue()


def unescape_csv_cell(cell: str) -> str:
    """Remove the apostrophe that `as_csv` puts before text that looks like a formula."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_STARTS_A_FORMULA) else cell


def _escape_cell(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_STARTS_A_FORMULA) else cell


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a phrase such as "1 image" or "1,200 images"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
