"""What the node's commands print in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.errors import ConfigError, StartError, UnknownStudyError

if TYPE_CHECKING:
    from node.config import Config

DEFAULT_CONFIG = Path("parenchyma.yaml")
ConfigFile = Annotated[Path, typer.Option("--config", metavar="FILE", help="The node's YAML file.")]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn an expected error into its sentence, with exit code 2 for a wrong config and 1 otherwise."""
    try:
        yield
    except (ConfigError, StartError, UnknownStudyError) as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(2 if isinstance(error, ConfigError) else 1) from error


def print_what_comes_back(config: "Config") -> None:
    from analyzers.protocol import installed_analyzers

    typer.echo("What comes back, as a structured report, a segmentation and report images:")
    for analyzer in installed_analyzers():
        typer.echo(f"  For {analyzer.takes}: {analyzer.gives}, by {analyzer.name}.")
    typer.echo("  For any other study: nothing. `parenchyma studies list` says why.")
    if not config.send_to:
        typer.echo("Results stay in the data directory, because send_to names no peer.")
    elif config.delivery == "hold":
        typer.echo(f"Results for {', '.join(config.send_to)} wait for `parenchyma studies release`.")
    else:
        typer.echo(f"Results go to {', '.join(config.send_to)}, into the study that they came from.")
    if config.research_scores:
        typer.echo("Research scores are allowed, but no analyzer of this version gives one.")
