"""The two networks of the lobe segmenter, and their inputs. `tools.lobes` trains them.

The fissure network looks at a few centimetres of lung at a time, and marks fissures and the vessel-free
sheets around them. The shape network sees a whole lung and those marks, and divides it as real lungs are
divided: it bridges gaps and ignores accessory fissures.
"""

from pathlib import Path

import torch
from torch import Tensor

from analyzers.networks.unet import UNet, blocks_to_channels, channels_to_blocks
from analyzers.resampling import blur

FISSURE_WEIGHTS = Path(__file__).with_name("fissure_network.safetensors")
SHAPE_WEIGHTS = Path(__file__).with_name("shape_network.safetensors")
VOXEL_MM = 1.5
MARK_SIGMA_MM = 1.3  # a mark falls off from its fissure as a Gaussian
SHAPE_GRID = (48, 40, 32)  # each lung's box is scaled to this
SHAPE_BLUR_MM = 2.2  # keeps a mark from falling between the voxels of that grid
HIGHEST_HU = 0  # denser tissue, contrast and everything outside the lung look the same


class FissureNetwork(UNet):
    """Maps a batch of `fissure_input` to (n, z, y, x) logits of a mark. Each side must be even."""

    def __init__(self) -> None:
        super().__init__(16, 8, (32, 48, 64))

    def forward(self, values: Tensor) -> Tensor:
        return channels_to_blocks(super().forward(blocks_to_channels(values)))[:, 0]


def fissure_input(hu: Tensor, lung: Tensor) -> Tensor:
    """Return the density, and its difference from the nearby parenchyma, which shows faint fissures."""
    hu = torch.where(lung, hu.clamp(-1100, HIGHEST_HU), HIGHEST_HU)
    # These weights favour dark voxels, so that vessels and the chest wall do not raise the local mean.
    weights = torch.exp((-1000 - hu) / 150)
    total_hu, total = blur(torch.stack([weights * hu, weights]), 2)
    return torch.stack([torch.log1p((hu + 1100) / 100) - 1.5, torch.tanh((hu - total_hu / total) / 70)])


class ShapeNetwork(UNet):
    """Gives two logits: the lower lobe against the rest, and the middle lobe against the upper."""

    def __init__(self) -> None:
        super().__init__(6, 2, (16, 32, 64, 96))


def shape_input(lung: Tensor, marks: Tensor, *, is_left: bool) -> Tensor:
    """Stack a lung and its marks, both on `SHAPE_GRID`, with coordinates. A left lung comes mirrored."""
    axes = [torch.linspace(-1, 1, count, device=lung.device) for count in SHAPE_GRID]
    return torch.stack(
        [lung, 4 * marks, torch.full_like(lung, is_left), *torch.meshgrid(axes, indexing="ij")]
    )
