"""Synthetic cohorts whose positive cases have one bright lesion, and a quick recipe for each network."""

import csv
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from analyzers.errors import UnfitInputError
from parenchyma.training.preprocessing import Sample
from parenchyma.training.recipe import read_recipe

QUICK = {
    "copd": {"input": {"shape": [16, 16, 16]}},
    "copd_ct": {"input": {"shape": [32, 32, 32]}},
    "cf_ild": {"input": {"shape": [192, 192]}, "imagenet": False},
}
TINY = {"input": {"shape": [8, 8, 8]}, "batch_size": 4}


def quick_recipe(task="copd", steps=4, **changes):
    stages = [{"steps": steps, "learning_rate": 1e-3, "schedule": "cosine"}]
    common = {"stages": stages, "batch_size": 8, "folds": 2, "balance": True, "optimizer": "adam"}
    return read_recipe(task, **{**common, **QUICK[task], **changes})


def noisy_image(shape, has_lesion, random):
    """Return mottled values from 0 to 1, and the middle of where the lesion is or would be."""
    centre = random.uniform(0.2, 0.8, len(shape)) * shape
    distance = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - centre, axis=-1)
    mottle = gaussian_filter(random.normal(size=shape), 1)
    values = 0.3 + 0.06 * mottle / mottle.std() + 0.5 * has_lesion * (distance < 0.14 * shape[0])
    return values.clip(0, 1).astype(np.float32), centre


def write_cohort(folder, shape, patients=24, cases_each=1, *, shuffled=False, prefix="MRN"):
    """Write the cases and their labels. Every other patient has lesions."""
    folder.mkdir(parents=True, exist_ok=True)
    random, rows = np.random.default_rng(list(prefix.encode())), []
    labels = np.arange(patients) % 2
    if shuffled:  # separately with and without lesions, so that no correlation remains by chance
        labels = random.permuted(np.tile(labels[: patients // 2], (2, 1)), axis=1).T.ravel()
    for patient, label in enumerate(labels):
        for case in range(cases_each):
            values, centre = noisy_image(shape, patient % 2, random)
            name = _save(folder / f"{prefix}{patient}-{case}", values)
            rows.append((name, f"{prefix}{7000 + patient}", label, " ".join(map(str, centre))))
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "patient", "label", "centre"), *rows])
    return folder / "labels.csv"


def _save(stem, values):
    if values.ndim == 2:
        Image.fromarray((255 * values).astype(np.uint8)).save(stem.with_suffix(".png"))
        return f"{stem.name}.png"
    np.save(stem, values)
    return f"{stem.name}.npy"


def load_array(paths, spec, options):
    """Replace `load_sample`, because these volumes have no lungs to segment or register."""
    if Path(paths[0]).read_bytes().startswith(b"unfit"):
        raise UnfitInputError("The lungs are cut off.")
    return Sample(torch.from_numpy(np.load(paths[0]))[None])
