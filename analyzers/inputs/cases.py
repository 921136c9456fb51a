"""The chest scans behind a row of labels, examined as an analysis would."""

from collections.abc import Sequence
from pathlib import Path

from analyzers.ct.scans import ChestScans, require_chest_scans
from analyzers.dicom.studies import Study, is_volume_file, search_paths
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.protocol import Case, Options


def open_case(paths: Sequence[Path], options: Options) -> tuple[Case, ChestScans]:
    study = _nifti_study(paths) if any(map(is_volume_file, paths)) else _dicom_study(paths)
    if study.conflict:
        raise UnfitInputError(study.conflict)
    case = Case(study, options, on_stage=lambda stage: None)
    try:
        return case, require_chest_scans(case)
    except NotApplicableError as error:
        raise UnfitInputError(str(error)) from error


def _nifti_study(paths: Sequence[Path]) -> Study:
    if not all(map(is_volume_file, paths)):
        raise UnfitInputError("The case mixes NIfTI and DICOM. Give both phases in one form.")
    return Study.of_nifti(*paths)


def _dicom_study(paths: Sequence[Path]) -> Study:
    found = search_paths(paths)
    if not found.studies:
        raise UnfitInputError(" ".join(["No DICOM study was found.", *list(found.unreadable.values())[:1]]))
    if len(found.studies) > 1:
        raise UnfitInputError(f"The case holds {len(found.studies)} studies. Give each a row of its own.")
    return found.studies[0]
