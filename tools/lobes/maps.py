"""Reads the lobe label maps that the lung networks learn from, and sets the test maps aside."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk

from analyzers.geometry import Labels

MAP_VOXEL_MM = 1.5
TUNING_MAPS = 20  # the lobe networks leave out the last training maps, for choosing the segmenter's constants
CREDIT = "Trained on lobe label maps of the TotalSegmentator data set (Wasserthal et al. 2023, CC BY 4.0)."


def split_maps(data: Path) -> tuple[list[Path], list[Path]]:
    """Return the maps in DATA/ct/lobes that may be trained and tuned on, and the 60 for the final test."""
    paths = sorted((data / "ct" / "lobes").glob("*.nii.gz"))
    test = sorted({*paths[::6], paths[-2]})
    return [path for path in paths if path not in test], test


def read_map(path: Path) -> Labels:
    """Return labels 1 to 5, with the axes of a `Grid`: towards the head, the back and the patient's left."""
    return np.asarray(sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), "LPS")), np.uint8)
