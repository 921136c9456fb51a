"""3D-cPRM: a small 3D network that tells COPD from a map of an inspiratory and expiratory pair."""

from math import prod

from torch import Tensor, nn

from analyzers.networks.classifier import Classifier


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
