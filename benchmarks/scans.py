"""The public scans in ../shared, and simulated CT pairs with known answers that are made from them."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from pydicom import dcmread
from skimage.draw import polygon

SHARED = Path(__file__).resolve().parents[2] / "shared"
CT = SHARED / "data" / "ct"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "parenchyma", "pairs")

RECIPES = {
    "copd": "",
    "healthy": "--trapping 0 --emphysema 0 --seed 2 --unnamed",
    "deep-breath": "--trapping 15 --emphysema 3 --seed 3 --ratio 2.6",
    "severe": "--trapping 35 --emphysema 25 --seed 4",
    "trapping": "--trapping 45 --emphysema 5 --seed 5",
    "emphysema": "--trapping 8 --emphysema 15 --seed 6",
}
# These start from a scan with an added layer of subpleural emphysema, which must not be read as pleural air.
SUBPLEURAL_RECIPES = {"subpleural": ("lung1-001/ct", "")} | {
    f"subpleural-{seed}": (scan, f"--emphysema {emphysema_pct} --seed {seed}")
    for scan, first_seed in (("lung1-001/ct", 11), ("lidc-0002", 16))
    for seed, emphysema_pct in enumerate((5, 12, 20, 28, 35), first_seed)
}
SHARES = ("normal_pct", "fsad_pct", "emphysema_pct", "unclassified_pct")


@dataclass(frozen=True)
class Pair:
    inspiration: Path
    expiration: Path
    landmarks: Path

    @property
    def truth(self):
        return json.loads(self.landmarks.with_name("truth.json").read_text())

    def landmark_errors_mm(self, displacement_file):
        """Let ITK apply the displacement, as another program would."""
        transform = sitk.DisplacementFieldTransform(sitk.ReadImage(displacement_file, sitk.sitkVectorFloat64))
        starts, ends = np.hsplit(np.loadtxt(self.landmarks, delimiter=",", skiprows=1), 2)
        return np.linalg.norm([transform.TransformPoint(start.tolist()) for start in starts] - ends, axis=1)


POPI = Pair(CT / "popi" / "inhale", CT / "popi" / "exhale", CT / "popi" / "landmarks.csv")
# Two inspirations of one lung. The later one is the deeper breath, but the landmarks start in the baseline.
FOLLOW_UP = Pair(
    *(CT / "follow-up" / name for name in ("baseline.nii.gz", "follow-up.nii.gz", "landmarks.csv"))
)


def simulated_pair(name):
    """Each takes two minutes and 6.5 GB to make, and is then cached."""
    if name in RECIPES:
        scan, options = CT / "lidc-0002", RECIPES[name]
    else:
        base, options = SUBPLEURAL_RECIPES[name]
        scan = awkward_scan("subpleural_emphysema", base) / "series"
    folder = _cached(name, lambda out: run_tool("make_pair.py", scan, out, *options.split()))
    return Pair(folder / "dicom" / "series2", folder / "dicom" / "series3", folder / "landmarks.csv")


def awkward_scan(kind, scan):
    return _cached(f"{kind}-{Path(scan).parts[0]}", lambda out: run_tool("awkward.py", kind, CT / scan, out))


def _cached(name, make):
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests run in parallel
        if not folder.is_dir():
            partial = CACHE / f"{name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(folder)
    return folder


def elastix(pair):
    """Register the pair with elastix, and return its mean_mm, p95_mm and seconds."""
    return json.loads(run_tool("elastix_baseline.py", pair.inspiration, pair.expiration, pair.landmarks))


def run_tool(name, *arguments):
    command = [sys.executable, "-B", SHARED / "tools" / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def contour_dice(mask_file):
    """Compare a mask of lung1-001 with the clinical contours of its lungs."""
    image, structures = sitk.ReadImage(mask_file), dcmread(CT / "lung1-001" / "rtstruct.dcm")
    found = sitk.GetArrayFromImage(image) > 0
    drawn = np.zeros_like(found)
    lungs = {roi.ROINumber for roi in structures.StructureSetROISequence if "lung" in roi.ROIName.lower()}
    for roi in (roi for roi in structures.ROIContourSequence if roi.ReferencedROINumber in lungs):
        inside = np.zeros_like(found)
        for contour in roi.ContourSequence:
            points = np.reshape(np.array(contour.ContourData, float), (-1, 3)).tolist()
            x, y, z = np.transpose([image.TransformPhysicalPointToContinuousIndex(point) for point in points])
            inside[round(z[0]), *polygon(y, x, found.shape[1:])] ^= True  # an inner contour is a hole
        drawn |= inside
    return 2 * np.count_nonzero(found & drawn) / (np.count_nonzero(found) + np.count_nonzero(drawn))
