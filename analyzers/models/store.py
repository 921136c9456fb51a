"""Finding and reading model folders: the starters in this package, and the site's store of installed models.

A model folder contains card.json and weights.safetensors. Nothing is unpickled, and torch is not imported.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from analyzers.models.card import FORMAT, Card

CARD = "card.json"
WEIGHTS = "weights.safetensors"
STARTERS = Path(__file__).with_name("starters")  # the shipped models, in folders named after their tasks
OFF = "off"  # means "no model" in the config, so no model may have this name


class ModelError(Exception):
    """A model is missing, damaged or unsuitable."""


def read_card(folder: Path) -> Card:
    path = folder / CARD
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{folder} is not a model: its {CARD} cannot be read ({error.strerror}).") from error
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from error
    if isinstance(content, dict) and isinstance(found := content.get("format"), int) and found > FORMAT:
        raise ModelError(f"{path} has format {found}, and this version reads {FORMAT}. Upgrade Parenchyma.")
    try:
        return Card.model_validate(content)
    except ValidationError as error:
        raise ModelError(f"{path} is not a model card. {describe_field_errors(error)}") from error


def describe_field_errors(error: ValidationError) -> str:
    sentences = []
    for each in error.errors():
        # For an error from one of our validators, use our own message without pydantic's prefix.
        problem = each["ctx"]["error"] if each["type"] == "value_error" else each["msg"]
        sentences.append(f"{'.'.join(map(str, each['loc'])) or 'As a whole'}: {problem}.")
    return " ".join(sentences)


def read_weights(folder: Path, card: Card) -> bytes:
    """Return the content of the weights file, after checking it against the card's checksum."""
    path = folder / WEIGHTS
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error.strerror}).") from error
    if hashlib.sha256(content).hexdigest() != card.checksum:
        raise ModelError(f"{path} does not match its card's checksum: it is damaged, or was changed.")
    return content


def store_folder() -> Path:
    folder = os.environ.get("PARENCHYMA_MODELS") or "~/.local/share/parenchyma/models"
    return Path(folder).expanduser().resolve()


def is_starter(folder: Path) -> bool:
    return folder.resolve().is_relative_to(STARTERS.resolve())


def known_models() -> dict[str, Path]:
    """Return the folders of the starters and then of the installed models, by name."""
    starters = {read_card(card.parent).name: card.parent for card in sorted(STARTERS.glob(f"*/{CARD}"))}
    return starters | {card.parent.name: card.parent for card in sorted(store_folder().glob(f"[!.]*/{CARD}"))}


def find_model(choice: str, relative_to: Path = Path()) -> Path:
    """Return the folder of a model that is given by its name or by its path."""
    known, folder = known_models(), relative_to / os.path.expanduser(choice)  # noqa: PTH111  (never raises)
    named, is_model = known.get(choice), os.path.isfile(folder / CARD)  # noqa: PTH113  (never raises)
    if named and is_model and read_card(named).checksum != read_card(folder).checksum:
        raise ModelError(
            f"{choice} is both a model's name and another model's folder. Write ./{choice} or {named}."
        )
    if not named and not is_model:
        raise ModelError(
            f"No model is named {choice!r}, and {folder} contains no {CARD}. "
            f"Give a model's folder, or one of these names: {', '.join(known) or 'there are none yet'}."
        )
    return named or folder.resolve()


def starter_folder(task: str) -> Path | None:
    return STARTERS / task if (STARTERS / task / CARD).is_file() else None


def chosen_model_folder(task: str, models: Mapping[str, Path | None]) -> Path | None:
    """Return the model that an analysis uses for a task: the one in `models`, else the starter, if any."""
    folder = models.get(task, starter_folder(task))
    if folder and (card := read_card(folder)).task != task:
        raise ModelError(f"The model {card.name} is for {card.task}, and was chosen for {task}.")
    return folder


def default_model(task: str) -> Path | None:
    """Return the model for a task that the config leaves out: the starter, else the only installed model."""
    if starter := starter_folder(task):
        return starter
    installed = {name: folder for name, folder in known_models().items() if read_card(folder).task == task}
    if len(installed) > 1:
        raise ModelError(
            f"Several {task} models are installed: {', '.join(installed)}. "
            f"Choose one in the config file: models: {{{task}: {next(iter(installed))}}}"
        )
    return next((require_usable_model(folder, task) for folder in installed.values()), None)


def require_usable_model(folder: Path, task: str) -> Path:
    """Check that a model is for this task, is undamaged and claims no foreign validation. Return `folder`."""
    card = read_card(folder)
    if card.task != task:
        raise ModelError(f"The model {card.name} is for {card.task}. Choose a {task} model here.")
    if card != without_foreign_validation(card):
        raise ModelError(
            f"The card in {folder} claims a validation that {store_folder()} has no record of. Validate it "
            "here, install it as research with `parenchyma models add`, or correct PARENCHYMA_MODELS."
        )
    read_weights(folder, card)
    return folder


def validation_record(card: Card) -> Path:
    """Return the path of a folder that exists only if this site validated this exact model and cut-off."""
    return store_folder() / ".validations" / _digest(card, "validation")


def failure_record(card: Card) -> Path:
    """Return the path of a file that exists only if this model failed its latest validation at this site.

    It is kept apart from the card, so that it also applies to a starter and to every copy of the model.
    """
    return store_folder() / ".validations" / f"{_digest(card)}.failed"


def failed_validation(card: Card) -> str:
    """Return when and why the model failed its latest validation at this site, or ""."""
    path = failure_record(card)
    return path.read_text("utf-8") if os.path.isfile(path) else ""  # noqa: PTH113  (never raises)


def _digest(card: Card, *more_fields: str) -> str:
    fields = {"task", "input", "checksum", "calibration", *more_fields}
    return hashlib.sha256(card.model_dump_json(include=fields, exclude_defaults=True).encode()).hexdigest()


def without_foreign_validation(card: Card) -> Card:
    """Drop the card's validation unless this site has a record of it."""
    if card.validation and not validation_record(card).is_dir():
        return card.model_copy(update={"validation": None})
    return card
