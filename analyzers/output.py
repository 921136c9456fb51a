"""Writing files that people open: never half of one, and with no text that a spreadsheet would run."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def write_atomically(path: Path, content: bytes) -> None:
    """Leave the old file or the new one, wherever the process is stopped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]], *, with_header: bool = True) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    if with_header:
        writer.writerow({column: _inert(column) for column in columns})
    writer.writerows({column: _inert(cell) for column, cell in row.items()} for row in rows)
    return text.getvalue()


def unescape_csv_cell(cell: str) -> str:
    """Take off the apostrophe that `as_csv` put on."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_STARTS_A_FORMULA) else cell


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_STARTS_A_FORMULA) else cell


DECIMALS = 4


JsonObject = dict[str, Any]


def _score_cells(scores: Sequence[JsonObject]) -> JsonObject:
    columns = ("score", "evidence", "finding", "model", "checksum")
    return {f"{score['task']}_{column}": score[column] for score in scores for column in columns}


def region_rows(measurements: Mapping[str, JsonObject], scores: Sequence[JsonObject]) -> Iterator[JsonObject]:
    """A score is of the whole, which is the first region."""
    for place, (region, values) in enumerate(measurements.items() or [("", JsonObject())]):
        yield {"region": region} | values | _score_cells(scores if place == 0 else [])
