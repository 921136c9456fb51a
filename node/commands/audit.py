"""`parenchyma studies audit`."""

import json
from datetime import datetime
from typing import Annotated

import typer

from node.commands.ledger_access import opened
from parenchyma.cli.common import DEFAULT_CONFIG, ConfigFile


def audit(
    study: Annotated[
        str | None, typer.Argument(metavar="[STUDY]", help="A Study Instance UID or an accession number.")
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    actor: Annotated[str | None, typer.Option(metavar="NAME", help="An AE title, or a user's name.")] = None,
    since: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], metavar="DATE", help="Such as 2024-01-31.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line.")] = False,
) -> None:
    """Show who sent, read, released, retried or deleted what, oldest first."""
    from analyzers.input_checks import printable
    from node.ledger.audit import entries

    with opened(config) as site, site.ledger.read() as ledger:
        row = None
        for row in entries(ledger, study, actor, since):
            at = row.at.astimezone().isoformat(timespec="seconds")
            if as_json:
                entry = {"at": at, "actor": row.actor, "action": row.action, "study": row.study_uid}
                typer.echo(json.dumps(entry | {"detail": row.detail}))
            else:
                line = f"{at}  {row.actor:16}  {row.action:9}  {row.study_uid or '-'}  {row.detail}"
                typer.echo(printable(line).rstrip())
    if row is None:
        advice = " A deleted study is found only by its UID." if study else ""
        typer.echo(f"No entry matches.{advice}", err=True)
