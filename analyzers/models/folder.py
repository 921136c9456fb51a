"""A model on disk: card.json and weights.safetensors. Nothing is unpickled, and torch is not imported."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from analyzers.models.card import FORMAT, Card
from analyzers.output import write_atomically

if TYPE_CHECKING:
    from torch import Tensor

CARD = "card.json"
WEIGHTS = "weights.safetensors"
STARTERS = Path(__file__).with_name("starters")  # a folder for each task that has one


class ModelError(Exception):
    """A folder is not a model that this version can trust."""


def chosen_folder(task: str, models: Mapping[str, Path | None]) -> Path | None:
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
        raise ModelError(f"{path} is not a model card. {mistakes_in(error)}") from error


def mistakes_in(error: ValidationError) -> str:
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


def write_model(folder: Path, card: Card, weights: Mapping[str, "Tensor"]) -> Card:
    """Write a network's state and its card, and return the card with its checksum."""
    from safetensors.torch import save

    content = save({name: tensor.cpu().contiguous() for name, tensor in weights.items()})
    card = card.model_copy(update={"checksum": hashlib.sha256(content).hexdigest()})
    write_atomically(folder / WEIGHTS, content)
    write_card(folder, card)
    return card


def write_card(folder: Path, card: Card) -> None:
    write_atomically(folder / CARD, f"{card.model_dump_json(indent=2)}\n".encode())
