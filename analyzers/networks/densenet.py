"""DenseNet121 with WILDCAT pooling, for chest radiographs."""

import re
from collections import OrderedDict
from collections.abc import Mapping

import torch
from monai.networks.nets.densenet import DenseNet121
from torch import Tensor, nn

from analyzers.networks.classifiers import Classifier

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class DenseNetWildcat(Classifier):
    """Takes grey pictures from −1 to 1."""

    def __init__(self) -> None:
        super().__init__()
        layers = DenseNet121(spatial_dims=2, in_channels=3, out_channels=1).features.named_children()
        self.features = nn.Sequential(OrderedDict(colour=_AsPhotograph(), **dict(layers), relu5=nn.ReLU()))
        self.head = Wildcat(1024)
        nn.utils.convert_conv2d_weight_memory_format(self, torch.channels_last)  # faster on CPU and GPU


class _AsPhotograph(nn.Module):
    """Give a grey picture the three channels and the range that ImageNet weights expect."""

    def forward(self, grey: Tensor) -> Tensor:
        mean, std = grey.new_tensor([_IMAGENET_MEAN, _IMAGENET_STD])[..., None, None].unbind()
        return (((grey + 1) / 2 - mean) / std).contiguous(memory_format=torch.channels_last)


class Wildcat(nn.Module):
    """Average several maps for the class, then add its strongest regions to a part of its weakest."""

    def __init__(self, channels: int, maps: int = 4, share: float = 0.2, alpha: float = 0.7) -> None:
        super().__init__()
        self.maps = nn.Conv2d(channels, maps, 1)
        self.share, self.alpha = share, alpha

    def forward(self, features: Tensor) -> Tensor:
        regions: Tensor = self.maps(features).mean(1).flatten(1).sort().values
        count = max(1, round(self.share * regions.shape[1]))
        return (regions[:, -count:].mean(1) + self.alpha * regions[:, :count].mean(1)) / 2


def imagenet_features(published: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename timm's DenseNet121 weights to those of `DenseNetWildcat.features`."""
    return {
        re.sub(r"(denselayer\d+)\.", r"\1.layers.", name.removeprefix("features.")): weights
        for name, weights in published.items()
        if name.startswith("features.")
    }
