"""Time and memory for the COPD pair at 700 slices per series. Run it alone: python -m benchmarks.scaling"""

from dataclasses import replace
from multiprocessing import Process
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydicom.uid import generate_uid

from analyzers.dicom.stacks import find_stacks, read_volume
from analyzers.dicom.studies import find_studies
from analyzers.phantom.files import write_series
from benchmarks.runs import Scoreboard, analyze
from benchmarks.scans import simulated_pair

SLICES = 700


def reslice(pair, folder):
    (study,), uid = find_studies([pair.inspiration, pair.expiration]), generate_uid()
    for number, stack in enumerate(find_stacks(study)[0], 1):
        volume, (_, *pixel_mm) = read_volume(stack), stack.grid.spacing_zyx_mm
        hu = volume.hu[np.linspace(0, len(volume.hu) - 1, SLICES).round().astype(int)]
        step_mm = stack.grid.extent_zyx_mm[0] / (SLICES - 1)
        grid = replace(stack.grid, shape_zyx=hu.shape, spacing_zyx_mm=(step_mm, *pixel_mm))
        write_series(
            replace(volume, hu=hu, grid=grid), folder / str(number), StudyInstanceUID=uid, SeriesNumber=number
        )


def main():
    pair = simulated_pair("copd")
    voxels = SLICES / len(list(pair.inspiration.iterdir()))
    with TemporaryDirectory() as scratch, Scoreboard() as board:
        # In a process of its own, since a child's peak memory starts from its parent's.
        writer = Process(target=reslice, args=(pair, Path(scratch, "scans")))
        writer.start()
        writer.join()
        usual, large = (
            analyze(scratch, pair.inspiration, pair.expiration),
            analyze(scratch, Path(scratch, "scans")),
        )
        assert large.results["copd_prm"]["objects"]
        board.at_most(
            f"Peak memory with {SLICES} slices, GB", large.peak_gb, 2.8, f"COPD pair {usual.peak_gb:.2f}"
        )
        times = f"{large.seconds:.1f} s against {usual.seconds:.1f} s"
        board.at_most(
            "Time, ratio to the original pair", large.seconds / usual.seconds, round(voxels, 2), times
        )


if __name__ == "__main__":
    main()
