"""Make the phantom: both phases, and the right answer for them."""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from analyzers.geometry import Labels, Mask, Triple
from analyzers.phantom.body import AIR_HU, paint_body
from analyzers.phantom.breathing import RECESS_LIFT, breathe
from analyzers.phantom.disease import choose_lobules, parenchyma_hu
from analyzers.phantom.lattice import Lattice
from analyzers.phantom.scanner import Chest, Scan, scan_expiration, scan_inspiration
from analyzers.phantom.thorax import Thorax, shape_thorax
from analyzers.phantom.trees import grow_trees
from analyzers.phantom.truth import place_landmarks, true_figures, true_prm
from analyzers.volumes import Source, Volume

SCAN_LOW_MM, SCAN_HIGH_MM = (-300.0, -140.0, -190.0), (44.0, 155.0, 190.0)
EXPIRATION_LOW_MM = (-304.0, -140.0, -190.0)  # each phase is planned on its own
SHAPE_SPACING_MM = (3.0, 3.0, 3.0)  # smooth shapes are worked out on this lattice, whatever the scan's


@dataclass(frozen=True)
class PhantomSpec:
    """Disease is aimed for, up to about 70 % in all; `PhantomPair.truth` holds what came out."""

    spacing_zyx_mm: Triple = (1.25, 1.25, 1.25)
    seed: int = 1
    trapping_pct: float = 22.0  # fSAD
    emphysema_pct: float = 9.0
    diaphragm_mm: float = 40.0  # the rise of the domes on expiration
    sliding: bool = False  # whether the ribs and spine stay behind as the lungs rise
    noise_hu: float = 16.0


SMALL = PhantomSpec(spacing_zyx_mm=(2.5, 2.0, 2.0))


@dataclass(frozen=True)
class PhantomPair:
    """Masks lie on the inspiration's grid, but for `expiratory_lungs`."""

    inspiration: Volume
    expiration: Volume
    lungs: Labels  # 1 right, 2 left; small vessels in, central airways and hilar vessels out
    expiratory_lungs: Labels
    airways: Mask
    blood: Mask  # heart, great vessels and pulmonary vessels
    prm: Labels  # 1 normal, 2 fSAD, 3 emphysema, 4 unclassified
    truth: dict[str, dict[str, float]]  # by region, then by measure, as in result.json
    landmarks: NDArray[np.float64]  # (n, 6): LPS millimetres on inspiration, then on expiration


def make_pair(spec: PhantomSpec = PhantomSpec()) -> PhantomPair:
    random = torch.Generator().manual_seed(spec.seed)
    lattice = Lattice.spanning(SCAN_LOW_MM, SCAN_HIGH_MM, spec.spacing_zyx_mm)
    # What lies below the inspiratory scan rises into the expiratory one.
    below = ceil((RECESS_LIFT * spec.diaphragm_mm + 5) / lattice.spacing_mm[0])
    whole = lattice.slices(-below, below + lattice.shape[0])
    thorax = shape_thorax(whole.respaced(SHAPE_SPACING_MM), random)
    diseased = choose_lobules(thorax, spec.trapping_pct + spec.emphysema_pct, random)
    breath = breathe(thorax, diseased, spec.diaphragm_mm, spec.sliding)
    chest, heart = _build_chest(thorax, whole, diseased, spec.emphysema_pct, random)
    inhaled = scan_inspiration(chest, lattice, spec.noise_hu, random)
    exhaled = scan_expiration(
        chest, breath, replace(lattice, start_mm=EXPIRATION_LOW_MM), spec.noise_hu, random
    )
    prm = true_prm(inhaled, exhaled, breath)
    return PhantomPair(
        inspiration=_volume(inhaled, "inspiration"),
        expiration=_volume(exhaled, "expiration"),
        lungs=inhaled.lungs.numpy(),
        expiratory_lungs=exhaled.lungs.numpy(),
        airways=inhaled.airways.numpy(),
        blood=((heart[below:] | inhaled.vessels) & ~inhaled.airways).numpy(),
        prm=prm,
        truth=true_figures(prm, inhaled, exhaled),
        landmarks=place_landmarks(thorax, inhaled, breath, random),
    )


def _build_chest(
    thorax: Thorax, lattice: Lattice, diseased: Tensor, emphysema_pct: float, random: torch.Generator
) -> tuple[Chest, Tensor]:
    """Return the chest, and the mask of its heart and great vessels."""
    trees = grow_trees(thorax, random)
    body_hu, heart = paint_body(thorax, lattice, random)
    lung = thorax.cover(thorax.lungs, lattice)
    in_lung, layers = lung > 0, torch.zeros(3, *lattice.shape)
    diseased = thorax.lattice.resample(diseased, lattice)[in_lung]
    layers[0] = body_hu.sub_(AIR_HU).addcmul_(body_hu, lung, value=-1)
    layers[1].masked_scatter_(
        in_lung, parenchyma_hu(lattice, in_lung, diseased, emphysema_pct, random) - AIR_HU
    )
    layers[1] *= lung
    layers[2] = lung.mul_(thorax.lattice.resample(thorax.leftward, lattice).sign_())
    return Chest(lattice, layers, trees), heart


def _volume(scan: Scan, phase: str) -> Volume:
    return Volume(scan.hu.numpy(), scan.lattice.grid, Source(uid=phase, label=f"phantom {phase}"))
