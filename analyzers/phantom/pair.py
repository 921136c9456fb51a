"""Making the phantom: the simulated inspiratory and expiratory scans, and their ground truth.

The ground truth shares no code with the analyzers, so that it can test them.
"""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from analyzers.geometry import Labels, Mask, Source, Triple, Volume
from analyzers.phantom.anatomy import AIR_HU, BLOOD_HU, TRACHEA, Thorax, paint_body, shape_thorax, table_hu
from analyzers.phantom.breathing import RECESS_LIFT, SLAB_SLICES, Breath, breathe
from analyzers.phantom.lattice import Lattice
from analyzers.phantom.lobes import Lobes
from analyzers.phantom.lung_tissue import Trees, choose_lobules, grow_trees, parenchyma_hu

SCAN_LOW_MM, SCAN_HIGH_MM = (-300.0, -140.0, -190.0), (44.0, 155.0, 190.0)
EXPIRATION_LOW_MM = (-304.0, -140.0, -190.0)  # as on a real scanner, the two phases have different ranges
SHAPE_SPACING_MM = (3.0, 3.0, 3.0)  # smooth shapes are computed at this spacing, for any scan
KERNEL_MM = 0.45  # the standard deviation of the scanner's blur
VESSEL_SHARE = 0.035  # of the lung's volume on inspiration
BLOOD = BLOOD_HU - AIR_HU  # its density in HU above air
LOBE_NAMES = ("right_upper", "right_middle", "right_lower", "left_upper", "left_lower")
REGIONS = {"whole_lung": [1, 2, 3, 4, 5], "right_lung": [1, 2, 3], "left_lung": [4, 5]}
REGIONS |= {f"{name}_lobe": [label] for label, name in enumerate(LOBE_NAMES, 1)}
PRM_MEASURES = ("normal_pct", "fsad_pct", "emphysema_pct", "unclassified_pct")  # labels 1 to 4


@dataclass(frozen=True)
class PhantomSpec:
    """The disease percentages are targets, up to about 70 % in all. `PhantomPair.truth` has the outcome."""

    spacing_zyx_mm: Triple = (1.25, 1.25, 1.25)
    seed: int = 1
    trapping_pct: float = 22.0  # fSAD
    emphysema_pct: float = 9.0
    diaphragm_mm: float = 40.0  # the rise of the domes on expiration
    sliding: bool = False  # whether the ribs and spine stay behind as the lungs rise
    noise_hu: float = 16.0
    removed_lobe: int = 0  # its label in `PhantomPair.lobes`; 0 for none
    horizontal_fissure: bool = True  # without it, the middle lobe is part of the upper one


SMALL = PhantomSpec(spacing_zyx_mm=(2.5, 2.0, 2.0))


@dataclass(frozen=True)
class PhantomPair:
    """All masks except the expiratory ones are on the inspiratory grid."""

    inspiration: Volume
    expiration: Volume
    lungs: Labels  # 1 right, 2 left; with small vessels, without central airways and hilar vessels
    expiratory_lungs: Labels
    lobes: Labels  # 1 to 5: right upper, middle and lower, then left upper and lower
    expiratory_lobes: Labels
    airways: Mask
    blood: Mask  # heart, great vessels and pulmonary vessels
    prm: Labels  # 1 normal, 2 fSAD, 3 emphysema, 4 unclassified
    truth: dict[str, dict[str, float]]  # by region, then by measure, as in result.json
    landmarks: NDArray[np.float64]  # (n, 6): LPS millimetres on inspiration, then on expiration


@dataclass(frozen=True)
class ChestModel:
    """The chest at full inspiration. Densities are in HU above air, so they are proportional to mass."""

    lattice: Lattice
    layers: Tensor  # (3, z, y, x): density of body, density of parenchyma, share of lung (right is negative)
    trees: Trees


@dataclass(frozen=True)
class PhantomScan:
    lattice: Lattice
    hu: Tensor
    lungs: Tensor  # 1 right, 2 left
    airways: Tensor
    vessels: Tensor


def make_pair(spec: PhantomSpec = PhantomSpec()) -> PhantomPair:
    random = torch.Generator().manual_seed(spec.seed)
    lattice = Lattice.spanning(SCAN_LOW_MM, SCAN_HIGH_MM, spec.spacing_zyx_mm)
    # What lies below the inspiratory scan rises into the expiratory one.
    below = ceil((RECESS_LIFT * spec.diaphragm_mm + 5) / lattice.spacing_mm[0])
    whole = lattice.slices(-below, below + lattice.shape[0])
    lobes = Lobes(spec.removed_lobe, spec.horizontal_fissure)
    thorax = shape_thorax(whole.respaced(SHAPE_SPACING_MM), random, lobes)
    diseased = choose_lobules(thorax, spec.trapping_pct + spec.emphysema_pct, random)
    breath = breathe(thorax, diseased, spec.diaphragm_mm, spec.sliding)
    chest, heart = _build_chest(thorax, whole, diseased, spec.emphysema_pct, random)
    inspiratory = scan_inspiration(chest, lattice, spec.noise_hu, random)
    expiratory_lattice = replace(lattice, start_mm=EXPIRATION_LOW_MM)
    expiratory = scan_expiration(chest, breath, expiratory_lattice, spec.noise_hu, random)
    prm = true_prm(inspiratory, expiratory, breath)
    labels = true_lobes(lobes, inspiratory), true_lobes(lobes, expiratory, breath)
    return PhantomPair(
        inspiration=_volume(inspiratory, "inspiration"),
        expiration=_volume(expiratory, "expiration"),
        lungs=inspiratory.lungs.numpy(),
        expiratory_lungs=expiratory.lungs.numpy(),
        lobes=labels[0],
        expiratory_lobes=labels[1],
        airways=inspiratory.airways.numpy(),
        blood=((heart[below:] | inspiratory.vessels) & ~inspiratory.airways).numpy(),
        prm=prm,
        truth=true_measurements(prm, *labels, lattice.grid.voxel_ml / 1000),
        landmarks=place_landmarks(thorax, inspiratory, breath, random),
    )


def _build_chest(
    thorax: Thorax, lattice: Lattice, diseased: Tensor, emphysema_pct: float, random: torch.Generator
) -> tuple[ChestModel, Tensor]:
    """Return the chest, and the mask of its heart and great vessels."""
    body_hu, heart = paint_body(thorax, lattice, random)
    lung = thorax.cover(thorax.lungs, lattice)
    in_lung, layers = lung > 0, torch.zeros(3, *lattice.shape)
    diseased = thorax.lattice.resample(diseased, lattice)[in_lung]
    layers[0] = body_hu.sub_(AIR_HU).addcmul_(body_hu, lung, value=-1)
    side = thorax.lattice.resample(thorax.leftward, lattice).sign_()
    *_, fissure = thorax.lobes.locate(lattice.to_mm(in_lung.nonzero()), side[in_lung] > 0, lattice.spacing_mm)
    parenchyma = parenchyma_hu(lattice, in_lung, diseased, emphysema_pct, random) - AIR_HU
    layers[1].masked_scatter_(in_lung, parenchyma.lerp_(torch.tensor(BLOOD), fissure))
    layers[1] *= lung
    layers[2] = lung.mul_(side)
    # The trees draw their random numbers last, so that a change to them does not move the emphysema.
    return ChestModel(lattice, layers, grow_trees(thorax, random)), heart


def _volume(scan: PhantomScan, phase: str) -> Volume:
    return Volume(scan.hu.numpy(), scan.lattice.grid, Source(uid=phase, label=f"phantom {phase}"))


def scan_inspiration(
    chest: ChestModel, lattice: Lattice, noise_hu: float, random: torch.Generator
) -> PhantomScan:
    body, parenchyma, lung = chest.layers[:, -lattice.shape[0] :]
    # Interpolation blurs the expiration with a mean variance of 1/6 voxel²; match it.
    layers = _blur(body.clone(), 1 / 12), _blur(parenchyma.clone(), 1 / 12), lung
    return _scan(lattice, layers, chest.trees, chest.trees.lumen.cover(lattice), noise_hu, random)


def scan_expiration(
    chest: ChestModel, breath: Breath, lattice: Lattice, noise_hu: float, random: torch.Generator
) -> PhantomScan:
    warped = torch.empty(3, *lattice.shape)
    for slab, origins in zip(torch.split(warped, SLAB_SLICES, 1), breath.origins(lattice), strict=True):
        slab.copy_(chest.lattice.sample(chest.layers, origins))
    body, parenchyma, lung = warped
    # Vessels keep their volume, so the parenchyma between them loses all that the lung loses.
    parenchyma /= breath.volume_ratio(lattice).sub_(VESSEL_SHARE).div_(1 - VESSEL_SHARE)
    trees = chest.trees.moved(breath.to_expiration)
    # The trachea's back wall has no cartilage, and bows into the lumen.
    bulge = TRACHEA.moved(lambda points: breath.to_expiration(points) + torch.tensor((0, 8.5, 0)))
    lumen = trees.lumen.cover(lattice).sub_(bulge.resized(0.7).cover(lattice)).relu_()
    return _scan(lattice, (body, parenchyma, lung), trees, lumen, noise_hu, random)


def _scan(
    lattice: Lattice,
    layers: tuple[Tensor, Tensor, Tensor],
    trees: Trees,
    lumen: Tensor,
    noise_hu: float,
    random: torch.Generator,
) -> PhantomScan:
    """Combine the layers, and draw the trees. Warping the trees would wrongly shrink them with the lung."""
    body, parenchyma, lung = layers
    vessels = trees.vessels.cover(lattice)
    density = body.lerp_(torch.tensor(BLOOD), trees.walls.cover(lattice).clamp_(min=vessels))
    density += (BLOOD - density).relu_().clamp_(max=parenchyma)
    hu = density.addcmul_(density, lumen, value=-1).add_(AIR_HU).clamp_(min=table_hu(lattice))
    _blur(hu, min(0.25, (KERNEL_MM / lattice.spacing_mm[1]) ** 2 / 2))
    hu.add_(_noise(lattice, random), alpha=noise_hu).round_().clamp_(min=-1024)
    airways = lumen > 0.5
    lungs = ((lung < -0.5).byte() + 2 * (lung > 0.5).byte()) * ((trees.hila.cover(lattice) < 0.5) & ~airways)
    return PhantomScan(lattice, hu.short(), lungs, airways, vessels > 0.5)


def _noise(lattice: Lattice, random: torch.Generator) -> Tensor:
    """Return noise of unit variance that is correlated within a slice, as with a soft kernel."""
    noise = _blur(torch.randn(lattice.shape, generator=random), 0.14, axes=(1, 2))
    return noise.div_(noise[0].std())


def _blur(field: Tensor, share: float, axes: tuple[int, ...] = (0, 1, 2)) -> Tensor:
    """Blur in place with the kernel (share, 1 − 2 × share, share), along each axis in turn."""
    for axis in axes:
        flow = field.diff(dim=axis)
        field.narrow(axis, 0, flow.shape[axis]).add_(flow, alpha=share)
        field.narrow(axis, 1, flow.shape[axis]).sub_(flow, alpha=share)
    return field


def true_prm(inspiration: PhantomScan, expiration: PhantomScan, breath: Breath) -> Labels:
    """Classify the filtered scans under the true motion. Label 0 means outside the lung or above −500 HU."""
    inspiratory = _median_filtered(inspiration)
    counted = (inspiration.lungs > 0) & (inspiratory <= -500)
    places_mm = breath.to_expiration(inspiration.lattice.to_mm(counted.nonzero()))
    trapped = expiration.lattice.sample(_median_filtered(expiration)[None].float(), places_mm)[0] <= -856
    labels = torch.where(inspiratory[counted] <= -950, torch.where(trapped, 3, 4), torch.where(trapped, 2, 1))
    return torch.zeros_like(inspiration.lungs).masked_scatter_(counted, labels.byte()).numpy()


def true_lobes(lobes: Lobes, scan: PhantomScan, breath: Breath | None = None) -> Labels:
    lung = scan.lungs > 0
    points_mm = scan.lattice.to_mm(lung.nonzero())
    labels, *_ = lobes.locate(breath.to_inspiration(points_mm) if breath else points_mm, scan.lungs[lung] > 1)
    return torch.zeros_like(scan.lungs).masked_scatter_(lung, labels).numpy()


def true_measurements(
    prm: Labels, lobes: Labels, expiratory_lobes: Labels, voxel_l: float
) -> dict[str, dict[str, float]]:
    """Measure each region that the phantom has."""
    inspiratory = np.bincount((5 * lobes + prm)[lobes > 0], minlength=30).reshape(6, 5)  # by lobe and class
    expiratory = np.bincount(expiratory_lobes[expiratory_lobes > 0], minlength=6)
    measurements = {}
    for region, labels in REGIONS.items():
        if (counts := inspiratory[labels].sum(0)).any():
            percents = (100 * counts[1:] / counts[1:].sum()).tolist()
            measurements[region] = dict(zip(PRM_MEASURES, percents, strict=True)) | {
                "inspiratory_volume_l": voxel_l * int(counts.sum()),
                "expiratory_volume_l": voxel_l * int(expiratory[labels].sum()),
            }
    return measurements


def place_landmarks(
    thorax: Thorax, inspiration: PhantomScan, breath: Breath, random: torch.Generator
) -> NDArray[np.float64]:
    """Return 3,000 points spread through the lungs, then 1,000 from 2 to 6 mm under the pleura."""
    points = inspiration.lattice.to_mm(inspiration.lungs.nonzero())
    points = points[torch.randint(len(points), (20_000,), generator=random)]
    depth_mm = -thorax.lattice.sample(thorax.lungs[None], points)[0]
    near_pleura = points[(depth_mm > 2) & (depth_mm < 6)]
    inspiratory = torch.cat([points[depth_mm > 2][:3000], near_pleura[-1000:]])
    return torch.cat([inspiratory.flip(1), breath.to_expiration(inspiratory).flip(1)], 1).double().numpy()


def _median_filtered(scan: PhantomScan) -> Tensor:
    return torch.cat([_median_3x3(slab) for slab in torch.split(scan.hu, 8)])


def _median_3x3(hu: Tensor) -> Tensor:
    """Sort each column, then take the median of the largest minimum, middle median and smallest maximum."""
    padded = pad(hu, (1, 1, 1, 1))
    columns = _sort3(padded[:, :-2], padded[:, 1:-1], padded[:, 2:])
    low, middle, high = (_sort3(rank[..., :-2], rank[..., 1:-1], rank[..., 2:]) for rank in columns)
    return _sort3(low[2], middle[1], high[0])[1]


def _sort3(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = a.minimum(b), a.maximum(b)
    return low.minimum(c), low.maximum(high.minimum(c)), high.maximum(c)
