"""Fits the deformation from coarse to fine, by preconditioned gradient descent with momentum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from analyzers.geometry import Grid, Triple
from analyzers.overlap import overlapped_map
from analyzers.registration.images import TissueImage
from analyzers.registration.modes import AxisModes, bending_energy, mean_squared_gradient
from analyzers.registration.similarity import Lattices, Similarity
from analyzers.registration.spline import Deformation, knots_mm
from analyzers.resampling import apply_per_axis

STEP_SIZE, MOMENTUM = 2.0, 0.87
COARSE_MOMENTUM = 0.9  # the lung bases have far to go in a deep breath
RATIO_CURVATURE = 10.0  # through the volume ratio, the loss is steeper for the modes that have more slope
# In voxels of a level. The expiratory lung is smaller, so less blur hides the same anatomy.
INSPIRATORY_BLUR, EXPIRATORY_BLUR = 0.4, 0.3
COARSE_SCAN_POWER = 1.5  # how fast the stiffness grows along an axis whose voxels are larger than the level's
MAX_COARSENESS = 2  # that size ratio counts only up to here, or 5 mm slices could not follow a deep breath


@dataclass(frozen=True)
class PyramidLevel:
    knot_spacing_mm: float
    voxel_mm: float
    stride: int  # each step looks at every stride-th voxel along each axis
    steps: int
    vessel_weight: float  # the weight of vessel contrast, beside tissue volume
    stiffness_zyx: Triple = (1.5, 1.5, 1.5)  # the weight of the bending penalty, by direction of motion
    counts_surroundings: bool = False  # or only lung and pleura, so that the lungs can slide along the ribs
    scan_spacing_zyx_mm: Triple = (0, 0, 0)

    @property
    def is_coarse(self) -> bool:
        """Whether it is too coarse to tell the lungs from the air around them."""
        return self.voxel_mm > 4


LEVELS = (
    PyramidLevel(knot_spacing_mm=60, voxel_mm=14, stride=1, steps=40, vessel_weight=0.3),
    PyramidLevel(knot_spacing_mm=40, voxel_mm=8, stride=1, steps=40, vessel_weight=0.3),
    PyramidLevel(knot_spacing_mm=18, voxel_mm=4.5, stride=2, steps=50, vessel_weight=0.25),
    PyramidLevel(
        knot_spacing_mm=12, voxel_mm=3, stride=2, steps=32, vessel_weight=0.2, counts_surroundings=True
    ),
    PyramidLevel(
        knot_spacing_mm=8, voxel_mm=1.5, stride=3, steps=54, vessel_weight=0.35, stiffness_zyx=(0.8, 2.4, 2.4)
    ),
)


def levels_for(*scans: Grid) -> list[PyramidLevel]:
    """Leave out the levels that are much finer than the scans' pixels: they would fit interpolation."""
    z, y, x = map(max, zip(*(grid.spacing_zyx_mm for grid in scans), strict=True))
    return [
        replace(level, scan_spacing_zyx_mm=(z, y, x))
        for level in LEVELS
        if level.is_coarse or level.voxel_mm >= min(z, y, x) / 2
    ]


def register(
    inspiration: TissueImage, expiration: TissueImage, levels: Sequence[PyramidLevel]
) -> Deformation:
    deformation = _match_centres_and_spreads(inspiration, expiration, levels[0].knot_spacing_mm)
    for level in levels:
        deformation = _refine(deformation.refined(level.knot_spacing_mm), inspiration, expiration, level)
    return deformation


def _match_centres_and_spreads(
    inspiration: TissueImage, expiration: TissueImage, spacing_mm: float
) -> Deformation:
    positions_mm = []
    for axis, extent_mm in enumerate(inspiration.grid.extent_zyx_mm):
        (centre_mm, spread_mm), (to_centre_mm, to_spread_mm) = (
            _moments_mm(each, axis) for each in (inspiration, expiration)
        )
        along_mm = knots_mm(extent_mm, spacing_mm).to(centre_mm.device)
        positions_mm.append((along_mm - centre_mm) * to_spread_mm / spread_mm + to_centre_mm)
    control_mm = torch.stack(torch.meshgrid(*positions_mm, indexing="ij"))
    return Deformation(control_mm, spacing_mm, inspiration.grid, expiration.grid)


def _moments_mm(image: TissueImage, axis: int) -> tuple[Tensor, Tensor]:
    profile = image.lung.sum([other for other in range(3) if other != axis])
    share = profile / profile.sum()
    along_mm = torch.arange(len(share), device=share.device) * image.grid.spacing_zyx_mm[axis]
    centre_mm = share @ along_mm
    return centre_mm, (share @ (along_mm - centre_mm).square()).sqrt()


def _refine(
    start: Deformation, inspiration: TissueImage, expiration: TissueImage, level: PyramidLevel
) -> Deformation:
    """Take Nesterov steps on the amplitudes of the bending modes, which are in voxels of the level."""
    modes = [AxisModes.of(start, axis, level.voxel_mm) for axis in range(3)]
    similarity = _similarity(inspiration, expiration, modes, level)
    # Thick slices say little about what happens between them, so keep the deformation smoother there.
    coarseness = [min(max(1, each / level.voxel_mm), MAX_COARSENESS) for each in level.scan_spacing_zyx_mm]
    bending = bending_energy(modes, [each**COARSE_SCAN_POWER for each in coarseness])
    penalty = torch.stack([stiffness * bending for stiffness in level.stiffness_zyx])
    preconditioner = 1 / (1 + RATIO_CURVATURE * mean_squared_gradient(modes) + STEP_SIZE * penalty)

    amplitudes = apply_per_axis(start.control_mm / level.voxel_mm, [axis.from_knots for axis in modes])
    velocity, momentum = torch.zeros_like(amplitudes), COARSE_MOMENTUM if level.is_coarse else MOMENTUM
    for step in range(level.steps):
        gradient = similarity.gradient(amplitudes, step).addcmul_(penalty, amplitudes).mul_(preconditioner)
        velocity = gradient.add(velocity, alpha=momentum)
        # The steps shrink to nothing, which averages out the differences between the lattices.
        step_size = STEP_SIZE * min(1, 1.5 * (1 - step / level.steps))
        amplitudes.sub_(gradient.add_(velocity, alpha=momentum), alpha=step_size)
    control_mm = apply_per_axis(amplitudes * level.voxel_mm, [axis.to_knots for axis in modes])
    return replace(start, control_mm=control_mm)


def _similarity(
    inspiration: TissueImage, expiration: TissueImage, modes: Sequence[AxisModes], level: PyramidLevel
) -> Similarity:
    def at_level(image: TissueImage, blur_voxels: float) -> tuple[TissueImage, Tensor]:
        source = image.coarse.without_surroundings() if level.is_coarse else image
        resampled = source.resampled(level.voxel_mm, blur_voxels * level.voxel_mm)
        return resampled, resampled.vessel_contrast()

    (fixed, fixed_contrast), (moving, moving_contrast) = overlapped_map(
        inspiration.tissue.device,
        lambda each: at_level(*each),
        ((inspiration, INSPIRATORY_BLUR), (expiration, EXPIRATORY_BLUR)),
    )
    lattices = Lattices((fixed.lung > 0.05) | level.counts_surroundings, level.stride)
    moving_channels = torch.stack([moving.tissue, moving_contrast])
    return Similarity(fixed, fixed_contrast, moving_channels, lattices, modes, level.vessel_weight)
