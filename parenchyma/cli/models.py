"""`parenchyma models`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

models = typer.Typer(help="List, show and install the models that give scores.", no_args_is_help=True)
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model's name or folder.")]


@models.command("list")
def list_models(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Mark the models that this node's YAML file chooses.")
    ] = None,
) -> None:
    """List the starters and the installed models, and mark those in service."""
    from analyzers.models.store import store_folder
    from node.config import load_config_for_analysis
    from parenchyma.cli.model_text import show_list
    from parenchyma.display import print_line

    with model_errors():
        show_list(load_config_for_analysis(config) if config else None)
    print_line(f"Models are installed in {store_folder()}.", "dim")
    print_line(f"In service: {f'as {config} chooses' if config else 'where no config file chooses'}.", "dim")


@models.command()
def show(model: Model) -> None:
    """Show a model's card: its input, what it was trained on, its figures and its evidence."""
    from analyzers.models.store import find_model
    from parenchyma.cli.model_text import show_card

    with model_errors():
        show_card(find_model(model))


@models.command()
def add(
    source: Annotated[
        str, typer.Argument(help="A model's folder, or hf:OWNER/NAME for a Hugging Face repository.")
    ],
    name: Annotated[str | None, typer.Option(help="Install it under another name than its card's.")] = None,
) -> None:
    """Install a model. It is a research model unless this site has validated it.

    Nothing is overwritten. Add @REVISION to a repository for a branch, tag or commit.
    """
    from analyzers.models.store import read_card
    from parenchyma.cli.model_text import how_to_serve
    from parenchyma.display import print_line
    from parenchyma.models import add_model

    with model_errors(), _as_folder(source) as folder:
        claimed, installed = read_card(folder), add_model(folder, name)
        card = read_card(installed)
    print_line(f"Installed {card.name}, a {card.evidence} {card.task} model, in {installed}.")
    if card.evidence != claimed.evidence:
        print_line(
            "Its card claimed a validation that this site did not make, so that was left out.", "yellow"
        )
    print_line(how_to_serve(card, card.name))


@contextmanager
def _as_folder(source: str) -> Iterator[Path]:
    from analyzers.models.store import ModelError
    from parenchyma.models import PREFIX, fetch_model

    if source.startswith(PREFIX):
        with tempfile.TemporaryDirectory() as scratch:
            fetch_model(source, Path(scratch))
            yield Path(scratch)
    elif Path(source).is_dir():
        yield Path(source)
    else:
        raise ModelError(f"There is no folder {source}. For Hugging Face, write {PREFIX}OWNER/NAME.")


@contextmanager
def model_errors() -> Iterator[None]:
    """Print an expected error as plain text. Exit 2 for what the user gave, and 1 for the disk."""
    from analyzers.models.store import ModelError
    from node.errors import ConfigError
    from parenchyma.training.labels import LabelsError

    try:
        yield
    except (ConfigError, LabelsError, ModelError, OSError) as error:
        for line in str(error).split("\n"):
            typer.echo("".join(each if each.isprintable() else " " for each in line), err=True)
        raise typer.Exit(1 if isinstance(error, OSError) else 2) from error
