"""Cases that a labels file may name, and that the node never receives."""

from collections.abc import Sequence

from analyzers.dicom.studies import is_volume_file
from analyzers.models.card import InputSpec
from analyzers.radiograph.loading import is_picture
from analyzers.training.labels import Row


def count_pictures(rows: Sequence[Row], spec: InputSpec) -> int:
    """Count the picture files, which skip the checks that a DICOM radiograph must pass."""
    return sum(spec.kind == "radiograph" and is_picture(row.paths[0]) for row in rows)


def count_ready_maps(rows: Sequence[Row], spec: InputSpec) -> int:
    """Count the response maps, which skip our segmentation and registration, and may be simulated."""
    return sum(spec.kind == "prm" and len(row.paths) == 1 and is_volume_file(row.paths[0]) for row in rows)
