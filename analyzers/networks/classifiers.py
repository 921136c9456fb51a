"""What the three networks have in common."""

from math import prod

from torch import Tensor, nn


class Classifier(nn.Module):
    """`features` gives the last feature map, which Grad-CAM reads, and `head` turns that into one logit."""

    features: nn.Sequential
    head: nn.Module

    def forward(self, batch: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(batch))
        return logits


# MERGED: 3D-cPRM: a small 3D network that tells COPD from a map of an inspiratory and expiratory pair.


class Cprm(Classifier):
    """Three blocks of convolution, batch norm and pooling; then dense layers of 128, 128 and 2."""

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
            nn.MaxPool3d(2),  # here, so that Grad-CAM sees the map at twice the resolution
            nn.Flatten(),
            nn.Linear(128 * prod(size // 8 for size in shape), 128),
            nn.ReLU(),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, 2),
            _LogOdds(),
        )


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv3d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU(True)]


class _LogOdds(nn.Module):
    """The sigmoid of this is the paper's two-way softmax."""

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs[:, 1] - outputs[:, 0]


# MERGED: The VoxResNet variant that classifies one inspiratory CT.


class VoxResNet(Classifier):
    """Two convolutions of 32; three times a stride of 2 and two VoxRes modules of 64; global pooling."""

    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(_voxresnet_convolution(inputs, 64, stride=2), _VoxRes(), _VoxRes())
            for inputs in (32, 64, 64)
        ]
        self.features = nn.Sequential(_voxresnet_convolution(1, 32), _voxresnet_convolution(32, 32), *stages)
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool3d(1),
            nn.Flatten(),
            nn.Linear(64, 64),
            nn.LeakyReLU(),
            nn.Linear(64, 1),
            nn.Flatten(0),
        )


def _voxresnet_convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))


class _VoxRes(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.residual = nn.Sequential(_voxresnet_convolution(64, 64), _voxresnet_convolution(64, 64))

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.residual(features)
        return features + residual
