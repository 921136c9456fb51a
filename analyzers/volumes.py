"""A CT scan in memory, and the files it came from."""

from dataclasses import dataclass
from pathlib import Path

from analyzers.geometry import Grid, Hounsfield, Triple

# Voxels outside the reconstructed field. Below any real value, so no threshold for lung may include it.
PADDING_HU = -2048


@dataclass(frozen=True, slots=True)
class Frame:
    """One stored slice: a whole file, or a frame of an enhanced one."""

    path: Path
    sop_class_uid: str
    sop_instance_uid: str
    number: int | None  # from 1, in a multi-frame file
    position_lps_mm: Triple  # ImagePositionPatient


@dataclass(frozen=True)
class Source:
    """A scan that a result was made from. A NIfTI file has its name as `uid`, and no frames."""

    uid: str
    label: str  # 'series 2 "Thorax"'
    acquisition: str = ""  # "1.25 mm, STANDARD"
    frames: tuple[Frame | None, ...] = ()  # one for each z of the grid; None where a slice is missing
    image_orientation: tuple[float, ...] = (1, 0, 0, 0, 1, 0)  # ImageOrientationPatient


@dataclass(frozen=True)
class Volume:
    hu: Hounsfield
    grid: Grid
    source: Source
