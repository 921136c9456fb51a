"""Cases that a labels file may name, and that the node never receives."""

from collections.abc import Sequence

from analyzers.dicom.studies import is_nifti
from analyzers.models.card import InputSpec
from analyzers.radiograph.loading import _FORMATS_BY_SUFFIX
from analyzers.training.labels import Row


def count_pictures(rows: Sequence[Row], spec: InputSpec) -> int:
    """Count the picture files, which skip the checks that a DICOM radiograph must pass."""
    paths = (row.paths[0] for row in rows if spec.kind == "radiograph")
    return sum(path.suffix.lower() in _FORMATS_BY_SUFFIX and not path.is_dir() for path in paths)


def count_ready_maps(rows: Sequence[Row], spec: InputSpec) -> int:
    """Count the response maps, which skip our segmentation and registration, and may be simulated."""
    return sum(spec.kind == "prm" and len(row.paths) == 1 and is_nifti(row.paths[0]) for row in rows)
