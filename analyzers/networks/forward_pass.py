"""Half precision for the convolutions, only where a network shows that it gives the same scores."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from analyzers.networks.classifiers import Classifier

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


# MERGED: Grad-CAM, for pictures and volumes alike.


def grad_cam(head: nn.Module, features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits of (batch, channels, *places) features, and the (batch, *places) evidence for them.

    Only the head is differentiated, so this costs next to nothing beyond the forward pass.
    """
    with torch.enable_grad():
        features = features.detach().requires_grad_()
        logits = head(features)
        (gradients,) = torch.autograd.grad(logits.sum(), features)
    importance = gradients.mean(dim=tuple(range(2, features.ndim)), keepdim=True)
    return logits.detach(), (importance * features.detach()).sum(1).relu()


def heat_map(evidence: Tensor, score: float, shape: tuple[int, ...]) -> Tensor:
    """Enlarge one case's evidence, with its hottest place as hot as the score: a low score stays cool."""
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    heat: Tensor = interpolate(evidence[None, None], shape, mode=mode)[0, 0]
    return heat / heat.max().clamp_min(1e-20) * score
