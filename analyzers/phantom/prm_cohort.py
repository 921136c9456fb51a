"""Simulated parametric response maps (PRM) with and without COPD, which train the starter model.

Run `python -m analyzers.phantom.prm_cohort FOLDER`. The label sets only the amount of disease. The shape
of the lungs, the vessels and the location of the disease all depend on the seed alone.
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
CORRELATION = 0.6  # between emphysema and fSAD; assumed, since the paper gives none
MAX_DISEASE_PCT = 90
PATIENTS = 2000
FINE = Lattice.spanning((-335, -135, -185), (15, 135, 185), (3, 3, 3))
COARSE = FINE.respaced((6, 6, 6))


@dataclass(frozen=True)
class DiseaseBurden:
    fsad_pct: float
    emphysema_pct: float

    @classmethod
    def drawn(cls, has_copd: bool, random: np.random.Generator) -> "DiseaseBurden":
        """Draw from gamma distributions with the paper's means and SDs, joined by a Gaussian copula."""
        normals = sqrt(CORRELATION) * random.normal() + sqrt(1 - CORRELATION) * random.normal(size=2)
        ranks = stats.norm.cdf(normals)
        mean, deviation = np.transpose([FSAD_PCT[has_copd], EMPHYSEMA_PCT[has_copd]])
        percents = stats.gamma.ppf(ranks, (mean / deviation) ** 2, scale=deviation**2 / mean)
        return cls(*(percents / max(1, percents.sum() / MAX_DISEASE_PCT)).tolist())


class _Sampler:
    def __init__(self, seed: int) -> None:
        self.random = torch.Generator().manual_seed(seed)

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * float(torch.rand((), generator=self.random))

    def noise(self, min_mm: float, max_mm: float, lattice: Lattice = COARSE) -> Tensor:
        return lattice.noise(self.between(min_mm, max_mm), self.random)

    def speckle(self, count: int) -> Tensor:
        return torch.randn(count, generator=self.random)


def simulate_prm(burden: DiseaseBurden, seed: int) -> VoxelMap:
    """Return PRM labels with this much disease, as `analyze --maps` would write them."""
    draw = _Sampler(seed)
    outline_mm, hilum_mm = _lungs(draw)
    lung = (COARSE.resample(outline_mm, FINE) < 0).flatten().nonzero()[:, 0]
    lung = lung[~_vessels(lung, _at(lung, hilum_mm), draw)]
    labels = torch.zeros(FINE.shape, dtype=torch.uint8)
    labels.view(-1)[lung] = _classes(lung, burden, draw)
    return VoxelMap(labels.numpy(), FINE.grid)


def _lungs(draw: _Sampler) -> tuple[Tensor, Tensor]:
    """Return roughly the distance outside the lungs, and the distance from the nearer hilum."""
    z, y, x = COARSE.axes
    height, depth, width = draw.between(190, 310), draw.between(70, 110), draw.between(115, 160)
    y = y + draw.between(-0.25, 0.1) * (z + height / 2) + draw.between(-0.1, 0.1) * x
    x = x + draw.between(-0.07, 0.07) * (z + height / 2) + draw.between(0, 5) * draw.noise(90, 140)
    down, back, left = -z / height, y / depth, x / width  # the chest spans 0 to 1, and -1 to 1
    sides = [_lung(down, back, side * left, draw) for side in (-1, 1)]
    heart = _norm(
        (down - draw.between(0.65, 0.85)) / draw.between(0.25, 0.38),
        (back + draw.between(0.3, 0.55)) / draw.between(0.5, 0.75),
        (left - draw.between(0.05, 0.25)) / draw.between(0.3, 0.55),
    )
    outline_mm = rounded_max(torch.minimum(*sides), 60 * (1 - heart), 15)
    hilum_mm = _norm((down - 0.45) * height, y, (left.abs() - 0.3) * width)
    return outline_mm + draw.between(0.5, 3) * draw.noise(25, 60), hilum_mm


def _lung(down: Tensor, back: Tensor, outward: Tensor, draw: _Sampler) -> Tensor:
    below_apex = down - draw.between(0, 0.06)
    taper = (1 - below_apex / draw.between(0.5, 0.85)).relu()
    across = (outward - draw.between(0.2, 0.35)) / draw.between(0.62, 0.78)
    wall = _norm(taper, back, across.relu(), power=draw.between(1.9, 2.8)) - 1
    spine = draw.between(0.05, 0.17) * (back - draw.between(0.3, 0.6)).square().mul(-5).exp()
    mediastinum = draw.between(0.02, 0.12) * (back + 1).clamp(0, 1) + spine + 0.1 * taper - outward
    dome = _norm((back + draw.between(0.1, 0.5)) / 1.2, (outward - draw.between(0.25, 0.5)) / 0.7)
    diaphragm = down - draw.between(0.68, 0.85) - draw.between(0.1, 0.35) * dome.square().clamp(max=1)
    return rounded_max(rounded_max(90 * wall, 135 * mediastinum, 25), 220 * diaphragm, 8)


def _vessels(lung: Tensor, hilum_mm: Tensor, draw: _Sampler) -> Tensor:
    """Return the lung voxels that a PRM excludes: hilar vessels, and smaller ones further out."""
    tubes = torch.hypot(*(draw.noise(12, 20, FINE).flatten()[lung] for _ in range(2)))
    is_vessel = tubes < draw.between(0.7, 1.6) * (-hilum_mm / draw.between(35, 50)).exp()
    is_small_vessel = draw.speckle(len(lung)) > draw.between(2, 2.8)
    return is_vessel | is_small_vessel | (hilum_mm < draw.between(12, 25))


def _classes(lung: Tensor, burden: DiseaseBurden, draw: _Sampler) -> Tensor:
    """Label the voxels of highest risk as diseased. Risk is patchy, mostly apical, and noisy like a scan."""
    z, y, x = COARSE.axes
    up, back, left = draw.between(-0.3, 1.2), draw.between(-0.6, 0.2), draw.between(-0.4, 0.4)
    trend = up * z / 70 + back * y / 50 + left * x.sign()
    patches = _at(lung, trend + draw.noise(20, 60) + draw.between(0.2, 1) * draw.noise(8, 16))
    speckle = draw.between(0.3, 1.2) ** 3
    trapping = patches + speckle * draw.speckle(len(lung))
    is_diseased = _highest(trapping, (burden.fsad_pct + burden.emphysema_pct) / 100)
    holes = trapping + draw.between(0.2, 1.5) * _at(lung, draw.noise(8, 30))
    holes += draw.between(0.1, 1) * draw.speckle(len(lung))
    is_destroyed = _highest(holes.where(is_diseased, -torch.inf), burden.emphysema_pct / 100)
    return torch.where(is_destroyed, prm.EMPHYSEMA, torch.where(is_diseased, prm.FSAD, prm.NORMAL)).byte()


def _at(voxels: Tensor, coarse: Tensor) -> Tensor:
    return COARSE.resample(coarse, FINE).flatten()[voxels]


def _norm(*offsets: Tensor, power: float = 2) -> Tensor:
    return sum((offset.abs() ** power for offset in offsets), torch.zeros(())).pow(1 / power)


def _highest(values: Tensor, share: float) -> Tensor:
    return values > float(np.quantile(values.numpy(), 1 - share, method="higher"))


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
