"""The DINOv2 vision transformer (Oquab et al. 2023), as an encoder of radiographs.

It is built from torch's own layers, so a trained model needs no other library, and the keys of its saved
weights cannot change with one. `parenchyma.training.backbone` converts published weights to them.
"""

from math import prod

import torch
from torch import Tensor, nn

LAYER_NORM_EPSILON = 1e-6
MLP_RATIO = 4


class Dinov2(nn.Module):
    """Maps (n, 1, *shape) pictures from −1 to 1 to (n, width, *grid) features, with a cell for each patch."""

    def __init__(self, shape: tuple[int, ...], *, width: int, layers: int, heads: int, patch_px: int) -> None:
        super().__init__()
        self.grid = tuple(size // patch_px for size in shape)
        self.patches = nn.Conv2d(1, width, patch_px, stride=patch_px)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, prod(self.grid), width))
        settings = width, heads, MLP_RATIO * width, 0.0, "gelu", LAYER_NORM_EPSILON
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(*settings, batch_first=True, norm_first=True) for _ in range(layers))
        )
        self.norm = nn.LayerNorm(width, LAYER_NORM_EPSILON)

    def forward(self, pictures: Tensor) -> Tensor:
        patches = self.patches(3 * pictures).flatten(2).mT + self.positions  # × 3 gives unit variance
        tokens = self.layers(torch.cat([self.class_token.expand(len(patches), -1, -1), patches], 1))
        return torch.unflatten(self.norm(tokens[:, 1:]).mT, 2, self.grid)
