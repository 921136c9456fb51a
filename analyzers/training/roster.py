"""Whom a model trained on, as keyed digests in a file beside its card.

Short patient IDs can be guessed from their digests, so the roster stays on site when a model is shared.
"""

import hmac
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import RootModel, ValidationError

from analyzers.models.card import Record
from analyzers.models.folder import ModelError, read_card
from analyzers.models.store import has_starters_weights
from analyzers.output import write_atomically
from analyzers.training.digests import content_digest
from analyzers.training.labels import Row, patient_key

ROSTER = "roster.json"


class Cohort(Record):
    """The cases of one training."""

    key: str
    patients: frozenset[str]
    files: frozenset[str]
    is_unknown: bool = False  # it stands for those of a model that came without its roster

    def holds(self, patient: str, contents: Iterable[str]) -> bool:
        return _keyed(self.key, patient_key(patient)) in self.patients or not self.files.isdisjoint(
            _keyed(self.key, content) for content in contents
        )


_Roster = RootModel[tuple[Cohort, ...]]


def cohort_of(rows: Sequence[Row], *, with_patients: bool = True) -> Cohort:
    """Leave the patients out for public data, whose numbers would clash with a site's own."""
    key = secrets.token_hex(16)
    return Cohort(
        key=key,
        patients=frozenset(_keyed(key, patient_key(row.patient)) for row in rows if with_patients),
        files=frozenset(_keyed(key, content_digest(path)) for row in rows for path in row.paths),
    )


def read_roster(folder: Path) -> tuple[Cohort, ...]:
    """Return a model's own cohort and those that it inherited; none if it came without its roster."""
    try:
        return _Roster.model_validate_json((folder / ROSTER).read_bytes()).root
    except FileNotFoundError:
        return ()
    except (OSError, ValidationError) as error:
        raise ModelError(f"{folder / ROSTER} cannot be read, so whom the model saw is unknown.") from error


def lacks_roster(folder: Path) -> bool:
    """Tell whether the model, or one it was transferred from, saw patients whom no roster lists."""
    if has_starters_weights(read_card(folder)):
        return False
    cohorts = read_roster(folder)
    return not cohorts or any(cohort.is_unknown for cohort in cohorts)


def unknown_cohorts(source: Path | None) -> list[Cohort]:
    """Return what marks the roster of a model that is transferred from one which lacks its own."""
    unknown = Cohort(key="", patients=frozenset(), files=frozenset(), is_unknown=True)
    return [unknown] if source and lacks_roster(source) else []


def write_roster(folder: Path, cohorts: Sequence[Cohort]) -> None:
    write_atomically(folder / ROSTER, _Roster(tuple(cohorts)).model_dump_json().encode())


def trained_on(folder: Path, rows: Sequence[Row]) -> list[Row]:
    """Return every row of each patient whom the model, or one it was transferred from, has seen."""
    cohorts = read_roster(folder)
    seen = {row.patient for row in rows if cohorts and _is_in(cohorts, row)}
    return [row for row in rows if row.patient in seen]


def _is_in(cohorts: Sequence[Cohort], row: Row) -> bool:
    contents = [content_digest(path) for path in row.paths]
    return any(cohort.holds(row.patient, contents) for cohort in cohorts)


def _keyed(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()[:16]
