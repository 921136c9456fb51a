"""`parenchyma backup` and `parenchyma move-ledger`, and how commands open the ledger of a running node."""

import getpass
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from analyzers.output import counted
from node.errors import ConfigError
from parenchyma.cli.common import DEFAULT_CONFIG, ConfigFile, exit_on_error, fail

if TYPE_CHECKING:
    from node.site import Site


@contextmanager
def open_site(config_file: Path, *, calls_peers: bool = False) -> Iterator["Site"]:
    """Unless the command calls peers, it needs no secret of the config but the ledger's URL."""
    from node.config import load_config, load_config_for_ledger
    from node.ledger.database import Ledger
    from node.site import Site

    with exit_on_error():
        config = (load_config if calls_peers else load_config_for_ledger)(config_file)
        with closing(Ledger(config.data_dir, url=config.ledger)) as ledger, ledger.translate_errors():
            ledger.check_schema()
            yield Site(config, (), ledger)


def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder, on another disk.")],
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Copy the data directory, whether or not the node is running. The copy can serve as `data_dir`.

    Exits with 1 if no backup was made, or if files that the ledger lists are missing.
    """
    from node.backup import BackupError, back_up

    with open_site(config) as site:
        try:
            made = back_up(site, folder)
        except BackupError as error:
            fail(str(error))
        typer.echo(f"Copied the ledger and {counted(made.files, 'file')} to {folder}.")
        typer.echo("A node restored from it starts with delivery paused, until `parenchyma studies resume`.")
        with site.ledger.write() as ledger:
            ledger.audit(getpass.getuser(), "copied", detail=f"A backup, to {folder.absolute()}.")
    if made.lost:
        fail("\n".join(["The data directory has lost these:", *sorted(made.lost)]))


def move_ledger(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Move the ledger from SQLite to the empty PostgreSQL database that the config names.

    Stop the node first. This is also how a backup is restored to PostgreSQL.
    """
    from node.config import load_config_for_ledger
    from node.ledger.transfer import MOVED_FILE, move_to_postgresql

    with exit_on_error():
        settings = load_config_for_ledger(config)
        if settings.ledger is None:
            raise ConfigError(f"{config} names no database. Give PostgreSQL's URL under `ledger`.")
        studies = move_to_postgresql(settings.data_dir, settings.ledger)
    typer.echo(f"Moved the ledger, with {counted(studies, 'study', 'studies')}.")
    typer.echo(f"{settings.data_dir / MOVED_FILE} still has patient data. Delete it once the node works.")
