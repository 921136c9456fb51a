"""Measures follow-up: `python -m benchmarks.follow_up [verdicts] [signature] [example]`."""

import sys
import time
from collections import defaultdict
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from analyzers.change import Change, describe_change
from analyzers.ct import measures
from analyzers.ct.region_measures import hu_counts, inspiratory_measures
from analyzers.ct.segments import LUNGS
from analyzers.ct.visit import cumulative_pct
from analyzers.dicom.stacks import find_stacks, read_volume
from analyzers.dicom.studies import find_studies
from analyzers.follow_up import MAX_VOLUME_RATIO, compare
from analyzers.lungs.coarse import VOXEL_MM
from analyzers.lungs.segmentation import find_lungs
from analyzers.phantom.pair import SMALL, make_pair
from analyzers.resampling import resample_labels
from analyzers.signature import chest_signature, difference_mm, is_same_chest
from analyzers.visits import Visit
from analyzers.volume_files import read_labels, read_scan
from benchmarks.scans import CT, awkward_scan, simulated_pair
from tests.chests import chest_of, phase_of, sides_of
from tests.follow_up import rescans

REAL_SCANS = ("lidc-0002", "lidc-1011-contrast", "lung1-001/ct", "kernels", "consolidation", "popi")
EXAMPLE = ("baseline", "follow-up")
CHANGED_MAPS = 50


def volumes_in(folder):
    return [read_volume(stack) for study in find_studies(folder) for stack in find_stacks(study)[0]]


def lungs_of(volume):
    return find_lungs(chest_of(volume))


def verdicts():
    """Return whether every simulated rescan got the right verdict."""
    is_right = True
    for name, scan in (
        ("Phantom", make_pair(SMALL).inspiration),
        ("lidc-0002", *volumes_in(CT / "lidc-0002")),
    ):
        lungs = sides_of(scan) > 0
        cases = {
            "first": (lambda s, _: s, None),
            "10 HU more noise": (lambda s, _: rescans.with_noise(s, 10), False),
            "25 HU more noise": (lambda s, _: rescans.with_noise(s, 25), False),
            "15 % deeper": (lambda s, m: rescans.with_breath(s, m, 1.15), False),
            "15 % shallower": (lambda s, m: rescans.with_breath(s, m, 0.85), False),
            "6 points of emphysema": (lambda s, m: rescans.with_emphysema(s, m, 6), True),
        }
        first = None
        for case, (rescan, expected) in cases.items():
            with TemporaryDirectory() as folder:
                visit = rescans.visit_of(
                    rescan(scan, lungs), Path(folder), "20220101" if first else "20200101"
                )
            if result := compare([visit], [first := first or visit]):
                is_right &= result.changed is expected
                shape_mm = difference_mm(first.signature, visit.signature)
                print(f"{name}, {case}: changed {result.changed}, signatures {shape_mm:.2f} mm apart")
                print("   ", result.reason or describe(Change(first, visit)), flush=True)
    return is_right


def describe(change):
    return "; ".join(
        f"{measure.label} {np.diff(change.values(measure))[0]:+.1f} unadjusted, {found[0]:+.1f} adjusted "
        f"({min(found):+.1f} to {max(found):+.1f})"
        for measure, found in change.estimates.items()
    )


def example_visit(name, date):
    """These scans are cropped to one lung, which the analyzers decline, so use their own masks."""
    scan = read_scan(CT / "follow-up" / f"{name}.nii.gz")
    phase = phase_of(
        scan, (read_labels(CT / "follow-up" / f"{name}-lung.nii.gz", scan.grid) > 0).view(np.uint8)
    )
    values = inspiratory_measures(
        hu_counts(phase, phase.lung_voxels(phase.lungs))[LUNGS[0]], scan.grid.voxel_ml
    )
    shape = chest_signature(
        resample_labels(phase.lungs, scan.grid, scan.grid.with_spacing(VOXEL_MM)).numpy(), VOXEL_MM
    )
    figures = {"whole_lung": {measure.key: float(value) for measure, value in values.items() if measure.code}}
    visit = Visit(name, date, "", "example", "", "", "", shape, figures)
    return replace(visit, cumulative_pct=cumulative_pct(phase), thresholds_hu=(-950,))


def example():
    visits = list(map(example_visit, EXAMPLE, ("2020-01-01", "2021-01-01")))  # the true dates are not known
    change = Change(*visits)
    print(*(visit.figures for visit in visits), describe(change), sep="\n")
    print(describe_change(visits, []).summary, change.limits[measures.PERC15])
    return True


def changed_masks(sides):
    """Yield the mask as it might be at another visit."""
    centre = np.array(sides.shape) / 2 + 8

    def moved(matrix):
        return ndimage.affine_transform(np.pad(sides, 8), matrix, centre - matrix @ centre, order=0)

    cos, sin = np.cos(np.radians(5)), np.sin(np.radians(5))
    roll, pitch = [[1, 0, 0], [0, cos, -sin], [0, sin, cos]], [[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]
    yield "20 % shallower", moved(np.diag(0.8 ** -np.array((0.6, 0.27, 0.13))))
    yield "turned 5° about two axes", moved(np.matmul(roll, pitch))
    yield "6 mm slices", sides[1::3].repeat(3, 0)
    z, y, x = np.ogrid[tuple(map(slice, sides.shape))]
    right = np.argwhere(sides == 1)
    back = right[:, 1].max()
    yield "20 mm of effusion on one side", sides * ~((sides == 1) & (y > back - 20 / VOXEL_MM))
    upper = right[right[:, 0] == right[:, 0].max() - round(50 / VOXEL_MM)]
    at = upper[upper[:, 2].argmin()]
    yield (
        "a 60 mm mass at the pleura",
        sides * ((z - at[0]) ** 2 + (y - at[1]) ** 2 + (x - at[2]) ** 2 > (30 / VOXEL_MM) ** 2),
    )


def signature():
    people = {name: [lungs_of(each).sides.numpy() for each in volumes_in(CT / name)] for name in REAL_SCANS}
    start = time.process_time()
    shapes = {name: [chest_signature(each, VOXEL_MM) for each in masks] for name, masks in people.items()}
    print(f"{(time.process_time() - start) / sum(map(len, shapes.values())):.3f} s for each signature")
    shapes["follow-up"] = [example_visit(name, "").signature for name in EXAMPLE]
    for name, each in shapes.items():
        report(f"One person, {name}", list(combinations(each, 2)))
    report("Real scans of two people", [(a[0], b[0]) for a, b in combinations(shapes.values(), 2)])
    for name in ("copd", "severe", "healthy"):
        pair = simulated_pair(name)
        for phase, folder in (("inspiration", pair.inspiration), ("expiration", pair.expiration)):
            made = rescans.signature_of(*volumes_in(folder))
            report(f"lidc-0002 and the {phase} of the pair {name}", [(shapes["lidc-0002"][0], made)])
    for kind in ("basal_fibrosis", "subpleural_emphysema"):
        made = rescans.signature_of(*volumes_in(awkward_scan(kind, "lung1-001/ct")))
        report(f"lung1-001 with and without {kind}", [(shapes["lung1-001/ct"][0], made)])

    maps, changed = [], defaultdict(list)
    for number, path in enumerate(sorted((CT / "lobes").glob("*.nii.gz"))):
        sides = lobe_map_sides(path)
        maps.append((chest_signature(sides, VOXEL_MM), np.log(np.count_nonzero(sides))))
        for how, mask in changed_masks(sides) if number < CHANGED_MAPS else ():
            changed[how].append((maps[-1][0], chest_signature(mask, VOXEL_MM)))
    for how, pairs in changed.items():
        report(f"One lobe map, {how}", pairs)
    near = [(a, b) for (a, v), (b, w) in combinations(maps, 2) if abs(v - w) <= np.log(MAX_VOLUME_RATIO)]
    report("Two lobe maps whose volumes could be compared", near)
    report("The same, right lung only", [({"right": a["right"]}, b) for a, b in near[::10] if "right" in a])
    return True


def lobe_map_sides(path):
    image = sitk.ReadImage(path)
    sides = np.array([0, 1, 1, 1, 2, 2], np.uint8)[sitk.GetArrayViewFromImage(image)]
    step = VOXEL_MM / image.GetSpacing()[0]
    return sides[np.ix_(*(np.arange(0, count - 1, step).round().astype(int) for count in sides.shape))]


def report(title, pairs):
    if usable := [(a, b) for a, b in pairs if a.keys() & b.keys()]:
        found_mm = [difference_mm(*pair) for pair in usable[:: len(usable) // 2000 + 1]]
        spread = f"{np.min(found_mm):.2f} to {np.max(found_mm):.2f} mm, median {np.median(found_mm):.2f}"
        print(
            f"{title}: {sum(is_same_chest(*pair) for pair in usable)} of {len(pairs)} linked; {spread}",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (verdicts, signature, example)}
    sys.exit(not all([parts[name]() for name in sys.argv[1:] or parts]))  # noqa: C419 - run every part
