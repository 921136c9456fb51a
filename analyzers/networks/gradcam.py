"""Grad-CAM, for pictures and volumes alike."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate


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
