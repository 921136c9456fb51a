"""A model on disk: card.json and weights.safetensors. Nothing is unpickled, and torch is not imported."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from analyzers.models.card import FORMAT, Card

CARD = "card.json"
WEIGHTS = "weights.safetensors"
STARTERS = Path(__file__).with_name("starters")  # a folder for each task that has one


class ModelError(Exception):
    """A folder is not a model that this version can trust."""


def chosen_model_folder(task: str, models: Mapping[str, Path | None]) -> Path | None:
    """Return the task's model: the one chosen, else its starter, else none."""
    starter = STARTERS / task
    folder = models.get(task, starter if (starter / CARD).is_file() else None)
    if folder and (card := read_card(folder)).task != task:
        raise ModelError(f"The model {card.name} is for {card.task}, and was chosen for {task}.")
    return folder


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
    mistakes = [(".".join(map(str, each["loc"])) or "As a whole", each["msg"]) for each in error.errors()]
    return " ".join(f"{where}: {what.removeprefix('Value error, ')}." for where, what in mistakes)


def read_weights(folder: Path, card: Card) -> bytes:
    """Return the safetensors file, if it is the one that the card describes."""
    path = folder / WEIGHTS
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error.strerror}).") from error
    if hashlib.sha256(content).hexdigest() != card.checksum:
        raise ModelError(f"{path} does not match its card's checksum: it is damaged, or was changed.")
    return content


# MERGED: The site's installed models, a folder each, and its record of the validations that it made.


OFF = "off"  # the config's word for no model, and so no model's name


def store_folder() -> Path:
    return (
        Path(os.environ.get("PARENCHYMA_MODELS") or "~/.local/share/parenchyma/models").expanduser().resolve()
    )


def is_starter(folder: Path) -> bool:
    return folder.resolve().is_relative_to(STARTERS.resolve())


def has_starters_weights(card: Card) -> bool:
    """A starter, or a copy of one, has seen only public or simulated data."""
    return any(read_card(each.parent).checksum == card.checksum for each in STARTERS.glob(f"*/{CARD}"))


def known_models() -> dict[str, Path]:
    """Return the starters and then the installed models, by name."""
    starters = {read_card(card.parent).name: card.parent for card in sorted(STARTERS.glob(f"*/{CARD}"))}
    return starters | {card.parent.name: card.parent for card in sorted(store_folder().glob(f"[!.]*/{CARD}"))}


def find_model(choice: str, beside: Path = Path()) -> Path:
    """Return the folder of a model given by its name, or by its path from `beside`."""
    known, folder = known_models(), beside / os.path.expanduser(choice)  # noqa: PTH111  (never raises)
    named, is_model = known.get(choice), os.path.isfile(folder / CARD)  # noqa: PTH113  (never raises)
    if named and is_model and read_card(named).checksum != read_card(folder).checksum:
        raise ModelError(
            f"{choice} is both a model's name and another model's folder. Write ./{choice} or {named}."
        )
    if not named and not is_model:
        raise ModelError(
            f"No model is named {choice!r}, and {folder} holds no {CARD}. "
            f"Give a model's folder, or one of these names: {', '.join(known) or 'there are none yet'}."
        )
    return named or folder.resolve()


def default_model(task: str) -> Path | None:
    """Return the model of a task for which none is chosen: its starter, else the one installed."""
    if (STARTERS / task / CARD).is_file():
        return STARTERS / task
    installed = {name: folder for name, folder in known_models().items() if read_card(folder).task == task}
    if len(installed) > 1:
        raise ModelError(
            f"Several {task} models are installed: {', '.join(installed)}. "
            f"Choose one in the config file: models: {{{task}: {next(iter(installed))}}}"
        )
    return next((require_usable_model(folder, task) for folder in installed.values()), None)


def require_usable_model(folder: Path, task: str) -> Path:
    """Return the folder, if it holds a whole model for the task that claims no more than this site knows."""
    card = read_card(folder)
    if card.task != task:
        raise ModelError(
            f"The model {card.name} is for {card.task}. Choose it there, and a {task} model here."
        )
    if card != without_foreign_validation(card):
        raise ModelError(
            f"The card in {folder} claims a validation that {store_folder()} has no record of. Validate it "
            "here, install it as research with `parenchyma models add`, or correct PARENCHYMA_MODELS."
        )
    read_weights(folder, card)
    return folder


def validation_record(card: Card) -> Path:
    """Return the folder that exists only if this site validated these weights, input and cut-off."""
    facts = {"task", "input", "checksum", "calibration", "validation"}
    digest = hashlib.sha256(card.model_dump_json(include=facts, exclude_defaults=True).encode())
    return store_folder() / ".validations" / digest.hexdigest()


def without_foreign_validation(card: Card) -> Card:
    """Return the card without any validation that was made elsewhere, or typed in."""
    if card.validation and not validation_record(card).is_dir():
        return card.model_copy(update={"validation": None})
    return card
