"""DenseNet121 with WILDCAT pooling, for radiographs. It has its own module because MONAI imports slowly."""

from collections import OrderedDict

import torch
from monai.networks.nets.densenet import DenseNet121
from torch import Tensor, nn

from analyzers.networks.classifiers import Classifier

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class DenseNetWildcat(Classifier):
    """Takes one-channel pictures with values from −1 to 1."""

    def __init__(self) -> None:
        super().__init__()
        layers = DenseNet121(spatial_dims=2, in_channels=3, out_channels=1).features.named_children()
        self.features = nn.Sequential(OrderedDict(colour=_ToImageNetRgb(), **dict(layers), relu5=nn.ReLU()))
        self.head = Wildcat(1024)
        nn.utils.convert_conv2d_weight_memory_format(self, torch.channels_last)  # faster on CPU and GPU


class _ToImageNetRgb(nn.Module):
    """Gives a grey picture the three channels and the normalisation that ImageNet weights expect."""

    def forward(self, grey: Tensor) -> Tensor:
        mean, std = grey.new_tensor([_IMAGENET_MEAN, _IMAGENET_STD])[..., None, None].unbind()
        return (((grey + 1) / 2 - mean) / std).contiguous(memory_format=torch.channels_last)


class Wildcat(nn.Module):
    """Averages several class maps, then pools the highest regions plus `alpha` times the lowest."""

    def __init__(self, channels: int, maps: int = 4, fraction: float = 0.2, alpha: float = 0.7) -> None:
        super().__init__()
        self.maps = nn.Conv2d(channels, maps, 1)
        self.fraction, self.alpha = fraction, alpha

    def forward(self, features: Tensor) -> Tensor:
        regions: Tensor = self.maps(features).mean(1).flatten(1).sort().values
        count = max(1, round(self.fraction * regions.shape[1]))
        return (regions[:, -count:].mean(1) + self.alpha * regions[:, :count].mean(1)) / 2
