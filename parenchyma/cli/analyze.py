"""`parenchyma analyze`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from analyzers.thresholds import EMPHYSEMA_HU, TRAPPING_HU, Thresholds
from parenchyma.cli.common import Device, exit_on_error

if TYPE_CHECKING:
    from analyzers.dicom.studies import FoundStudies
    from node.config import Config

T = TypeVar("T")


def _series(phase: str) -> Any:
    text = f"The {phase}: a series number, description or UID, or a NIfTI, NRRD or MetaImage file."
    return typer.Option(metavar="SERIES", help=text, rich_help_panel="Your own choices")


def _mask(text: str) -> Any:
    return typer.Option(
        metavar="FILE", exists=True, dir_okay=False, help=text, rich_help_panel="Your own choices"
    )


def _threshold(text: str, default_hu: int) -> Any:
    return typer.Option(metavar="HU", help=text, show_default=str(default_hu))


def analyze(
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="Where the results go.")],
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH",
            exists=True,
            help="DICOM files, folders and ZIP archives, or one or two NIfTI, NRRD or MetaImage files.",
        ),
    ] = None,
    maps: Annotated[
        bool,
        typer.Option(
            "--maps", help="Also write masks, mechanics, the displacement and the warped expiration as NIfTI."
        ),
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Lift the acquisition limits. Results say which.")
    ] = False,
    dicom: Annotated[bool, typer.Option(help="Write the SR, SEG and captures.")] = True,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Take device, palette, thresholds and models from a node's YAML file."
        ),
    ] = None,
    device: Annotated[Device | None, typer.Option(help="Where to compute.", show_default="auto")] = None,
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

    Writes result.json, results.csv, report pages and DICOM objects. Each score gets a Grad-CAM page;
    research scores are always included, and marked as such. Run it again to resume.
    Exits 0 if something was done and nothing failed, 1 if anything failed, 2 on bad usage, and 3 if
    nothing was fit.
    """
    from analyzers.protocol import Options
    from node.config import chosen_models
    from parenchyma.api import closing_line, outcome_of, run_cohort
    from parenchyma.display import print_line
    from sr_templates.types import Policy

    series = _given(inspiration=inspiration, expiration=expiration)
    masks = _given(inspiration=inspiration_mask, expiration=expiration_mask, lobes=lobes)
    if expiration and expiration == (inspiration or expiration):
        raise typer.BadParameter(
            "Give --inspiration too, and let it name another series.", param_hint="--expiration"
        )
    site = _site_settings(config)
    thresholds = _thresholds(site, emphysema_hu, trapping_hu)
    options = Options(
        _present(device or site.device), force, maps, series, masks, chosen_models(site), thresholds
    )
    with _exiting_cleanly_on_signals(), closing(_find(paths or [], list(series.values()))) as found:
        if masks and len(found.studies) > 1:
            raise typer.BadParameter(f"A mask fits one study, and {len(found.studies)} were found.")
        try:
            out.mkdir(parents=True, exist_ok=True)
            records = run_cohort(found, out, options, Policy(site.palette, dicom))
        except OSError as error:
            typer.echo(f"Stopped: {error}. Put that right, then run the same command to resume.", err=True)
            raise typer.Exit(1) from error
    print_line(closing_line(records, out))
    outcomes = set(map(outcome_of, records))
    raise typer.Exit(1 if "failed" in outcomes else 0 if "done" in outcomes else 3)


def _given(**values: T | None) -> dict[str, T]:
    return {key: value for key, value in values.items() if value}


def _site_settings(config: Path | None) -> "Config":
    from node.config import Config, load_config_for_analysis

    with exit_on_error():
        return load_config_for_analysis(config) if config else Config()


def _thresholds(site: "Config", emphysema_hu: int | None, trapping_hu: int | None) -> Thresholds:
    try:
        return Thresholds(
            site.emphysema_hu if emphysema_hu is None else emphysema_hu,
            site.trapping_hu if trapping_hu is None else trapping_hu,
        )
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


@contextmanager
def _exiting_cleanly_on_signals() -> Iterator[None]:
    """These signals would otherwise end the process at once, and leave unpacked archives on disk."""
    fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for each in fatal:
        signal.signal(each, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


def _present(device: str) -> str:
    if device == Device.CUDA:
        from analyzers.devices import NoGpuError, choose_device

        try:
            choose_device(device)
        except NoGpuError as error:
            raise typer.BadParameter(str(error)) from error
    return str(device)


def _find(paths: list[Path], named: list[str]) -> "FoundStudies":
    from analyzers.dicom.studies import FoundStudies, Study, is_volume_file
    from parenchyma.api import look_through

    names = list(dict.fromkeys([*named, *map(str, paths)]))
    if not any(map(is_volume_file, names)):
        if not paths:
            raise typer.BadParameter("Give the files or folders to analyse.", param_hint="PATH")
        return look_through(paths)
    if len(names) > 2 or not all(map(is_volume_file, names)):
        raise typer.BadParameter(
            "Give one or two NIfTI, NRRD or MetaImage files of one patient, and no DICOM beside them."
        )
    if missing := [name for name in names if not Path(name).is_file()]:
        raise typer.BadParameter(f"There is no file {missing[0]}.")
    return FoundStudies([Study.of_nifti(*names)], {})


# MERGED: `parenchyma demo`.


def demo(
    out: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="Where scans and results go.")
    ] = Path("parenchyma-demo"),
) -> None:
    """Send a synthetic patient's CT pair and radiograph through a real node, and show what comes back.

    The measurements are compared with what was planted. Each study also gets a research score with Grad-CAM.
    """
    from parenchyma.demo import run_demo

    with exit_on_error():
        succeeded = run_demo(out)
    raise typer.Exit(0 if succeeded else 1)
