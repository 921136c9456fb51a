"""Accuracy and time of the lobe segmenter. Run it alone: python -m benchmarks.lobes"""

import argparse
import csv
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import KDTree

from analyzers.dicom.stacks import find_stacks, read_volume
from analyzers.dicom.studies import find_studies
from analyzers.geometry import Grid, Source, Volume
from analyzers.lungs.fissures import LOBES_ON_EITHER_SIDE
from analyzers.lungs.parts import SIDE_OF_LOBE
from benchmarks.runs import Scoreboard
from benchmarks.scans import CT, SHARED
from tests.chests import lobes_found, sides_of
from tools.lobes import synthesis
from tools.lobes.maps import MAP_VOXEL_MM, TUNING_MAPS, read_map, split_maps

LOBES = ("right upper", "right middle", "right lower", "left upper", "left lower")
DICE_TARGETS = {1.25: (0.96, 0.92, 0.96, 0.96, 0.96), 2.5: (0.94, 0.85, 0.94, 0.94, 0.94)}
MARKED_SCANS = ("lidc-0002", "consolidation", "lidc-1011-contrast", "lung1-001")


def synthesised_scans(labels, rng):
    """Yield the same lungs at each slice thickness, with their true lobes."""
    lungs = [
        synthesis.make_anatomy(labels, lobes, rng) for lobes in (synthesis.RIGHT_LOBES, synthesis.LEFT_LOBES)
    ]
    hu = torch.minimum(*(synthesis.lung_hu(lung, torch.zeros(()), rng) for lung in lungs))
    for thickness_mm in DICE_TARGETS:
        slices, positions = synthesis.scanned(hu, thickness_mm, rng)
        grid = Grid(tuple(slices.shape), (thickness_mm, MAP_VOXEL_MM, MAP_VOXEL_MM), (0, 0, 0))
        yield Volume(slices.round().short().numpy(), grid, Source("", "")), labels[positions.round().long()]


def dice_by_lobe(found, truth):
    table = np.bincount((6 * found + truth).ravel(), minlength=36).reshape(6, 6)
    return (2 * table.diagonal() / (table.sum(0) + table.sum(1)))[1:]


def real_scans(name):
    """Yield each stack of a public scan with our lung mask."""
    for study in find_studies(CT / name):
        for stack in find_stacks(study)[0]:
            yield with_lungs(read_volume(stack))


def with_lungs(volume):
    return volume, sides_of(volume)


def thick_copy(volume):
    """Average the slices in pairs."""
    pairs = volume.hu[: len(volume.hu) // 2 * 2].reshape(-1, 2, *volume.hu.shape[1:])
    (step_mm, *pixel_mm), origin = volume.grid.spacing_zyx_mm, tuple(volume.grid.to_lps_mm([0.5, 0, 0]))
    hu = pairs.sum(1, np.int16) // 2
    grid = replace(
        volume.grid, shape_zyx=hu.shape, spacing_zyx_mm=(2 * step_mm, *pixel_mm), origin_lps_mm=origin
    )
    return replace(volume, hu=hu, grid=grid)


def marked_distances_mm(name, labels, grid):
    """Return the distances from each fissure's model-labelled points to the faces between its lobes."""
    with Path(__file__).with_name("fissure_points.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["scan"] == name]
    distances_mm = {}
    for fissure, (first, second) in LOBES_ON_EITHER_SIDE.items():
        points = [
            [float(row[f"{axis}_mm"]) for axis in "xyz"]
            for row in rows
            if row["fissure"] == fissure.name.lower()
        ]
        if points:
            signs = np.array([(lobe in first) - (lobe in second) for lobe in range(6)], np.int8)[labels]
            faces = [
                np.argwhere(abs(np.diff(signs, axis=axis)) == 2) + np.eye(3)[axis] / 2 for axis in range(3)
            ]
            distances_mm[fissure] = KDTree(grid.to_lps_mm(np.concatenate(faces))).query(points)[0]
    return distances_mm


def largest_volume_difference_pct(first, second):
    """Compare two (lobes, grid) of one chest, lobe by lobe, as a percentage of that lobe's lung."""
    first_ml, second_ml = (
        np.bincount(found.labels.ravel(), minlength=6) * grid.voxel_ml for found, grid in (first, second)
    )
    lung_ml = np.bincount(SIDE_OF_LOBE, first_ml)[SIDE_OF_LOBE]
    return float((100 * abs(first_ml - second_ml) / lung_ml)[1:].max())


def describe_support(found):
    return ", ".join(
        f"{fissure.value} {share:.0%}{'' if fissure in found.supported else ' (withheld)'}"
        for fissure, share in found.support.items()
    )


def check_synthesised(board, maps):
    torch.manual_seed(0)
    rng, dice, is_reported = np.random.default_rng(0), defaultdict(list), defaultdict(list)
    for path in maps:
        for volume, truth in synthesised_scans(read_map(path), rng):
            found = lobes_found(volume, SIDE_OF_LOBE[truth])
            thickness_mm = volume.grid.spacing_zyx_mm[0]
            right, horizontal, left = (fissure in found.supported for fissure in LOBES_ON_EITHER_SIDE)
            dice[thickness_mm].append(dice_by_lobe(found.labels, truth))
            is_reported[thickness_mm].append([right and horizontal, right and horizontal, right, left, left])
    for thickness_mm, targets in DICE_TARGETS.items():
        by_lobe = zip(
            LOBES,
            np.transpose(dice[thickness_mm]),
            np.transpose(is_reported[thickness_mm]),
            targets,
            strict=True,
        )
        for lobe, values, reported, target in by_lobe:
            kept, withheld = (np.sort(values[each])[:3].round(2) for each in (reported, ~reported))
            details = f"{reported.sum()} supported, the lowest {kept}; unsupported {withheld}"
            board.at_least(f"Dice, {lobe}, synthesised at {thickness_mm} mm", values.mean(), target, details)


def check_real(board):
    for name in MARKED_SCANS:
        ((volume, sides),) = real_scans(name)
        found = lobes_found(volume, sides)
        print(f"{name}: {describe_support(found)}")
        distances_mm = np.concatenate(list(marked_distances_mm(name, found.labels, volume.grid).values()))
        spread = f"{len(distances_mm)} points; 90 % within {np.percentile(distances_mm, 90):.1f} mm"
        board.at_most(f"Median distance to marked points, {name}, mm", np.median(distances_mm), 2, spread)
    ((volume, sides),) = real_scans("lidc-0002")
    pairs = {
        "soft and sharp": list(real_scans("kernels")),
        "1.25 and 2.5 mm": [(volume, sides), with_lungs(thick_copy(volume))],
    }
    for name, scans in pairs.items():
        results = [(lobes_found(*scan), scan[0].grid) for scan in scans]
        print(f"{name}:", "; ".join(describe_support(found) for found, _ in results))
        board.at_most(f"Lobe volumes, {name}, % of the lung", largest_volume_difference_pct(*results), 3)
    started = time.perf_counter()
    lobes_found(volume, sides)
    board.at_most("Seconds for lidc-0002", time.perf_counter() - started, 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tuning", action="store_true", help="use the tuning maps, and leave the test maps unseen"
    )
    training, test = split_maps(SHARED / "data")
    maps = training[-TUNING_MAPS:] if parser.parse_args().tuning else test
    with Scoreboard() as board:
        check_real(board)
        check_synthesised(board, maps)


if __name__ == "__main__":
    main()
