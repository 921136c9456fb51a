"""Writes a model's folder, and reads its roster. `analyzers.models.store` reads the card and the weights.

The roster lists the patients and files that a model was trained on, as keyed hashes, so that `evaluate` can
refuse them. Short patient IDs can be guessed from their hashes, so a roster should not leave the site.
"""

import hashlib
import hmac
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pydantic import RootModel, ValidationError
from safetensors.torch import save
from torch import Tensor

from analyzers.dicom.paths import walk_files
from analyzers.models.card import MAX_NAME_LENGTH, NAME_PATTERN, Card, StrictRecord
from analyzers.models.store import CARD, OFF, WEIGHTS, ModelError, read_card, starter_folder
from analyzers.models.tasks import TASKS
from analyzers.output import write_atomically
from parenchyma.training.labels import LabelledCase, patient_key

ROSTER = "roster.json"


class RosterEntry(StrictRecord):
    """The cases of one training run. A fine-tuned model also has the entries of the model it started from."""

    key: str
    patients: frozenset[str]
    files: frozenset[str]
    is_unknown: bool = False  # a placeholder for the cases of a starting model that had no roster

    def includes(self, patient: str, content_digests: Iterable[str]) -> bool:
        return _keyed_hash(self.key, patient_key(patient)) in self.patients or not self.files.isdisjoint(
            _keyed_hash(self.key, digest) for digest in content_digests
        )


UNKNOWN_CASES = RosterEntry(key="", patients=frozenset(), files=frozenset(), is_unknown=True)
_Roster = RootModel[tuple[RosterEntry, ...]]


def check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name) or name.lower() == OFF:
        raise ModelError(
            f"A model cannot be named {name!r}. Give --name with up to {MAX_NAME_LENGTH} letters, digits, "
            f"dots, dashes and underscores, starting with a letter or a digit. {OFF!r} is reserved."
        )


def write_model(folder: Path, card: Card, weights: Mapping[str, Tensor]) -> Card:
    """Write a network's state dict and its card, and return the card with the checksum filled in."""
    content = save({name: tensor.cpu().contiguous() for name, tensor in weights.items()})
    card = card.model_copy(update={"checksum": hashlib.sha256(content).hexdigest()})
    write_atomically(folder / WEIGHTS, content)
    write_card(folder, card)
    return card


def write_card(folder: Path, card: Card) -> None:
    write_atomically(folder / CARD, f"{card.model_dump_json(indent=2)}\n".encode())


def roster_entry(rows: Sequence[LabelledCase], *, with_patients: bool = True) -> RosterEntry:
    """Leave the patient IDs out for public data, where they could match a site's own by chance."""
    key = secrets.token_hex(16)
    return RosterEntry(
        key=key,
        patients=frozenset(_keyed_hash(key, patient_key(row.patient)) for row in rows if with_patients),
        files=frozenset(_keyed_hash(key, content_digest(path)) for row in rows for path in row.paths),
    )


def write_roster(folder: Path, entries: Sequence[RosterEntry]) -> None:
    write_atomically(folder / ROSTER, _Roster(tuple(entries)).model_dump_json().encode())


def read_roster(folder: Path) -> tuple[RosterEntry, ...]:
    """Return no entries if the folder has no roster."""
    try:
        return _Roster.model_validate_json((folder / ROSTER).read_bytes()).root
    except FileNotFoundError:
        return ()
    except (OSError, ValidationError) as error:
        message = f"{folder / ROSTER} cannot be read, so the model's training patients are unknown."
        raise ModelError(message) from error


def lacks_roster(folder: Path) -> bool:
    """Return whether the model, or one that it started from, was trained on patients that no roster lists."""
    starter_checksums = {read_card(starter).checksum for starter in filter(None, map(starter_folder, TASKS))}
    if read_card(folder).checksum in starter_checksums:  # these have seen only public or simulated data
        return False
    entries = read_roster(folder)
    return not entries or any(entry.is_unknown for entry in entries)


def trained_on(folder: Path, rows: Sequence[LabelledCase]) -> list[LabelledCase]:
    """Return all the rows of each patient who is in the folder's roster, by ID or by file content."""
    entries = read_roster(folder)
    seen = {row.patient for row in rows if entries and _is_listed(entries, row)}
    return [row for row in rows if row.patient in seen]


def content_digest(path: Path) -> str:
    """Hash the content of a file, or of the files that an analysis would find in a folder, ignoring names."""
    path.stat()  # a missing case is an error, while a broken link inside one is only skipped
    files = filter(Path.is_file, walk_files([path], on_error=lambda failed, error: None))
    return hashlib.sha256(b"".join(sorted(map(_file_digest, files)))).hexdigest()


def _is_listed(entries: Sequence[RosterEntry], row: LabelledCase) -> bool:
    digests = [content_digest(path) for path in row.paths]
    return any(entry.includes(row.patient, digests) for entry in entries)


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _keyed_hash(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()[:16]
