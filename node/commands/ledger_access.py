"""The ledger, for commands that run beside a node."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from parenchyma.cli.common import exit_on_error

if TYPE_CHECKING:
    from node.site import Site

Study = Annotated[str, typer.Argument(metavar="STUDY", help="A Study Instance UID or an accession number.")]


@contextmanager
def opened(config_file: Path, *, calls_peers: bool = False) -> Iterator["Site"]:
    from node.config import load_config, load_config_for_ledger
    from node.ledger.database import Ledger
    from node.site import Site

    with exit_on_error():
        config = (load_config if calls_peers else load_config_for_ledger)(config_file)
        with closing(Ledger(config.data_dir, url=config.ledger)) as ledger, ledger.explaining_errors():
            ledger.check_schema()
            yield Site(config, (), ledger)
