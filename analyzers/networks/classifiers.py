"""The base class of all three networks, and the two CT networks: 3D-cPRM and VoxResNet.

The order and nesting of the layers give the keys of saved weights, so they must not change.
"""

from math import prod

from torch import Tensor, nn


class Classifier(nn.Module):
    """`features` gives the last feature map, which Grad-CAM reads, and `head` turns that into one logit."""

    features: nn.Sequential
    head: nn.Module

    def forward(self, batch: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(batch))
        return logits

    def typical_features(self, features: Tensor) -> Tensor | float:
        """Return the reference for Grad-CAM, which shows only what these features add to it."""
        return 0


class Cprm(Classifier):
    """3D-cPRM (Ho et al. 2021), which detects COPD in a map made from an inspiration and an expiration."""

    def __init__(self, channels: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *_convolution(channels, 32),
            nn.MaxPool3d(2),
            *_convolution(32, 64),
            nn.MaxPool3d(2),
            *_convolution(64, 128),
        )
        self.head = nn.Sequential(
            nn.MaxPool3d(2),  # in the head, so that Grad-CAM has twice the resolution
            nn.Flatten(),
            nn.Linear(128 * prod(size // 8 for size in shape), 128),
            nn.ReLU(),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, 2),
            _LogOdds(),
        )


class _LogOdds(nn.Module):
    """Reduces two outputs to one logit, whose sigmoid equals the paper's two-class softmax."""

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs[:, 1] - outputs[:, 0]


class VoxResNet(Classifier):
    """The VoxResNet variant that classifies one inspiratory CT."""

    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(_convolution(inputs, 64, stride=2), _VoxRes(), _VoxRes()) for inputs in (32, 64, 64)
        ]
        self.features = nn.Sequential(_convolution(1, 32), _convolution(32, 32), *stages)
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool3d(1),
            nn.Flatten(),
            nn.Linear(64, 64),
            nn.LeakyReLU(),
            nn.Linear(64, 1),
            nn.Flatten(0),
        )


class _VoxRes(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.residual = nn.Sequential(_convolution(64, 64), _convolution(64, 64))

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.residual(features)
        return features + residual


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))
