"""Running a network for inference: mixed precision where it is safe, and Grad-CAM in 2D and 3D."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from analyzers.networks.classifiers import Classifier

PROBE_RESOLUTIONS = (4, 8, 16, 64)  # of the noise in each test input, from smooth to grainy
# A score changes by at most a quarter of the change in its logit, so this allows 0.0025 of a score.
MAX_LOGIT_CHANGE = 0.01


def compute_features(network: Classifier, batch: Tensor, *, mixed: bool) -> Tensor:
    """Return the last feature map as float32. Without `mixed` precision, cuDNN's TF32 is off too."""
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=mixed),
        torch.autocast(batch.device.type, torch.float16, enabled=mixed),
    ):
        features: Tensor = network.features(batch)
    if mixed and not features.isfinite().all():
        return compute_features(network, batch, mixed=False)
    return features.float()


@torch.no_grad()
def is_mixed_precision_safe(network: Classifier, input_shape: tuple[int, ...], slope: float) -> bool:
    """Compare mixed precision with float32 on fixed inputs, by logit: scores near 0 or 1 hide differences."""
    random, (channels, *shape) = torch.Generator().manual_seed(0), input_shape
    for resolution in PROBE_RESOLUTIONS:
        noise = torch.rand(1, channels, *[resolution] * len(shape), generator=random)
        probe = interpolate(noise, shape).to(next(network.parameters()).device)
        exact, mixed = (network.head(compute_features(network, probe, mixed=each)) for each in (False, True))
        if not slope * (exact - mixed).abs() <= MAX_LOGIT_CHANGE:
            return False
    return True


def grad_cam(head: nn.Module, features: Tensor, reference: Tensor | float = 0) -> tuple[Tensor, Tensor]:
    """Return the logits of (batch, channels, *grid) features, and the (batch, *grid) activation maps.

    Only the head is differentiated, so this adds almost nothing to the cost of the forward pass.
    """
    with torch.enable_grad():
        features = features.detach().requires_grad_()
        logits = head(features)
        (gradients,) = torch.autograd.grad(logits.sum(), features)
    importance = gradients.mean(dim=tuple(range(2, features.ndim)), keepdim=True)
    return logits.detach(), (importance * (features.detach() - reference)).sum(1).relu()


def heat_map(activation: Tensor, score: float, shape: tuple[int, ...]) -> Tensor:
    """Upsample one activation map, and scale its maximum to the score so that a low score looks faint."""
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    heat: Tensor = interpolate(activation[None, None], shape, mode=mode)[0, 0]
    return heat / heat.max().clamp_min(1e-20) * score
