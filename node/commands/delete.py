"""`parenchyma studies delete`."""

import getpass
from typing import Annotated

import typer

from node.commands.ledger_access import Study, opened
from parenchyma.cli.common import DEFAULT_CONFIG, ConfigFile, fail


def delete(
    study: Study,
    config: ConfigFile = DEFAULT_CONFIG,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Delete it even with work or delivery outstanding.")
    ] = False,
) -> None:
    """Remove a study's images, results and patient details from the node. The PACS keeps its own."""
    from node.housekeeping import deletion

    with opened(config) as site:
        try:
            found = deletion.preview(site, study, force=force)
            typer.echo("\n".join(found.consequences))
            if not yes:
                typer.confirm("Delete it?", abort=True)
            deletion.delete(site, found.uid, getpass.getuser(), force=force)
        except deletion.OutstandingError as error:
            fail(f"{error} See `parenchyma studies show`, or add --force.")
    typer.echo("Deleted.")
