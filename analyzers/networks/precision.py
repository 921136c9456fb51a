"""Half precision for the convolutions, only where a network shows that it gives the same scores."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from analyzers.networks.classifier import Classifier

PROBE_CELLS = (4, 8, 16, 64)  # a probe for each, from smooth to grainy
# A score moves by at most a quarter of its logit, so this is half of what would show in two decimals.
MOST_LOGIT_CHANGE = 0.01


def features_of(network: Classifier, batch: Tensor, *, mixed: bool) -> Tensor:
    """Return the last feature map as float32. Unless `mixed`, cuDNN may not round to TF32 either."""
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=mixed),
        torch.autocast(batch.device.type, torch.float16, enabled=mixed),
    ):
        features: Tensor = network.features(batch)
    if mixed and not features.isfinite().all():
        return features_of(network, batch, mixed=False)
    return features.float()


@torch.no_grad()
def keeps_its_scores(network: Classifier, input_shape: tuple[int, ...], slope: float) -> bool:
    """Compare mixed precision with float32 on fixed probes. Logits show what a score near 0 or 1 hides."""
    random, (channels, *shape) = torch.Generator().manual_seed(0), input_shape
    for cells in PROBE_CELLS:
        noise = torch.rand(1, channels, *[cells] * len(shape), generator=random)
        probe = interpolate(noise, shape).to(next(network.parameters()).device)
        exact, mixed = (network.head(features_of(network, probe, mixed=each)) for each in (False, True))
        if not slope * (exact - mixed).abs() <= MOST_LOGIT_CHANGE:
            return False
    return True
