"""The phantom's motion from inspiration to expiration."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import log, pi

import torch
from torch import Tensor
from torch.nn.functional import softplus

from analyzers.phantom.anatomy import CAVITY, DOME_Z_MM, Thorax, cavity_level
from analyzers.phantom.lattice import Lattice, smoothstep

HEALTHY_RATIO, TRAPPED_RATIO = 2.0, 1.1  # inspiratory over expiratory volume
TABLE_SHIFT_MM = torch.tensor((-6.5, 0.25, 2.25))
STEP_MM = 5.0
SLAB_SLICES = 12  # slices resampled at once, which limits memory use
RECESS_LIFT = 1.2  # the costophrenic recesses rise further than the domes
PLEURA_MM = 2.0  # the plane of sliding lies this far outside the lung


@dataclass(frozen=True)
class Breath:
    """Displacement fields, as (3, z, y, x) millimetres, of everything inside the chest wall."""

    lattice: Lattice
    forward_mm: Tensor  # from inspiration to expiration
    backward_mm: Tensor
    slide_mm: float  # how far the lung slides along the chest wall, at the level of the diaphragm's domes

    def to_expiration(self, points_mm: Tensor) -> Tensor:
        """Refine the result against the backward field, since that field generates the expiratory scan."""
        moved = _displace(self.lattice, self.forward_mm, points_mm)
        for _ in range(2):
            moved += 0.8 * (points_mm - self.to_inspiration(moved))
        return moved

    def to_inspiration(self, points_mm: Tensor) -> Tensor:
        return _displace(self.lattice, self.backward_mm, points_mm)

    def origins(self, scan: Lattice) -> Iterator[Tensor]:
        """Yield, a few slices at a time, where each expiratory voxel lay on inspiration."""
        inner = self.lattice.points() + self.backward_mm.movedim(0, -1)
        level, outer = cavity_level(*inner.unbind(-1)), _lift(inner, self.slide_mm)
        for first in range(0, scan.shape[0], SLAB_SLICES):
            slab = scan.slices(first, min(SLAB_SLICES, scan.shape[0] - first))
            origins = self._resample(inner, slab)
            if self.slide_mm:
                in_wall = self.lattice.resample(level, slab) > PLEURA_MM
                origins = self._resample(outer, slab).where(in_wall[..., None], origins)
            yield origins

    def volume_ratio(self, scan: Lattice) -> Tensor:
        """Return the expiratory over the inspiratory volume of the lung in each expiratory voxel."""
        return self.lattice.resample(1 / _jacobian(self.to_inspiration(self.lattice.points())), scan)

    def _resample(self, points_mm: Tensor, onto: Lattice) -> Tensor:
        return torch.stack([self.lattice.resample(axis, onto) for axis in points_mm.unbind(-1)], -1)


def breathe(thorax: Thorax, diseased: Tensor, diaphragm_mm: float, sliding: bool) -> Breath:
    """Raise the diaphragm, draw in the chest wall, then shift the volume loss to the healthy lobules."""
    lattice = thorax.lattice.respaced((STEP_MM, STEP_MM, STEP_MM))
    points, lung = lattice.points(), thorax.cover(thorax.lungs, lattice)
    trapped = thorax.lattice.resample(diseased, lattice)
    trapped = lattice.blur(trapped * lung, 4) / lattice.blur(lung, 4).clamp(min=1e-3)
    log_wanted = -log(HEALTHY_RATIO) + log(HEALTHY_RATIO / TRAPPED_RATIO) * trapped
    excursion = _wall_excursion(_lift(points, diaphragm_mm), lung, log_wanted.exp())
    warped, slack = points, lung * (1 - 0.5 * trapped)  # `slack` absorbs any remaining volume
    for _ in range(4):
        moved = _draw_in(_lift(warped, diaphragm_mm), excursion)
        growth = (log_wanted - _jacobian(moved).log()) * lung
        growth -= slack * growth.sum() / slack.sum()
        warped = _displace(lattice, (warped - points).movedim(-1, 0), points + _expansion(lattice, growth))
    forward_mm = (_draw_in(_lift(warped, diaphragm_mm), excursion) + TABLE_SHIFT_MM - points).movedim(-1, 0)
    return Breath(lattice, forward_mm, _invert(lattice, forward_mm), diaphragm_mm * sliding)


def _displace(lattice: Lattice, field_mm: Tensor, points_mm: Tensor) -> Tensor:
    return points_mm + lattice.sample(field_mm, points_mm).movedim(0, -1)


def _lift(points_mm: Tensor, rise_mm: float) -> Tensor:
    """Move points up, keeping their relative place in the cross-section, so the pleura maps onto itself."""
    z, y, x = points_mm.unbind(-1)
    descent = (z + 12) / (DOME_Z_MM + 12)
    lifted = z + rise_mm * (softplus(descent, 16) - softplus(descent - RECESS_LIFT, 16))
    back, left = CAVITY.across(z, y, x)
    half_width, half_depth, middle = CAVITY.at(lifted)
    return torch.stack([lifted, middle + back * half_depth, left * half_width], -1)


def _draw_in(points_mm: Tensor, excursion: float) -> Tensor:
    """The sternum falls and the ribs close, while the back stays on the table."""
    z, y, x = points_mm.unbind(-1)
    share = excursion * smoothstep(z, 70, -110)
    return torch.stack([z, y + 0.14 * share * softplus(75 - y, 0.08), x * (1 - 0.08 * share)], -1)


def _wall_excursion(lifted_mm: Tensor, lung: Tensor, wanted: Tensor) -> float:
    """Return how far the chest wall must move, within its range, to expel the air the diaphragm leaves."""
    still, drawn = ((_jacobian(_draw_in(lifted_mm, excursion)) * lung).sum() for excursion in (0, 1))
    return float(((still - (wanted * lung).sum()) / (still - drawn)).clamp(0.2, 1.6))


def _jacobian(moved_mm: Tensor) -> Tensor:
    dz, dy, dx = torch.gradient(moved_mm, spacing=STEP_MM, dim=(0, 1, 2))
    return (dz * torch.cross(dy, dx, dim=-1)).sum(-1)


def _expansion(lattice: Lattice, growth: Tensor) -> Tensor:
    """Return a smooth displacement whose divergence is `growth`, by solving Poisson's equation."""
    waves = [2 * pi * torch.fft.fftfreq(count, STEP_MM) for count in lattice.shape]
    waves[2] = waves[2][: len(waves[2]) // 2 + 1]
    wave = torch.stack(torch.meshgrid(waves, indexing="ij"))
    squared = (wave**2).sum(0).clamp(min=1e-9)
    potential = torch.fft.rfftn(growth) * (-4.5 * squared).exp() / squared
    field: Tensor = torch.fft.irfftn(-1j * wave * potential, lattice.shape)
    _, y, x = lattice.axes
    off_spine = smoothstep(torch.hypot(x, (55 - y).relu()), 5, 60)  # the spine and back are rigid
    return (field * off_spine * smoothstep(y, 130, 70)).movedim(0, -1)


def _invert(lattice: Lattice, field_mm: Tensor) -> Tensor:
    points, inverse = lattice.points(), -field_mm
    for _ in range(12):
        inverse = -lattice.sample(field_mm, points + inverse.movedim(0, -1))
    return inverse
