"""`parenchyma.analyze`, which the `analyze` command also calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from analyzers.dicom.studies import FoundStudies, is_volume_file, search_paths, volume_study
from analyzers.protocol import Options
from node.config import chosen_models
from parenchyma import arguments
from parenchyma.arguments import ArgumentError, NoStudyError
from parenchyma.cohort import Cohort
from parenchyma.display import spinner
from parenchyma.manifest import EXAMPLE_HEADER
from parenchyma.output_folder import RECORD_NAME, OutputFolder, StudyFolder
from parenchyma.results import Results
from sr_templates.types import Policy

if TYPE_CHECKING:
    import SimpleITK as sitk

NIFTI_ADVICE = (
    "A NIfTI, NRRD or MetaImage file does not say whose scan it is. To analyse a folder of them, write a CSV "
    f"file with the columns {EXAMPLE_HEADER} and a row for each study, and give it in place of the folder."
)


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
    device: str | None = None,
    config: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    workers: int | None = None,
    shard: str | None = None,
    verbose: bool = False,
) -> Results:
    """Analyse chest CTs and radiographs. A scan that is unfit gives a declined result, not an exception.

        results = parenchyma.analyze("scans/")
        results = parenchyma.analyze(inspiration=image, expiration="ex.nii.gz", emphysema_hu=-910)

    Args:
        scans: DICOM files, folders or ZIP archives, with any number of studies. Or one or two CT volumes
            of one patient: NIfTI, NRRD or MetaImage files, or SimpleITK or nibabel images.
            Or a CSV or XLSX manifest, with the columns id, inspiration and expiration.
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
        device: "cpu", "cuda", or one GPU such as "cuda:1". The default, "auto", uses a GPU if there is one.
        config: A node's YAML file, for the palette, the models, and the default device and thresholds.
        out: Write each study to this folder as it finishes, and resume an earlier run there.
            Otherwise the files stay in a temporary folder for as long as the results are in use.
        workers: Analyse this many studies at once, each in a child process. By default there is no child.
        shard: As "2/8": analyse only that part of the studies, into an `out` that all eight parts share.
        verbose: Print progress and results, as the command does.

    Raises:
        FileNotFoundError: A path does not exist.
        TypeError: An argument has a wrong type.
        ArgumentError: An argument has a wrong value, or no study was found. It is a `ValueError`.
        node.errors.ConfigError: The `config` file has a wrong setting.
    """
    arguments.check_flags(force=force, maps=maps, dicom=dicom, verbose=verbose)
    out_path = None if out is None else arguments.output_path(out)
    workers, part = arguments.checked_workers(workers), arguments.checked_shard(shard, out_path)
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
        options = Options(
            device=chosen_device,
            force=force,
            maps=maps,
            series=series,
            masks=masks,
            models=chosen_models(site),
            thresholds=thresholds,
        )
        paths = files.scans(scans)
        rows = arguments.manifest_rows(paths, named | supplied)
        with closing(FoundStudies([], {}) if rows else _find(paths, series, verbose)) as found:
            if masks and len(found.studies) > 1:
                problem = f"A mask fits one study, but {len(found.studies)} were found. Use a manifest."
                raise ArgumentError(supplied, problem)
            output = OutputFolder(out_path)
            settings = output.path, options, Policy(site.palette, dicom), output.is_temporary
            folders = [StudyFolder(row.study, *settings, row) for row in rows]
            folders += [StudyFolder(study, *settings) for study in found.studies]
            tables = Cohort(folders, _without_maps(found, options), output.path, part, verbose).run(workers)
    if not folders:
        why = next(iter(found.unreadable.values()), "")
        advice = NIFTI_ADVICE if any(map(is_volume_file, found.unreadable)) else ""
        problem = f"No DICOM study was found in {', '.join(map(str, paths))}. {why} {advice}"
        error = NoStudyError("scans", problem.strip())
        error.advice = advice
        raise error
    return Results(tables, output)


def _without_maps(found: FoundStudies, options: Options) -> FoundStudies:
    """A supplied mask, or a map from an earlier run, may lie among the scans. It is no unreadable scan."""
    masks = {path.resolve() for path in options.masks.values()}
    scans = {
        path: why
        for path, why in found.unreadable_scans.items()
        if not (is_volume_file(path) and (path.resolve() in masks or path.with_name(RECORD_NAME).exists()))
    }
    return replace(found, unreadable_scans=scans)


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
