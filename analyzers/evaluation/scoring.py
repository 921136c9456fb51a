"""From labelled rows to scores, for patients whom the model has never seen."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from analyzers.models.folder import read_card
from analyzers.protocol import Options
from analyzers.training.labels import MOST_MISTAKES_NAMED, LabelsError, Row
from analyzers.training.roster import trained_on


@dataclass(frozen=True)
class Prediction:
    row: Row
    score: float | None  # None if the case was declined
    reason: str = ""  # why it was
    measurements: Mapping[str, float] = field(default_factory=dict)


def refuse_seen_patients(folder: Path, rows: Sequence[Row]) -> None:
    if seen := trained_on(folder, rows):
        raise LabelsError(
            f"{read_card(folder).name} was trained on {len({row.patient for row in seen})} of these "
            "patients, known by their IDs or their files, so its figures would be too good. "
            f"Remove {lines_of(seen)}, or use the test patients that `train` set aside."
        )


def predictions(folder: Path, rows: Sequence[Row], options: Options, cache: Path) -> Iterator[Prediction]:
    """Score each row as the node would. Preprocessed cases are kept in `cache`."""
    from analyzers.models.inference import load_model  # torch is slow to import
    from analyzers.training.cache import Declined, cached_samples

    refuse_seen_patients(folder, rows)
    model, first_with = load_model(folder, options.device), dict[Path, Row]()
    for case in cached_samples(rows, model.card.input, options, cache):
        if isinstance(case, Declined):
            yield Prediction(case.row, None, case.reason)
        elif (first := first_with.setdefault(case.file, case.row)) is not case.row:
            raise LabelsError(f"Line {case.row.line} is a copy of the images on line {first.line}. Keep one.")
        else:
            yield Prediction(case.row, float(model.predict(case.load()[None])[0]), "", case.measurements)


def lines_of(rows: Sequence[Row]) -> str:
    named = ", ".join(str(row.line) for row in rows[:MOST_MISTAKES_NAMED])
    more = len(rows) - MOST_MISTAKES_NAMED
    return f"line{'s' * (len(rows) > 1)} {named}" + f" and {more} more" * (more > 0)
