"""`parenchyma.analyze`, which the `analyze` command also calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import count
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from analyzers.dicom.studies import FoundStudies, is_volume_file, search_paths, volume_study
from analyzers.protocol import Options
from node.config import chosen_models
from parenchyma import arguments
from parenchyma.arguments import ArgumentError, NoStudyError
from parenchyma.display import print_line, show_record, show_unreadable, spinner
from parenchyma.output_folder import OutputFolder, StudyFolder, StudyRecord, write_tables
from parenchyma.results import Results
from sr_templates.types import Policy

if TYPE_CHECKING:
    import SimpleITK as sitk

MAX_STUDIES_SHOWN_IN_FULL = 3
_STAGES = {
    "read": "reading",
    "segment": "finding the lungs",
    "register": "registering",
    "measure": "measuring",
    "score": "scoring",
    "write": "writing",
}


class NibabelImage(Protocol):
    def get_fdata(self) -> Any: ...


Scan: TypeAlias = "str | PathLike[str] | sitk.Image | NibabelImage"


def analyze(
    scans: "Scan | Sequence[Scan] | Iterator[Scan] | None" = None,
    *,
    inspiration: "Scan | int | None" = None,
    expiration: "Scan | int | None" = None,
    inspiration_mask: "Scan | None" = None,
    expiration_mask: "Scan | None" = None,
    lobes: "Scan | None" = None,
    emphysema_hu: int | None = None,
    trapping_hu: int | None = None,
    force: bool = False,
    maps: bool = False,
    dicom: bool = True,
    device: Literal["auto", "cpu", "cuda"] | None = None,
    config: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    verbose: bool = False,
) -> Results:
    """Analyse chest CTs and radiographs. A scan that is unfit gives a declined result, not an exception.

        results = parenchyma.analyze("scans/")
        results = parenchyma.analyze(inspiration=image, expiration="ex.nii.gz", emphysema_hu=-910)

    Args:
        scans: DICOM files, folders or ZIP archives, with any number of studies. Or one or two CT volumes
            of one patient: NIfTI, NRRD or MetaImage files, or SimpleITK or nibabel images.
        inspiration: A CT volume, or the number, description or UID of a series in `scans`.
        expiration: The same for the expiration. Without these two, the phases are found from the images.
        inspiration_mask: A lung mask to use in place of ours, as a file or an image.
        expiration_mask: The same for the expiration.
        lobes: A mask of the five lobes, on the inspiration.
        emphysema_hu: The emphysema threshold on inspiration. The default is −950.
        trapping_hu: The air trapping threshold on expiration. The default is −856.
        force: Analyse scans that are outside the acquisition limits.
        maps: Also make the voxel maps, such as the Jacobian and the displacement.
        dicom: Make the DICOM objects: SR, SEG and secondary captures.
        device: Where to compute. The default, "auto", uses a GPU if there is one.
        config: A node's YAML file, for the palette, the models, and the default device and thresholds.
        out: Write each study to this folder as it finishes, and resume an earlier run there.
            Otherwise the files stay in a temporary folder for as long as the results are in use.
        verbose: Print progress and results, as the command does.

    Raises:
        FileNotFoundError: A path does not exist.
        TypeError: An argument has a wrong type.
        ArgumentError: An argument has a wrong value, or no study was found. It is a `ValueError`.
        node.errors.ConfigError: The `config` file has a wrong setting.
    """
    arguments.check_flags(force=force, maps=maps, dicom=dicom, verbose=verbose)
    out_path = None if out is None else arguments.output_path(out)
    site = arguments.read_config(config)
    thresholds = arguments.checked_thresholds(
        site.thresholds, emphysema_hu=emphysema_hu, trapping_hu=trapping_hu
    )
    chosen_device = arguments.checked_device(site.device if device is None else device)
    with TemporaryDirectory(prefix="parenchyma-") as images:
        files = arguments.InputFiles(Path(images))
        named = _given(inspiration=inspiration, expiration=expiration)
        series = {role: files.series(role, value) for role, value in named.items()}
        supplied = _given(inspiration_mask=inspiration_mask, expiration_mask=expiration_mask, lobes=lobes)
        masks = {name.removesuffix("_mask"): files.mask(name, value) for name, value in supplied.items()}
        options = Options(chosen_device, force, maps, series, masks, chosen_models(site), thresholds)
        paths = files.scans(scans)
        with closing(_find(paths, series, verbose)) as found:
            if masks and len(found.studies) > 1:
                problem = f"A mask fits one study, but {len(found.studies)} were found."
                raise ArgumentError(supplied, problem)
            output = OutputFolder(out_path)
            records = run_cohort(found, output, options, Policy(site.palette, dicom), verbose)
    if not found.studies:
        why = next(iter(found.unreadable.values()), "")
        raise NoStudyError(
            "scans", f"No DICOM study was found in {', '.join(map(str, paths))}. {why}".strip()
        )
    return Results(records, found.unreadable, output)


def run_cohort(
    found: FoundStudies, output: OutputFolder, options: Options, policy: Policy, verbose: bool
) -> dict[Path, StudyRecord]:
    """Analyse each study that has no reusable record, and return the records by their folders."""
    out, in_full = output.path, len(found.studies) <= MAX_STUDIES_SHOWN_IN_FULL
    folders = [StudyFolder(study, out, options, policy, output.is_temporary) for study in found.studies]
    records = {folder.path: folder.reusable_record() for folder in folders}
    reused = list(filter(None, records.values()))
    write_tables(out, reused, found.unreadable)
    if verbose:
        show_unreadable(found.unreadable)
        if reused:
            print_line(f"Kept from an earlier run: {len(reused)} of {len(folders)} studies.", "dim")
        for record in reused if in_full else ():
            show_record(record, out, options.thresholds, in_full=True)
    # A study that was begun and never finished may be what crashed the last run, so it goes last.
    pending = sorted(
        (each for each in folders if not records[each.path]), key=lambda each: each.path.exists()
    )
    for number, folder in enumerate(pending, len(reused) + 1):
        records[folder.path] = record = _run_study(folder, f"Study {number} of {len(folders)}", verbose)
        write_tables(out, list(filter(None, records.values())), found.unreadable)
        if verbose:
            show_record(record, out, options.thresholds, in_full=in_full)
    return {path: record for path, record in records.items() if record}


def _given(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}


def _find(paths: Sequence[Path], series: Mapping[str, str], verbose: bool) -> FoundStudies:
    if "expiration" in series and series.get("inspiration") in (None, series["expiration"]):
        raise ArgumentError("expiration", "Give the inspiration too, as a different series or image.")
    names = list(dict.fromkeys([*series.values(), *map(str, paths)]))
    if any(map(is_volume_file, names)):
        try:
            return FoundStudies([volume_study(names)], {})
        except ValueError as error:
            raise ArgumentError(["scans", *series] if paths else series, str(error)) from error
    if not paths:
        hint = f" The {' and '.join(series)} can only name series in them." if series else ""
        raise ArgumentError("scans", f"Give the files or folders to analyse.{hint}")
    with spinner("Looking for studies", verbose) as show:
        files = count(1)
        return search_paths(paths, lambda path: show(f"{next(files):,} files"))


def _run_study(folder: StudyFolder, title: str, verbose: bool) -> StudyRecord:
    with spinner(title, verbose) as show:
        return folder.run(lambda stage: show(_STAGES.get(stage, stage)))
