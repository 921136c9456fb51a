"""How often dense lung is reported, and how far its volume is off, with and without planted lesions.

Run as `python -m benchmarks.dense_lung`. The lesions share no code with those that the network learnt from.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from scipy.ndimage import binary_dilation

from analyzers.dicom.stacks import find_stacks, read_volume
from analyzers.dicom.studies import find_studies
from analyzers.geometry import Grid, Source, Volume
from analyzers.lungs.parts import SIDE_OF_LOBE
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.resampling import resample_labels
from benchmarks.scans import CT
from tests.chests import dense_lung_of, sides_of
from tools.lobes.maps import MAP_VOXEL_MM, read_map, split_maps

HEALTHY = ("lidc-0002", "lidc-1011-contrast")
OTHERS = ("consolidation", "lung1-001/ct", "kernels/soft", "kernels/sharp", "popi/inhale", "popi/exhale")
LUNG_HU, TISSUE_HU = -850, 35


def planted_lesions(sides, grid, random):
    """Yield each lesion's name and mask. It takes the voxels of one lung that come first in some order."""
    for kind, volume_ml in (("mass", 50), ("mass", 150), ("mass", 300), ("layer", 150), ("layer", 400)):
        lung = sides == random.choice([RIGHT, LEFT])
        voxels = np.argwhere(lung)
        if len(voxels) * grid.voxel_ml < 2 * volume_ml:
            continue
        if kind == "mass":
            centre = random.choice(np.argwhere(lung & binary_dilation(~lung)))
            order = np.square((voxels - centre) * grid.spacing_zyx_mm).sum(1)
        else:
            order = voxels * grid.spacing_zyx_mm @ (0.2, -1, 0)  # from the back, and thicker at the base
        lesion = np.zeros_like(lung)
        lesion[*voxels[np.argsort(order)[: round(volume_ml / grid.voxel_ml)]].T] = True
        yield f"{kind} of {volume_ml} mL", lesion


def compare(dense, lesion, grid):
    """Return the true and the reported volume in mL, and the Dice coefficient."""
    found = dense.sides > 0 if dense else np.zeros_like(lesion)
    true, reported, both = (np.count_nonzero(mask) for mask in (lesion, found, lesion & found))
    return true * grid.voxel_ml, reported * grid.voxel_ml, 2 * both / max(true + reported, 1)


def map_trials(lobes, random):
    """A map has no scan, so everything around its lungs is soft tissue, which rules nothing out."""
    lobes = np.pad(lobes, 6)
    grid = Grid(lobes.shape, (2 * MAP_VOXEL_MM,) * 3, (0, 0, 0))
    sides = SIDE_OF_LOBE[lobes]

    def trial(lesion, kept):
        volume = Volume(np.where(kept, LUNG_HU, TISSUE_HU).astype(np.int16), grid, Source("", ""))
        return compare(dense_lung_of(volume, kept), lesion, grid)

    yield "none", trial(np.zeros(sides.shape, bool), sides)
    yield (
        "one lung removed",
        trial(np.zeros(sides.shape, bool), sides * (sides == random.choice([RIGHT, LEFT]))),
    )
    for name, lesion in [*planted_lesions(sides, grid, random), ("lobe", lobes == random.integers(1, 6))]:
        yield name, trial(lesion, sides * ~lesion)


def scan_trials(volume, random):
    grid = volume.grid.with_spacing(2)
    volume = Volume(
        resample_labels(torch.from_numpy(volume.hu), volume.grid, grid).numpy(), grid, volume.source
    )
    sides = sides_of(volume)
    for _ in range(2):
        for name, lesion in planted_lesions(sides, grid, random):
            changed = replace(volume, hu=volume.hu.copy())
            # Blur darkens the tissue next to a lung, which would leave a line around the lesion.
            painted = lesion | binary_dilation(lesion) & (sides == 0) & (volume.hu < TISSUE_HU)
            changed.hu[painted] = random.normal(TISSUE_HU, 15, np.count_nonzero(painted))
            yield name, compare(dense_lung_of(changed, sides_of(changed)), lesion, grid)


def summarize(title, trials):
    by_lesion = defaultdict(list)
    for name, trial in trials:
        by_lesion[name].append(trial)
    for name, rows in by_lesion.items():
        true_ml, reported_ml, dice = np.transpose(rows)
        said = reported_ml > 0
        line = f"{title}, {name}: reported in {said.sum()} of {len(rows)}"
        if said.any():
            errors_ml = (reported_ml - true_ml)[said]
            low, median, high = np.percentile(errors_ml, (10, 50, 90))
            line += f"; error {median:+.0f} mL ({low:+.0f} to {high:+.0f}), Dice {np.median(dice[said]):.2f}"
        print(line, flush=True)


def read_scan(name):
    ((stack,), _) = find_stacks(*find_studies([CT / name]))
    return read_volume(stack)


def real_scans():
    for name in (*HEALTHY, *OTHERS):
        volume = read_scan(name)
        dense = dense_lung_of(volume, sides_of(volume))
        print(name, {side: round(ml) for side, ml in dense.volumes_ml.items()} if dense else "no remark")


def lesions_in_scans():
    random = np.random.default_rng(0)
    summarize("Scans", (trial for name in HEALTHY for trial in scan_trials(read_scan(name), random)))


def lesions_in_maps():
    random = np.random.default_rng(0)
    maps = (read_map(path)[::2, ::2, ::2] for path in split_maps(CT.parent)[1])
    summarize("Maps", (trial for lobes in maps for trial in map_trials(lobes, random)))


if __name__ == "__main__":
    real_scans()
    lesions_in_scans()
    lesions_in_maps()
