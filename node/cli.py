"""The `parenchyma` command."""

import typer

from node.commands.init import init
from node.commands.serve import serve
from node.commands.studies import studies

app = typer.Typer(help="A DICOM node for quantitative lung CT.", no_args_is_help=True)
app.command()(init)
app.command()(serve)
app.add_typer(studies, name="studies")
