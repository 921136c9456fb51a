"""The VoxResNet variant that classifies one inspiratory CT."""

from torch import Tensor, nn

from analyzers.networks.classifier import Classifier


class VoxResNet(Classifier):
    """Two convolutions of 32; three times a stride of 2 and two VoxRes modules of 64; global pooling."""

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


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))


class _VoxRes(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.residual = nn.Sequential(_convolution(64, 64), _convolution(64, 64))

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.residual(features)
        return features + residual
