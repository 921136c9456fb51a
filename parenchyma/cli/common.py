"""Options, error handling and signal handling that several commands share."""

import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from analyzers.devices import DEVICE_NAMES, check_device_name
from node.errors import ConfigError, StartError, UnknownStudyError

if TYPE_CHECKING:
    from node.config import Config

DEFAULT_CONFIG = Path("parenchyma.yaml")
ConfigFile = Annotated[Path, typer.Option("--config", metavar="FILE", help="The node's YAML file.")]
STUDY_HELP = "A Study Instance UID or an accession number."
StudyArgument = Annotated[str, typer.Argument(metavar="STUDY", help=STUDY_HELP)]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]


def _parse_device(name: str) -> str:
    try:
        return check_device_name(name)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


DEVICE_OPTION = typer.Option(
    parser=_parse_device, metavar="NAME", help=f"Where to compute: {DEVICE_NAMES}.", show_default="auto"
)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print an expected error without a traceback. Exit with code 2 for a wrong config, and 1 otherwise."""
    try:
        yield
    except (ConfigError, StartError, UnknownStudyError) as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(2 if isinstance(error, ConfigError) else 1) from error


def fail(message: str, code: int = 1) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(code)


def confirm(question: str, *, yes: bool) -> None:
    if not yes:
        typer.confirm(question, abort=True)


def print_what_comes_back(config: "Config") -> None:
    from analyzers.protocol import installed_analyzers
    from parenchyma.cli.config_summary import summarize_config

    typer.echo("\n".join(summarize_config(config, installed_analyzers())))


class SignalQueue:
    """Collects the signals that stop or reload a long-running command."""

    def __init__(self) -> None:
        self._received: deque[int] = deque()  # a handler that set an Event could deadlock on its lock
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: self._received.append(number))

    def next(self) -> int:
        while not self._received:
            time.sleep(0.1)
        return self._received.popleft()
