"""Write the COPD starter's training set: `python -m analyzers.phantom.prm_cohort FOLDER`."""

import argparse
import csv
from pathlib import Path

import numpy as np

from analyzers.nifti import write_map
from analyzers.phantom.response_maps import Burden, simulate_prm

PATIENTS = 2000


def write_cohort(folder: Path, patients: int) -> Path:
    """Write a PRM for each patient, every other one with COPD, and return the labels file."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [("path", "patient", "label")]
    for seed in range(patients):
        name, has_copd = f"simulated-{seed:04}", bool(seed % 2)
        burden = Burden.drawn(has_copd, np.random.default_rng(seed))
        write_map(simulate_prm(burden, seed), folder / f"{name}.nii.gz")
        rows.append((f"{name}.nii.gz", name, str(int(has_copd))))
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "labels.csv"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write simulated response maps, with and without COPD.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--patients", type=int, default=PATIENTS)
    print(write_cohort(**vars(parser.parse_args())))
