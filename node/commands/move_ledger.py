"""`parenchyma move-ledger`."""

import typer

from node.errors import ConfigError
from node.wording.counts import counted
from parenchyma.cli.common import DEFAULT_CONFIG, ConfigFile, exit_on_error


def move_ledger(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Move the data directory's own ledger to the empty PostgreSQL database that the config names.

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
    typer.echo(f"{settings.data_dir / MOVED_FILE} still holds patient data. Delete it once all is well.")
