"""A small U-Net in 2D or 3D, for the segmenters whose weights ship with the product."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, avg_pool3d, interpolate

from analyzers.devices import mixed_precision


def blocks_to_channels(values: Tensor) -> Tensor:
    """Turn each block of 2×2×2 voxels into 8 channels, which keeps the detail at an eighth of the cost."""
    n, channels, z, y, x = values.shape
    blocks = values.reshape(n, channels, z // 2, 2, y // 2, 2, x // 2, 2)
    return blocks.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(1, 4)


def channels_to_blocks(values: Tensor) -> Tensor:
    n, _, z, y, x = values.shape
    blocks = torch.unflatten(values, 1, (-1, 2, 2, 2)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return blocks.reshape(n, -1, 2 * z, 2 * y, 2 * x)


class UNet(nn.Module):
    """Maps (n, inputs, *grid) to (n, outputs, *grid) logits. Each width after the first halves the grid.

    Skip connections are added, not concatenated, which halves the decoder's work.
    """

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], *, is_2d: bool = False) -> None:
        super().__init__()
        convolution, norm = (nn.Conv2d, nn.BatchNorm2d) if is_2d else (nn.Conv3d, nn.BatchNorm3d)
        self.pool = avg_pool2d if is_2d else avg_pool3d
        self.layout = torch.channels_last if is_2d else torch.channels_last_3d

        def layers(a: int, b: int) -> list[nn.Module]:
            return [convolution(a, b, 3, padding=1, bias=False), norm(b), nn.ReLU(True)]

        self.encoder = nn.ModuleList(
            nn.Sequential(*layers(a, b), *layers(b, b)) for a, b in pairwise([inputs, *widths])
        )
        self.narrow = nn.ModuleList(convolution(b, a, 1) for a, b in pairwise(widths))
        self.decoder = nn.ModuleList(nn.Sequential(*layers(width, width)) for width in widths[:-1])
        self.head = convolution(widths[0], outputs, 1)

    def forward(self, values: Tensor) -> Tensor:
        values, skips = values.contiguous(memory_format=self.layout), []
        for level, block in enumerate(self.encoder):
            values = block(self.pool(values.float(), 2, ceil_mode=True) if level else values)
            skips.append(values)
        for level in reversed(range(len(self.decoder))):
            skip = skips[level]
            values = self.decoder[level](skip + interpolate(self.narrow[level](values), skip.shape[2:]))
        logits: Tensor = self.head(values)
        return logits

    def infer(self, values: Tensor) -> Tensor:
        """Run one input. Use bfloat16, as in training, on a CPU that has it: that is twice as fast."""
        with mixed_precision(values.device, is_wanted=values.is_cpu):
            logits: Tensor = self(values[None])[0]
        return logits.float()

    def save(self, path: Path, credit: str) -> None:
        """Write the weights as float16, with a credit for their training data."""
        weights = {name: values for name, values in self.state_dict().items() if values.is_floating_point()}
        save_file(
            {name: values.half().contiguous() for name, values in weights.items()}, path, {"credit": credit}
        )

    def load(self, path: Path, device: torch.device) -> Self:
        self.load_state_dict(load_file(path))
        return self.to(device).eval().requires_grad_(False)
