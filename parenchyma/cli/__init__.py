"""The `parenchyma` command. Subcommands import slow libraries only when they run, so `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from analyzers.product import VERSION
from node.tuning import set_environment
from parenchyma.cli.analyze import analyze, demo
from parenchyma.cli.check import check
from parenchyma.cli.decisions import cancel, choose, resume, send
from parenchyma.cli.evaluate import evaluate
from parenchyma.cli.fetch import fetch
from parenchyma.cli.init import init
from parenchyma.cli.ledger import backup, move_ledger
from parenchyma.cli.models import models
from parenchyma.cli.serve import serve, worker
from parenchyma.cli.studies import audit, delete, studies
from parenchyma.cli.train import train

# Rich's tracebacks can show local variables, and so patient details.
app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
for command in (demo, analyze, init, check, serve, worker, backup, move_ledger, train, evaluate):
    app.command()(command)
for subcommand in (choose, send, cancel, resume, fetch, delete, audit):
    studies.command()(subcommand)
app.add_typer(models, name="models")
app.add_typer(studies, name="studies")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"parenchyma {VERSION}")
        raise typer.Exit


@app.callback()
def main(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A DICOM node for lung analysis: chest CT and radiographs in, reports back to your PACS.

    Start with `parenchyma demo`.
    """
    is_own_process = Path(sys.argv[0]).name == "parenchyma"  # and not a script that calls `app`
    set_environment(may_restart=is_own_process and context.invoked_subcommand == "analyze")
