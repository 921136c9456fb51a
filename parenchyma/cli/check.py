"""`parenchyma check`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from parenchyma.cli.common import DEFAULT_CONFIG, ConfigFile, exit_on_error, print_what_comes_back

EXIT_NOT_READY, EXIT_NOTHING_SELECTED = 1, 3


def check(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="PATH", exists=True, help="DICOM files and folders to try the rules on."),
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    sender: Annotated[
        str | None,
        typer.Option(
            metavar="AE", help="The AE title or web user that the files come from.", show_default="first peer"
        ),
    ] = None,
    echo: Annotated[bool, typer.Option(help="Connect to each peer, and to any ledger and broker.")] = True,
) -> None:
    """Validate a config file, test its GPU and peers, and show which rule would select each series of files.

    Nothing is stored, analysed or sent. The exit code is 0 on success, 1 if a peer or a server does not
    answer or would refuse results, or `device: cuda` does not work, 2 if the config is wrong, and 3 if no
    analyzer would get any file.
    """
    from analyzers.input_checks import printable
    from node.config import load_config_to_serve
    from node.storage import PAUSE_MARKER
    from parenchyma.cli.config_checks import (
        CheckReport,
        check_device,
        check_peers,
        check_rules,
        check_servers,
    )

    def show(report: CheckReport) -> bool:
        typer.echo("\n" + "\n".join(map(printable, report.lines)))
        return report.passed

    with exit_on_error():
        settings = load_config_to_serve(config)
    typer.echo(f"{config} is valid.\n")
    print_what_comes_back(settings)
    with suppress(PermissionError):  # only the node's user can read the data directory
        if (settings.data_dir / PAUSE_MARKER).exists():
            typer.echo("\nDelivery is paused after a restore, until `parenchyma studies resume`.")
    device_passed = settings.device == "cpu" or not settings.workers or show(check_device(settings))
    peers_passed = not (echo and settings.peers) or show(check_peers(settings))
    servers_passed = not (echo and settings.ledger) or show(check_servers(settings))
    rules_passed = not paths or show(check_rules(settings, paths, sender))
    if not (device_passed and peers_passed and servers_passed):
        raise typer.Exit(EXIT_NOT_READY)
    if not rules_passed:
        raise typer.Exit(EXIT_NOTHING_SELECTED)
