"""`parenchyma models`: list, show and add. Text from a card is printed literally, never as markup."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

models = typer.Typer(help="List, show and install the models that give scores.", no_args_is_help=True)
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A model's name or folder.")]


@models.command("list")
def list_models(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Mark the models that this node's YAML file chooses.")
    ] = None,
) -> None:
    """List the starter models and the installed ones, and mark those that the node would use."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from analyzers.models.store import is_starter, known_models, store_folder
    from node.config import chosen_models, load_config_for_analysis
    from parenchyma.display import literal_text, print_line

    table = Table(
        Column("Name", overflow="fold"), "Task", "Evidence", "Kind", "In service", box=box.SIMPLE_HEAD
    )
    with exit_on_model_error():
        in_service = set(chosen_models(load_config_for_analysis(config)).values() if config else _defaults())
        known = known_models()
        by_path = [(str(folder), folder) for folder in in_service if folder and folder not in known.values()]
        for name, folder in [*known.items(), *sorted(by_path)]:
            kind = "starter" if is_starter(folder) else "installed" if name in known else "folder"
            cells = name, *_task_and_evidence(folder), kind, "yes" if folder in in_service else ""
            table.add_row(*map(literal_text, cells))
    Console().print(table)
    print_line(f"Models are installed in {store_folder()}.", "dim")
    print_line(
        f"In service: {f'as chosen in {config}' if config else 'by default, with no config file'}.", "dim"
    )


@models.command()
def show(model: ModelArgument) -> None:
    """Show a model's card: its input, training data, performance and evidence level."""
    from rich.console import Console
    from rich.table import Column, Table

    from analyzers.models.description import describe_card
    from analyzers.models.store import find_model, read_card, read_weights, without_foreign_validation
    from parenchyma.display import literal_text, print_line

    with exit_on_model_error():
        card = without_foreign_validation(read_card(folder := find_model(model)))
        read_weights(folder, card)  # checks the checksum
    table = Table(Column(style="dim"), Column(overflow="fold"), box=None, show_header=False, pad_edge=False)
    for title, text in describe_card(card):
        if text:
            table.add_row(title, literal_text(text))
    print_line(card.name, "bold")
    Console().print(table)
    print_line(f"SHA-256 {card.checksum}", "dim")
    print_line(f"In {folder}", "dim")


@models.command()
def add(
    source: Annotated[
        str, typer.Argument(help="A model's folder, or hf:OWNER/NAME for a Hugging Face repository.")
    ],
    name: Annotated[str | None, typer.Option(help="Install it under this name instead of its own.")] = None,
) -> None:
    """Install a model. It is a research model unless this site has validated it.

    Nothing is overwritten. Add @REVISION to a repository for a branch, tag or commit.
    """
    from analyzers.models.store import failed_validation, read_card
    from parenchyma.display import print_line
    from parenchyma.models import add_model

    with exit_on_model_error():
        folder, dropped_validation = add_model(source, name)
        card = read_card(folder)
    print_line(f"Installed {card.name}, a {card.evidence} {card.task} model, in {folder}.")
    if failure := failed_validation(card):
        print_line(failure, "yellow")
    if dropped_validation:
        print_line(
            "Its card claimed a validation that this site did not make, so that was removed.", "yellow"
        )
    print_line(how_to_serve(card.task, card.name))


def how_to_serve(task: str, name_or_folder: str) -> str:
    return (
        f"To put it in service, write `models: {{{task}: {json.dumps(name_or_folder)}}}` in the config file, "
        "and reload or restart the node."
    )


@contextmanager
def exit_on_model_error() -> Iterator[None]:
    """Print an expected error without a traceback. Exit with 2 for bad input, and 1 for a system error."""
    from analyzers.models.store import ModelError
    from node.errors import ConfigError
    from parenchyma.training.labels import LabelsError

    try:
        yield
    except (ConfigError, LabelsError, ModelError, OSError) as error:
        for line in str(error).split("\n"):
            typer.echo("".join(each if each.isprintable() else " " for each in line), err=True)
        raise typer.Exit(1 if isinstance(error, OSError) else 2) from error


def _defaults() -> Iterator[Path | None]:
    from analyzers.models.store import ModelError, default_model
    from analyzers.models.tasks import TASKS
    from parenchyma.display import print_line

    for task in TASKS:
        try:
            yield default_model(task)
        except ModelError as error:
            print_line(str(error), "yellow")


def _task_and_evidence(folder: Path) -> tuple[str, str]:
    from analyzers.models.description import describe_evidence
    from analyzers.models.store import ModelError, read_card, without_foreign_validation

    try:
        card = without_foreign_validation(read_card(folder))
    except ModelError:
        return "unreadable", ""
    return card.task, describe_evidence(card)
