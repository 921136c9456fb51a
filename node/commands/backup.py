"""`parenchyma backup`."""

import getpass
from pathlib import Path
from typing import Annotated

import typer

from node.commands.ledger_access import opened
from node.wording.counts import counted
from parenchyma.cli.common import DEFAULT_CONFIG, ConfigFile, fail


def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder, on another disk.")],
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Copy the data directory, whether or not the node is running. The copy can serve as `data_dir`.

    It exits 1 if no backup was made, or if files that the ledger lists have been lost.
    """
    from node.housekeeping.backup import BackupError, back_up

    with opened(config) as site:
        try:
            made = back_up(site, folder)
        except BackupError as error:
            fail(str(error))
        typer.echo(f"Copied the ledger and {counted(made.files, 'file')} to {folder}.")
        with site.ledger.write() as ledger:
            ledger.audit(getpass.getuser(), "copied", detail=f"A backup, to {folder.absolute()}.")
    if made.lost:
        fail("\n".join(["The data directory has lost these:", *sorted(made.lost)]))
