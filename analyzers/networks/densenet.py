"""DenseNet121, for radiographs. It has its own module because MONAI imports slowly."""

from collections import OrderedDict

import torch
from monai.networks.nets.densenet import DenseNet
from torch import Tensor, nn

from analyzers.networks.classifiers import Classifier
from analyzers.networks.wildcat import Wildcat

CHANNELS, EARLY_CHANNELS = 1024, 512
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class DenseNetWildcat(Classifier):
    """The paper's network. It takes one-channel pictures with values from −1 to 1."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(OrderedDict(all_layers()))
        self.head = Wildcat(CHANNELS)


def all_layers() -> dict[str, nn.Module]:
    return _layers((6, 12, 24, 16)) | {"relu5": nn.ReLU()}


def early_layers() -> dict[str, nn.Module]:
    """Return the layers up to the eighth of the third dense block. They respond to texture, not to objects.

    The picture is doubled in size first, so that they see finer texture. A cell of the output is 16 pixels.
    """
    layers = _layers((6, 12, 8))
    del layers["norm5"]
    return {"enlarge": nn.Upsample(scale_factor=2, mode="bilinear"), **layers, "pool": nn.AvgPool2d(2)}


def _layers(block_sizes: tuple[int, ...]) -> dict[str, nn.Module]:
    features = DenseNet(spatial_dims=2, in_channels=3, out_channels=1, block_config=block_sizes).features
    nn.utils.convert_conv2d_weight_memory_format(features, torch.channels_last)  # faster on CPU and GPU
    return {"colour": _ToImageNetRgb(), **dict(features.named_children())}


class _ToImageNetRgb(nn.Module):
    """Gives a grey picture the three channels and the normalisation that ImageNet weights expect."""

    def forward(self, grey: Tensor) -> Tensor:
        mean, std = grey.new_tensor([_IMAGENET_MEAN, _IMAGENET_STD])[..., None, None].unbind()
        return (((grey + 1) / 2 - mean) / std).contiguous(memory_format=torch.channels_last)
