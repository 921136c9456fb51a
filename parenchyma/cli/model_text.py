"""Models and their figures on a terminal. Text from cards and labels is never read as markup."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from analyzers.models.card import Card
from analyzers.models.description import describe_card
from analyzers.models.store import (
    ModelError,
    default_model,
    is_starter,
    known_models,
    read_card,
    read_weights,
    without_foreign_validation,
)
from analyzers.models.tasks import TASKS
from node.config import Config, chosen_models
from parenchyma.display import literal_text, print_line


def how_to_serve(card: Card, choice: str) -> str:
    return (
        f"To put it in service, write `models: {{{card.task}: {json.dumps(choice)}}}` in the config file, "
        "and start the node again."
    )


def show_list(config: Config | None) -> None:
    in_service = set(chosen_models(config).values() if config else _defaults())
    known = known_models()
    elsewhere = [(str(folder), folder) for folder in in_service if folder and folder not in known.values()]
    table = Table(
        Column("Name", overflow="fold"), "Task", "Evidence", "Kind", "In service", box=box.SIMPLE_HEAD
    )
    for name, folder in [*known.items(), *sorted(elsewhere)]:
        kind = "starter" if is_starter(folder) else "installed" if name in known else "folder"
        serves = "yes" if folder in in_service else ""
        table.add_row(*map(literal_text, (name, *_task_and_evidence(folder), kind, serves)))
    Console().print(table)


def _defaults() -> Iterator[Path | None]:
    for task in TASKS:
        try:
            yield default_model(task)
        except ModelError as error:
            print_line(str(error), "yellow")


def _task_and_evidence(folder: Path) -> tuple[str, str]:
    with suppress(ModelError):
        card = without_foreign_validation(read_card(folder))
        return card.task, card.evidence
    return "unreadable", ""


def show_card(folder: Path) -> None:
    card = without_foreign_validation(read_card(folder))
    read_weights(folder, card)
    table = Table(Column(style="dim"), Column(overflow="fold"), box=None, show_header=False, pad_edge=False)
    for title, text in describe_card(card):
        if text:
            table.add_row(title, literal_text(text))
    print_line(card.name, "bold")
    Console().print(table)
    print_line(f"SHA-256 {card.checksum}", "dim")
    print_line(f"In {folder}", "dim")
