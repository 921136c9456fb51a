"""`parenchyma demo`."""

from pathlib import Path
from typing import Annotated

import typer

from node.commands.terminal import plain_errors


def demo(
    out: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="Where scans and results go.")
    ] = Path("parenchyma-demo"),
) -> None:
    """Send a synthetic patient through a real node, and compare what is found with what was planted."""
    from node.demonstration import demonstrate

    with plain_errors():
        succeeded = demonstrate(out)
    raise typer.Exit(0 if succeeded else 1)
