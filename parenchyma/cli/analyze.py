"""`parenchyma analyze` and `parenchyma demo`: the two commands that need no PACS and no config."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from analyzers.thresholds import EMPHYSEMA_HU, TRAPPING_HU
from node.tuning import tune_process
from parenchyma.cli.common import DEVICE_OPTION, exit_on_error, fail

_PANEL = "Choosing series and masks"


def _series(phase: str) -> Any:
    text = f"The {phase}: a series number, description or UID, or a NIfTI, NRRD or MetaImage file."
    return typer.Option(metavar="SERIES", help=text, rich_help_panel=_PANEL)


def _mask(text: str) -> Any:
    return typer.Option(metavar="FILE", exists=True, dir_okay=False, help=text, rich_help_panel=_PANEL)


def _threshold(text: str, default_hu: int) -> Any:
    return typer.Option(metavar="HU", help=text, show_default=str(default_hu))


def analyze(
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="Where the results go.")],
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH",
            exists=True,
            help="DICOM files, folders and ZIP archives; one or two NIfTI, NRRD or MetaImage files; or a CSV "
            "or XLSX manifest with the columns id, inspiration, expiration, and optionally date, "
            "inspiration_mask, expiration_mask and lobes.",
        ),
    ] = None,
    maps: Annotated[
        bool,
        typer.Option(
            "--maps", help="Also write masks, mechanics, the displacement and the warped expiration as NIfTI."
        ),
    ] = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Lift the acquisition limits. Each result lists those that were lifted."
        ),
    ] = False,
    dicom: Annotated[bool, typer.Option(help="Write the SR, SEG and captures.")] = True,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Take device, palette, thresholds and models from a node's YAML file."
        ),
    ] = None,
    device: Annotated[str | None, DEVICE_OPTION] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Analyse N studies at once, each in a process of its own."),
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(metavar="K/N", help="Analyse part K of N, counted from 1. All parts share one --out."),
    ] = None,
    emphysema_hu: Annotated[
        int | None, _threshold("Emphysema is at or below this on inspiration.", EMPHYSEMA_HU)
    ] = None,
    trapping_hu: Annotated[
        int | None, _threshold("Air trapping is at or below this on expiration.", TRAPPING_HU)
    ] = None,
    inspiration: Annotated[str | None, _series("inspiration")] = None,
    expiration: Annotated[str | None, _series("expiration")] = None,
    inspiration_mask: Annotated[Path | None, _mask("A mask of the inspiration's lungs.")] = None,
    expiration_mask: Annotated[Path | None, _mask("A mask of the expiration's lungs.")] = None,
    lobes: Annotated[Path | None, _mask("A mask of the five lobes, on the inspiration.")] = None,
) -> None:
    """Analyse the chest CTs and radiographs in files and folders, with no PACS.

    Writes result.json, results.csv, studies.csv, pages and DICOM objects. Each score gets a Grad-CAM page;
    research scores are always included, and marked as such. Run it again to resume.
    Exits 0 if something was done and nothing failed, 1 if anything failed, 2 on bad usage, and 3 if
    no scan was fit for analysis. A shard exits 0 unless one of its studies failed.
    """
    tune_process()
    from parenchyma import api
    from parenchyma.arguments import ArgumentError, NoStudyError
    from parenchyma.display import describe_outcomes, print_line

    try:
        with exit_on_error(), _exit_cleanly_on_signals():
            results = api.analyze(
                paths,
                inspiration=inspiration or None,
                expiration=expiration or None,
                inspiration_mask=inspiration_mask,
                expiration_mask=expiration_mask,
                lobes=lobes,
                emphysema_hu=emphysema_hu,
                trapping_hu=trapping_hu,
                force=force,
                maps=maps,
                dicom=dicom,
                device=device,
                config=config,
                out=out,
                workers=workers,
                shard=shard,
                verbose=True,
            )
    except NoStudyError as error:
        print_line(f"No DICOM study was found. {error.advice}".strip())
        raise typer.Exit(3) from error
    except ArgumentError as error:
        flags = ["PATH" if name == "scans" else f"--{name.replace('_', '-')}" for name in error.arguments]
        raise typer.BadParameter(error.problem, param_hint=" and ".join(flags)) from error
    except OSError as error:
        if isinstance(error, FileNotFoundError) and error.filename in {inspiration, expiration, config} - {
            None
        }:
            raise typer.BadParameter(f"There is no file {error.filename}.") from error
        fail(f"Stopped: {error}. Correct that, then run the same command to resume.")
    outcomes, figures = results.outcomes, f"{out / 'results.csv'} and {out / 'result.json'}"
    print_line(f"{describe_outcomes(outcomes)} The figures are in {figures}.")
    print_line(f"Each study's outcome is in {out / 'studies.csv'}.")
    if results.unfinished:
        print_line(f"The tables are not complete. Studies left for other shards: {results.unfinished:,}.")
    raise typer.Exit(1 if "failed" in outcomes else 0 if "done" in outcomes or shard else 3)


@contextmanager
def _exit_cleanly_on_signals() -> Iterator[None]:
    """These signals would otherwise end the process at once, and leave unpacked archives on disk."""
    fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for each in fatal:
        signal.signal(each, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


def demo(
    out: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="Where scans and results go.")
    ] = Path("parenchyma-demo"),
) -> None:
    """Send a synthetic patient's CT pair and radiograph through a real node, and show what comes back.

    The measurements are shown beside the known values. Each study also gets a research score with Grad-CAM.
    """
    from parenchyma.demo import run_demo

    with exit_on_error():
        succeeded = run_demo(out)
    raise typer.Exit(0 if succeeded else 1)
