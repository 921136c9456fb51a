"""The network that goes with each kind of input."""

from analyzers.models.card import InputSpec
from analyzers.networks.classifier import Classifier
from analyzers.networks.cprm import Cprm
from analyzers.networks.voxresnet import VoxResNet


def build_network(spec: InputSpec) -> Classifier:
    """Return a network with random weights."""
    if spec.network == "cprm":
        return Cprm(spec.channels, spec.shape)
    if spec.network == "voxresnet":
        return VoxResNet()
    from analyzers.networks.densenet import DenseNetWildcat  # MONAI takes seconds to import

    return DenseNetWildcat()
