"""`parenchyma init`."""

import json
import re
import secrets
import shlex
import socket
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.errors import ConfigError
from parenchyma.cli.common import DEFAULT_CONFIG, ConfigFile, exit_on_error, print_what_comes_back

if TYPE_CHECKING:
    from node.config import Config
    from node.config.peers import DimsePeer

EVERY_ADDRESS = "0.0.0.0"
USER, TOKEN_FILE = "admin", "admin.token"
WEB = f"""\
web:
  host: 127.0.0.1
  port: 8080
  tokens: {{{USER}: "${{file:{TOKEN_FILE}}}"}}
"""
TEMPLATE = """\
# Parenchyma's settings. In a quoted value, ${{NAME}} is read from the environment and
# ${{file:PATH}} from a file. `parenchyma check` tests them, and SIGHUP reloads them.

ae_title: PARENCHYMA
data_dir: data  # images, results and the ledger; relative to this file

# Where the node listens: an address of this machine that the PACS can reach.
dicom:
  host: {host}
  port: 11112

# Only these peers may connect, by AE title and address. A peer with a port can be sent results.
peers:
  pacs:
    ae_title: {pacs_ae_title}
    host: {pacs_host}
    port: {pacs_port}
send_to: [pacs]

# The console and DICOMweb, for this machine only. Set web.tls before you open them to a network.
{web}
# A study is analysed after this long with no new image. A lone CT waits ten times
# as long for its second phase, and nothing waits longer than max_wait_seconds.
quiet_seconds: 30
max_wait_seconds: 1800

delivery: auto  # hold: results wait for `parenchyma studies release`, as in a pilot
research_scores: {research}  # true, or a list of model names, lets research scores reach the PACS
# models: {{cf_ild: NAME}}  # a task's model, or off; see `parenchyma models`
workers: 1  # how many studies are analysed at once
device: auto  # or cpu, cuda, or one GPU such as cuda:1
palette: standard  # or paper: the colours of the results
emphysema_hu: -950  # the threshold on inspiration
trapping_hu: -856  # the threshold on expiration

# With no rules, each analyzer runs on every study that suits it. With rules, the first match decides.
# rules:
#   - name: adult chests
#     match: {{StudyDescription: ["*chest*", "*thorax*"], PatientAge: {{min: 18Y}}}}
#     hold_older_than_days: 30  # results of older studies, such as priors, wait for release
"""


def init(
    pacs: Annotated[
        str, typer.Option(metavar="AE@HOST:PORT", help="The PACS that sends studies and gets the results.")
    ],
    research: Annotated[bool, typer.Option("--research", help="Let research scores reach the PACS.")] = False,
    console: Annotated[
        bool, typer.Option("--console", help="Turn on the web console for this machine, with a new token.")
    ] = False,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Write a config file for one PACS, and say what to enter in that PACS.

    Example: parenchyma init --pacs ORTHANC@192.0.2.7:4242 --console
    """
    from node.config import load_config

    peer = _parse_peer(pacs)
    text = TEMPLATE.format(
        host=json.dumps(_local_address_for(peer)),
        pacs_ae_title=json.dumps(peer.ae_title),
        pacs_host=json.dumps(peer.host),
        pacs_port=peer.port,
        research=json.dumps(research),
        web=WEB if console else textwrap.indent(WEB, "# "),
    )
    with exit_on_error():
        _write_new(config, text, 0o666, "Edit it, or name another with --config.")
        if console:
            _write_token_file(config)
        _print_next_steps(config, load_config(config))


def _parse_peer(pacs: str) -> "DimsePeer":
    from pydantic import ValidationError

    from node.config.peers import DimsePeer

    parts = re.fullmatch(r"(?P<ae_title>.+)@\[?(?P<host>[^@\]]+)\]?:(?P<port>\d+)", pacs.strip())
    if parts is None:
        raise typer.BadParameter("Write AE@HOST:PORT, such as ORTHANC@192.0.2.7:4242.", param_hint="--pacs")
    try:
        return DimsePeer.model_validate(parts.groupdict())
    except ValidationError as error:
        advice = error.errors()[0].get("ctx", {}).get("error", "A port is a number from 1 to 65535.")
        raise typer.BadParameter(str(advice), param_hint="--pacs") from error


def _local_address_for(peer: "DimsePeer") -> str:
    """Return this machine's address on the route to the PACS. Connecting a UDP socket sends no packet."""
    try:
        found = socket.getaddrinfo(peer.address, peer.port, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError:
        typer.echo(f"Found no route to {peer.address}, so the node will listen on every address.", err=True)
        return EVERY_ADDRESS


def _write_token_file(config: Path) -> None:
    advice = "Remove it, or name another folder with --config."
    try:
        _write_new(config.with_name(TOKEN_FILE), f"{secrets.token_hex(24)}\n", 0o600, advice)
    except ConfigError:
        config.unlink()  # otherwise the existing file's token would open the console
        raise


def _write_new(path: Path, text: str, mode: int, advice_if_exists: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode, exist_ok=False)
        path.write_text(text, encoding="utf-8")
    except FileExistsError as error:
        raise ConfigError(f"{error.filename} already exists. {advice_if_exists}") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from error


def _print_next_steps(path: Path, config: "Config") -> None:
    host = socket.gethostname() if config.dicom.host == EVERY_ADDRESS else config.dicom.host
    typer.echo(f"Wrote {path}.\n\nIn the PACS, add this node, and allow it to store:")
    typer.echo(f"  AE title  {config.ae_title}\n  Host      {host}\n  Port      {config.dicom.port}\n")
    print_what_comes_back(config)
    typer.echo(f"\nTest the connection to the PACS with: parenchyma check --config {shlex.quote(str(path))}")
    typer.echo(f"Start the node with: parenchyma serve --config {shlex.quote(str(path))}")
    if web := config.web:
        typer.echo(f"Then open the console at http://{web.host}:{web.port}/ and sign in as {USER}.")
        typer.echo(f"Show the token with: cat {shlex.quote(str(path.with_name(TOKEN_FILE)))}")
