"""Accuracy of the CT analysis on known answers, compared with elastix: python -m benchmarks.accuracy"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from pydicom import dcmread

from analyzers.ct import measures
from analyzers.ct.prm import deformation_indices
from analyzers.phantom.files import write_study
from analyzers.phantom.pair import PhantomSpec, make_pair
from analyzers.registration.images import AlignedPair, TissueImage
from analyzers.registration.optimizer import levels_for, register
from analyzers.results import Status, VoxelMap
from analyzers.volume_files import read_labels, read_scan, write_map
from benchmarks.runs import Scoreboard, analyze
from benchmarks.scans import (
    CT,
    FOLLOW_UP,
    POPI,
    RECIPES,
    SHARES,
    SUBPLEURAL_RECIPES,
    Pair,
    contour_dice,
    elastix,
    simulated_pair,
)
from tests.chests import on_device, results_in


def landmarks(board, scratch, name, pair, limit_mm, *options):
    run = analyze(scratch, pair.inspiration, pair.expiration, "--maps", "--no-dicom", *options)
    errors_mm, baseline = pair.landmark_errors_mm(run.map_file("copd_prm", "displacement")), elastix(pair)
    board.at_most(
        f"Mean landmark error, {name}, mm", errors_mm.mean(), limit_mm, f"elastix {baseline['mean_mm']:.2f}"
    )
    board.at_most(f"Folded lung, {name}, %", run.results["copd_prm"]["quality"]["folded_pct"], 0)
    return run


def follow_up(board, scratch):
    """These scans are cropped to one lung, which `analyze` declines, so register them with their masks."""
    images, grids = [], []
    for file in (FOLLOW_UP.inspiration, FOLLOW_UP.expiration):
        scan = read_scan(file)
        lung = read_labels(file.with_name(file.name.replace(".nii", "-lung.nii")), scan.grid) > 0
        images.append(TissueImage.of(on_device(scan), torch.from_numpy(lung)))
        grids.append(scan.grid)
    aligned = AlignedPair.of(*images, register(*images, levels_for(*grids)))
    displacement_file = Path(scratch, "displacement.nii")
    write_map(
        VoxelMap(aligned.deformation.displacement_lps_mm(aligned.grid), aligned.grid), displacement_file
    )
    errors_mm = FOLLOW_UP.landmark_errors_mm(displacement_file)
    median = f"median {np.median(errors_mm):.2f}"
    board.at_most("Mean landmark error, follow-up, mm", errors_mm.mean(), 0.95, median)
    board.at_most("Folded lung, follow-up, %", aligned.folded_pct(), 0)


def simulated_pairs(board, scratch):
    for name in RECIPES | SUBPLEURAL_RECIPES:
        pair = simulated_pair(name)
        if name in ("copd", "healthy"):
            run = landmarks(board, scratch, f"{name} pair", pair, 0.3)
        else:
            run = analyze(scratch, pair.inspiration, pair.expiration, "--no-dicom")
        found, truth = run.whole_lung("copd_prm"), pair.truth
        volumes = max(abs(found[key] / truth[key] - 1) for key in truth if key.endswith("volume_l"))
        disease = f"true fSAD {truth['fsad_pct']:.0f} %, emphysema {truth['emphysema_pct']:.0f} %"
        fsad_error = f"fSAD reads {found['fsad_pct'] - truth['fsad_pct']:+.2f}"
        details = f"{disease}; {fsad_error}; volumes within {100 * volumes:.1f} %"
        board.at_most(
            f"Worst PRM class, {name} pair, points",
            max(abs(found[key] - truth[key]) for key in SHARES),
            0.5 if name in RECIPES else 1.5,
            details,
        )


def single_phases(board, scratch):
    """Each series gets a neutral description, so that only its pixels show the breathing phase."""
    names = list(RECIPES | SUBPLEURAL_RECIPES)
    for phase, wanted in (("inspiration", len(names)), ("expiration", 0)):
        measured = sum(gets_density(getattr(simulated_pair(name), phase), scratch) for name in names)
        figure, target = f"{measured} of {len(names)}", str(wanted)
        board.check(f"Single {phase}s that get density figures", figure, target, measured == wanted)


def gets_density(series, scratch):
    with TemporaryDirectory(dir=scratch) as folder:
        for path in series.iterdir():
            image = dcmread(path)
            image.SeriesDescription = "Thorax"
            image.save_as(Path(folder, path.name))
        return results_in(folder)["lung_density"].status is Status.DONE


def sliding_phantom(folder):
    phantom = make_pair(PhantomSpec(sliding=True, diaphragm_mm=50))
    write_study(phantom, folder)
    np.savetxt(folder / "landmarks.csv", phantom.landmarks, delimiter=",", header="inspiration, expiration")
    return Pair(folder / "inspiration", folder / "expiration", folder / "landmarks.csv")


def single_scans(board, scratch):
    run = analyze(scratch, CT / "lung1-001", "--maps", "--no-dicom")
    dice, volume_l = (
        contour_dice(run.map_file("lung_density", "lungs")),
        run.whole_lung("lung_density")["inspiratory_volume_l"],
    )
    board.check(
        "Lung Dice against the contours of lung1-001",
        f"{dice:.3f}",
        "≥ 0.96",
        dice >= 0.96,
        f"{volume_l:.2f} L; contours 5.24 L",
    )
    soft, sharp = (
        analyze(scratch, CT / "kernels" / name, "--no-dicom").whole_lung("lung_density")["laa950_pct"]
        for name in ("soft", "sharp")
    )
    board.at_most(
        "LAA-950, sharp against soft, points", abs(sharp - soft), 1.5, f"{sharp:.1f} % and {soft:.1f} %"
    )
    volume_l = analyze(scratch, CT / "lidc-0002", "--no-dicom").whole_lung("lung_density")[
        "inspiratory_volume_l"
    ]
    board.check("Lungs of lidc-0002, L", f"{volume_l:.2f}", "5.25 ± 5 %", abs(volume_l / 5.25 - 1) <= 0.05)
    for name in ("lidc-1011-contrast", "consolidation"):
        run = analyze(scratch, CT / name)
        done = [analyzer for analyzer, result in run.results.items() if result["status"] == "done"]
        board.check(f"Figures for {name}", ", ".join(done), "lung_volumes", done == ["lung_volumes"])
    for name in ("abdomen", "popi", "localizer"):
        exit_code = analyze(scratch, CT / name).exit_code
        board.check(f"Exit code for {name}", exit_code, "3: no figures", exit_code == 3)


def mechanics(board):
    closed_forms = {
        (1.25, 1.25, 1.25): (1.25**3, 0),
        (1.5, 1.5, 1): (2.25, 0.5, 0),
        (1.6, 1, 1): (1.6, 0.6, 1),
    }
    errors = []
    for stretches, expected in closed_forms.items():
        found = deformation_indices(torch.diag(1 / torch.tensor(stretches))[None])
        # SRI is undefined for a uniform expansion.
        in_order = zip((measures.JACOBIAN, measures.ADI, measures.SRI), expected, strict=False)
        errors += [abs(float(found[measure]) - value) for measure, value in in_order]
    board.check(
        "J, ADI and SRI against closed forms",
        f"{max(errors):.0e}",
        "≤ 1e-4",
        max(errors) <= 1e-4,
        "uniform, slab, rod",
    )


def main():
    with TemporaryDirectory() as scratch, Scoreboard() as board:
        simulated_pairs(board, scratch)
        single_phases(board, scratch)
        landmarks(board, scratch, "POPI", POPI, 1.45, "--force")
        follow_up(board, scratch)
        landmarks(board, scratch, "sliding phantom", sliding_phantom(Path(scratch, "phantom")), 1)
        single_scans(board, scratch)
        mechanics(board)


if __name__ == "__main__":
    main()
