"""Simulated response maps with and without COPD, for the starter model.

The class sets how much disease there is, and nothing else: the lungs' shape, the vessels and where the
disease lies all come from the seed alone.
"""

import argparse
import csv
from dataclasses import dataclass
from math import sqrt
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from analyzers.ct import prm
from analyzers.phantom.lattice import Lattice, rounded_max
from analyzers.results import VoxelMap
from analyzers.volume_files import write_map

# Percent of lung as (mean, SD), without COPD and with it: Ho et al. 2021, Table 1.
EMPHYSEMA_PCT = {False: (1.7, 2.5), True: (8.5, 7.5)}
FSAD_PCT = {False: (11.2, 13.4), True: (23.7, 13.6)}
CORRELATION = 0.6  # of the two; the paper gives none
MOST_DISEASE_PCT = 90
FINE = Lattice.spanning((-335, -135, -185), (15, 135, 185), (3, 3, 3))
COARSE = FINE.respaced((6, 6, 6))


@dataclass(frozen=True)
class DiseaseBurden:
    fsad_pct: float
    emphysema_pct: float

    @classmethod
    def drawn(cls, has_copd: bool, random: np.random.Generator) -> "DiseaseBurden":
        """Draw from gamma distributions with the paper's means and SDs, joined by a Gaussian copula."""
        ranks = stats.norm.cdf(
            sqrt(CORRELATION) * random.normal() + sqrt(1 - CORRELATION) * random.normal(size=2)
        )
        mean, deviation = np.transpose([FSAD_PCT[has_copd], EMPHYSEMA_PCT[has_copd]])
        percents = stats.gamma.ppf(ranks, (mean / deviation) ** 2, scale=deviation**2 / mean)
        return cls(*(percents / max(1, percents.sum() / MOST_DISEASE_PCT)).tolist())


class _Dice:
    def __init__(self, seed: int) -> None:
        self.random = torch.Generator().manual_seed(seed)

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * float(torch.rand((), generator=self.random))

    def mottle(self, least_mm: float, most_mm: float, lattice: Lattice = COARSE) -> Tensor:
        return lattice.mottle(self.between(least_mm, most_mm), self.random)

    def speckle(self, count: int) -> Tensor:
        return torch.randn(count, generator=self.random)


def simulate_prm(burden: DiseaseBurden, seed: int) -> VoxelMap:
    """Return PRM labels with this much disease, as `analyze --maps` would write them."""
    dice = _Dice(seed)
    outline_mm, hilum_mm = _lungs(dice)
    lung = (COARSE.resample(outline_mm, FINE) < 0).flatten().nonzero()[:, 0]
    lung = lung[~_too_dense(lung, _at(lung, hilum_mm), dice)]
    labels = torch.zeros(FINE.shape, dtype=torch.uint8)
    labels.view(-1)[lung] = _classes(lung, burden, dice)
    return VoxelMap(labels.numpy(), FINE.grid)


def _lungs(dice: _Dice) -> tuple[Tensor, Tensor]:
    """Return roughly the distance outside the lungs, and the distance from the nearer hilum."""
    z, y, x = COARSE.axes
    height, depth, width = dice.between(190, 310), dice.between(70, 110), dice.between(115, 160)
    y = y + dice.between(-0.25, 0.1) * (z + height / 2) + dice.between(-0.1, 0.1) * x
    x = x + dice.between(-0.07, 0.07) * (z + height / 2) + dice.between(0, 5) * dice.mottle(90, 140)
    down, back, left = -z / height, y / depth, x / width  # the chest spans 0 to 1, and -1 to 1
    sides = [_lung(down, back, side * left, dice) for side in (-1, 1)]
    heart = _norm(
        (down - dice.between(0.65, 0.85)) / dice.between(0.25, 0.38),
        (back + dice.between(0.3, 0.55)) / dice.between(0.5, 0.75),
        (left - dice.between(0.05, 0.25)) / dice.between(0.3, 0.55),
    )
    outline_mm = rounded_max(torch.minimum(*sides), 60 * (1 - heart), 15)
    hilum_mm = _norm((down - 0.45) * height, y, (left.abs() - 0.3) * width)
    return outline_mm + dice.between(0.5, 3) * dice.mottle(25, 60), hilum_mm


def _lung(down: Tensor, back: Tensor, outward: Tensor, dice: _Dice) -> Tensor:
    below_apex = down - dice.between(0, 0.06)
    taper = (1 - below_apex / dice.between(0.5, 0.85)).relu()
    across = (outward - dice.between(0.2, 0.35)) / dice.between(0.62, 0.78)
    wall = _norm(taper, back, across.relu(), power=dice.between(1.9, 2.8)) - 1
    spine = dice.between(0.05, 0.17) * (back - dice.between(0.3, 0.6)).square().mul(-5).exp()
    mediastinum = dice.between(0.02, 0.12) * (back + 1).clamp(0, 1) + spine + 0.1 * taper - outward
    dome = _norm((back + dice.between(0.1, 0.5)) / 1.2, (outward - dice.between(0.25, 0.5)) / 0.7)
    diaphragm = down - dice.between(0.68, 0.85) - dice.between(0.1, 0.35) * dome.square().clamp(max=1)
    return rounded_max(rounded_max(90 * wall, 135 * mediastinum, 25), 220 * diaphragm, 8)


def _too_dense(lung: Tensor, hilum_mm: Tensor, dice: _Dice) -> Tensor:
    """Return the holes in the map: hilar vessels and smaller ones further out."""
    tubes = torch.hypot(*(dice.mottle(12, 20, FINE).flatten()[lung] for _ in range(2)))
    is_vessel = tubes < dice.between(0.7, 1.6) * (-hilum_mm / dice.between(35, 50)).exp()
    is_twig = dice.speckle(len(lung)) > dice.between(2, 2.8)
    return is_vessel | is_twig | (hilum_mm < dice.between(12, 25))


def _classes(lung: Tensor, burden: DiseaseBurden, dice: _Dice) -> Tensor:
    """Disease is the lung most at risk: in patches, mostly high up, with as much speckle as the scan has."""
    z, y, x = COARSE.axes
    trend = (
        dice.between(-0.3, 1.2) * z / 70
        + dice.between(-0.6, 0.2) * y / 50
        + dice.between(-0.4, 0.4) * x.sign()
    )
    patches = _at(lung, trend + dice.mottle(20, 60) + dice.between(0.2, 1) * dice.mottle(8, 16))
    speckle = dice.between(0.3, 1.2) ** 3
    trapping = patches + speckle * dice.speckle(len(lung))
    is_diseased = _top(trapping, (burden.fsad_pct + burden.emphysema_pct) / 100)
    holes = trapping + dice.between(0.2, 1.5) * _at(lung, dice.mottle(8, 30))
    holes += dice.between(0.1, 1) * dice.speckle(len(lung))
    is_destroyed = _top(holes.where(is_diseased, -torch.inf), burden.emphysema_pct / 100)
    return torch.where(is_destroyed, prm.EMPHYSEMA, torch.where(is_diseased, prm.FSAD, prm.NORMAL)).byte()


def _at(voxels: Tensor, coarse: Tensor) -> Tensor:
    return COARSE.resample(coarse, FINE).flatten()[voxels]


def _norm(*offsets: Tensor, power: float = 2) -> Tensor:
    return sum((offset.abs() ** power for offset in offsets), torch.zeros(())).pow(1 / power)


def _top(values: Tensor, share: float) -> Tensor:
    return values > float(np.quantile(values.numpy(), 1 - share, method="higher"))


# MERGED: Write the COPD starter's training set: `python -m analyzers.phantom.prm_cohort FOLDER`.


PATIENTS = 2000


def write_cohort(folder: Path, patients: int) -> Path:
    """Write a PRM for each patient, every other one with COPD, and return the labels file."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [("path", "patient", "label")]
    for seed in range(patients):
        name, has_copd = f"simulated-{seed:04}", bool(seed % 2)
        burden = DiseaseBurden.drawn(has_copd, np.random.default_rng(seed))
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
