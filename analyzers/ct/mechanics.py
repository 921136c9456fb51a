"""How each piece of lung deforms and empties (Ho et al. 2021, after Amelon et al. 2011)."""

from math import pi

import torch
from torch import Tensor

from analyzers.ct import measures
from analyzers.registration.aligned import AlignedPair
from analyzers.results import Measure

LEAST_STRETCH = 0.02  # keeps a voxel that is about to fold finite


def deformation_indices(gradient: Tensor) -> dict[Measure, Tensor]:
    """Return J, ADI and SRI for (n, 3, 3) gradients of the map from inspiration to expiration."""
    # On the CPU, which takes a tenth of a second: cuSOLVER limits the size of a batch.
    squared: Tensor = torch.linalg.eigvalsh((gradient @ gradient.mT).cpu()).to(gradient.device)
    # The least shrinking on expiration is the least stretch on inspiration, so the order reverses.
    most, middle, least = squared.clamp(min=LEAST_STRETCH**2).rsqrt().unbind(-1)
    rod, slab = (most - middle) / middle, (middle - least) / least
    return {
        measures.JACOBIAN: most * middle * least,
        measures.ADI: torch.hypot(rod, slab),
        measures.SRI: torch.atan2(rod, slab) / (pi / 2),
    }


def local_mechanics(aligned: AlignedPair) -> dict[Measure, Tensor]:
    """Return each measure at the voxels of `aligned.in_lung`."""
    lung = aligned.in_lung
    inhaled_air, exhaled_air = (
        (1 - each.tissue[lung]).clamp(0, 1) for each in (aligned.inspiration, aligned.expiration)
    )
    air_change = inhaled_air - exhaled_air * aligned.volume_ratio[lung]
    return deformation_indices(aligned.gradient[:, :, lung].movedim(2, 0)) | {measures.AIR_CHANGE: air_change}
