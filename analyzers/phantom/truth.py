"""The known answer. It shares no code with the analyzers, so that it can judge them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from analyzers.geometry import Labels
from analyzers.phantom.breathing import Breath
from analyzers.phantom.scanner import Scan
from analyzers.phantom.thorax import Thorax

REGIONS = {"whole_lung": (1, 2), "right_lung": (1,), "left_lung": (2,)}
SHARES = ("normal_pct", "fsad_pct", "emphysema_pct", "unclassified_pct")  # labels 1 to 4


def true_prm(inspiration: Scan, expiration: Scan, breath: Breath) -> Labels:
    """Classify the filtered scans under the true motion. Label 0 is not lung, or is above -500 HU."""
    inhaled = _filtered(inspiration)
    counted = (inspiration.lungs > 0) & (inhaled <= -500)
    places_mm = breath.to_expiration(inspiration.lattice.to_mm(counted.nonzero()))
    trapped = expiration.lattice.sample(_filtered(expiration)[None].float(), places_mm)[0] <= -856
    labels = torch.where(inhaled[counted] <= -950, torch.where(trapped, 3, 4), torch.where(trapped, 2, 1))
    return torch.zeros_like(inspiration.lungs).masked_scatter_(counted, labels.byte()).numpy()


def true_figures(prm: Labels, inspiration: Scan, expiration: Scan) -> dict[str, dict[str, float]]:
    figures, voxel_l = {}, inspiration.lattice.grid.voxel_ml / 1000
    for region, sides in REGIONS.items():
        inhaled, exhaled = (np.isin(s.lungs.numpy(), sides, kind="sort") for s in (inspiration, expiration))
        counts = np.bincount(prm[inhaled], minlength=5)[1:]
        figures[region] = dict(zip(SHARES, (100 * counts / counts.sum()).tolist(), strict=True)) | {
            "inspiratory_volume_l": voxel_l * int(np.count_nonzero(inhaled)),
            "expiratory_volume_l": voxel_l * int(np.count_nonzero(exhaled)),
        }
    return figures


def place_landmarks(
    thorax: Thorax, inspiration: Scan, breath: Breath, random: torch.Generator
) -> NDArray[np.float64]:
    """Return 3,000 points from all through the lungs, then 1,000 from 2 to 6 mm under the pleura."""
    points = inspiration.lattice.to_mm(inspiration.lungs.nonzero())
    points = points[torch.randint(len(points), (20_000,), generator=random)]
    depth_mm = -thorax.lattice.sample(thorax.lungs[None], points)[0]
    near_pleura = points[(depth_mm > 2) & (depth_mm < 6)]
    inhaled = torch.cat([points[depth_mm > 2][:3000], near_pleura[-1000:]])
    return torch.cat([inhaled.flip(1), breath.to_expiration(inhaled).flip(1)], 1).double().numpy()


def _filtered(scan: Scan) -> Tensor:
    return torch.cat([_median_3x3(slab) for slab in torch.split(scan.hu, 8)])


def _median_3x3(hu: Tensor) -> Tensor:
    """Sort each column of three; the median is then that of the highest low, middle and lowest high."""
    padded = pad(hu, (1, 1, 1, 1))
    columns = _sort3(padded[:, :-2], padded[:, 1:-1], padded[:, 2:])
    low, middle, high = (_sort3(rank[..., :-2], rank[..., 1:-1], rank[..., 2:]) for rank in columns)
    return _sort3(low[2], middle[1], high[0])[1]


def _sort3(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = a.minimum(b), a.maximum(b)
    return low.minimum(c), low.maximum(high.minimum(c)), high.maximum(c)
