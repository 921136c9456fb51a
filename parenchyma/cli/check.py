"""`parenchyma check`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from parenchyma.cli.common import DEFAULT_CONFIG, ConfigFile, exit_on_error, print_what_comes_back

if TYPE_CHECKING:
    from node.config import Config

PEER_FAILED, NOTHING_TAKEN = 1, 3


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
    echo: Annotated[bool, typer.Option(help="Call each peer, and any ledger and broker.")] = True,
) -> None:
    """Test a config file: its settings, its peers, and which rule would take each series of some files.

    Nothing is stored, analysed or sent. It exits 0 if all is well, 1 if a peer or a server does not answer
    or would refuse, 2 on a wrong config, and 3 if no analyzer would get any of the files.
    """
    from analyzers.protocol import installed_analyzers
    from node.config import load_config_to_serve
    from parenchyma.cli.config_checks import check_peers, first_caller, try_rules

    with exit_on_error():
        settings = load_config_to_serve(config)
    typer.echo(f"{config} is valid.\n")
    print_what_comes_back(settings)
    are_well = is_taken = True
    if echo and settings.peers:
        lines, are_well = check_peers(settings)
        _print(lines)
    if echo and settings.ledger:
        from parenchyma.cli.config_checks import check_servers

        lines, do_answer = check_servers(settings)
        are_well &= do_answer
        _print(lines)
    if paths:
        lines, is_taken = try_rules(settings, installed_analyzers(), paths, sender or first_caller(settings))
        _print(lines)
        if sender and sender not in _callers(settings):
            _print([f"No peer or web user is called {sender}, so the node would not let these files in."])
    if not (are_well and is_taken):
        raise typer.Exit(NOTHING_TAKEN if are_well else PEER_FAILED)


def _callers(config: "Config") -> set[str]:
    from node.config.peers import DimsePeer

    peers = {peer.ae_title if isinstance(peer, DimsePeer) else name for name, peer in config.peers.items()}
    return peers | set(config.web.tokens if config.web else ())


def _print(lines: Iterable[str]) -> None:
    from analyzers.input_checks import printable

    typer.echo("\n" + "\n".join(map(printable, lines)))
