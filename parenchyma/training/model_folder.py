"""Knowing a case by what its files hold, whatever they are called."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pydantic import RootModel, ValidationError
from torch import Tensor

from analyzers.dicom.paths import walk_files
from analyzers.models.card import LONGEST_NAME, NAME_PATTERN, Card, StrictRecord
from analyzers.models.store import CARD, OFF, WEIGHTS, ModelError, has_starters_weights, read_card
from analyzers.output import write_atomically
from parenchyma.training.labels import LabelledCase, patient_key


def content_digest(path: Path) -> str:
    """Return a SHA-256 of a file, or of the files that an analysis would find below a folder."""
    path.stat()  # a case that has gone is an error, while a broken link inside one is only left out
    files = filter(Path.is_file, walk_files([path], on_error=lambda failed, error: None))
    return hashlib.sha256(b"".join(sorted(map(_file_digest, files)))).hexdigest()


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


# MERGED: Whom a model trained on, as keyed digests in a file beside its card.
#
# Short patient IDs can be guessed from their digests, so the roster stays on site when a model is shared.


ROSTER = "roster.json"


class RosterEntry(StrictRecord):
    """The cases of one training."""

    key: str
    patients: frozenset[str]
    files: frozenset[str]
    is_unknown: bool = False  # it stands for those of a model that came without its roster

    def holds(self, patient: str, contents: Iterable[str]) -> bool:
        return _keyed(self.key, patient_key(patient)) in self.patients or not self.files.isdisjoint(
            _keyed(self.key, content) for content in contents
        )


_Roster = RootModel[tuple[RosterEntry, ...]]


def roster_entry(rows: Sequence[LabelledCase], *, with_patients: bool = True) -> RosterEntry:
    """Leave the patients out for public data, whose numbers would clash with a site's own."""
    key = secrets.token_hex(16)
    return RosterEntry(
        key=key,
        patients=frozenset(_keyed(key, patient_key(row.patient)) for row in rows if with_patients),
        files=frozenset(_keyed(key, content_digest(path)) for row in rows for path in row.paths),
    )


def read_roster(folder: Path) -> tuple[RosterEntry, ...]:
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


def unknown_cohorts(source: Path | None) -> list[RosterEntry]:
    """Return what marks the roster of a model that is transferred from one which lacks its own."""
    unknown = RosterEntry(key="", patients=frozenset(), files=frozenset(), is_unknown=True)
    return [unknown] if source and lacks_roster(source) else []


def write_roster(folder: Path, cohorts: Sequence[RosterEntry]) -> None:
    write_atomically(folder / ROSTER, _Roster(tuple(cohorts)).model_dump_json().encode())


def trained_on(folder: Path, rows: Sequence[LabelledCase]) -> list[LabelledCase]:
    """Return every row of each patient whom the model, or one it was transferred from, has seen."""
    cohorts = read_roster(folder)
    seen = {row.patient for row in rows if cohorts and _is_in(cohorts, row)}
    return [row for row in rows if row.patient in seen]


def _is_in(cohorts: Sequence[RosterEntry], row: LabelledCase) -> bool:
    contents = [content_digest(path) for path in row.paths]
    return any(cohort.holds(row.patient, contents) for cohort in cohorts)


def _keyed(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()[:16]


def check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name) or name.lower() == OFF:
        raise ModelError(
            f"A model cannot be named {name!r}. Use --name, with up to {LONGEST_NAME} letters, digits, dots "
            f"and dashes that begin with a letter or a digit, other than {OFF!r}."
        )


def write_card(folder: Path, card: Card) -> None:
    write_atomically(folder / CARD, f"{card.model_dump_json(indent=2)}\n".encode())


def write_model(folder: Path, card: Card, weights: Mapping[str, "Tensor"]) -> Card:
    """Write a network's state and its card, and return the card with its checksum."""
    from safetensors.torch import save

    content = save({name: tensor.cpu().contiguous() for name, tensor in weights.items()})
    card = card.model_copy(update={"checksum": hashlib.sha256(content).hexdigest()})
    write_atomically(folder / WEIGHTS, content)
    write_card(folder, card)
    return card
