"""Checks that a radiograph's two lung fields can be found, for the models that pool within them."""

from functools import cache

import numpy as np
import torch
from scipy import ndimage

from analyzers.geometry import Floats
from analyzers.networks.lung_fields import WEIGHTS, LungFieldNetwork

_MIN_FIELD_FRACTION = 0.01  # of the picture, which may have wide blank margins
_MIN_AREA_RATIO = 0.2  # of the smaller field to the larger


def field_probability(picture: Floats) -> Floats:
    """Return the probability of lung field, as a square map that covers the whole of an upright picture."""
    logits: torch.Tensor = _load_network()(torch.from_numpy(np.ascontiguousarray(picture))[None, None])
    return logits[0, 0].sigmoid().numpy()


def why_no_fields(picture: Floats) -> str | None:
    """Return the reason to decline a radiograph, if its two lung fields cannot be found."""
    labels, _ = ndimage.label(field_probability(picture) > 0.5)
    *_, smaller, larger = np.sort(np.bincount(labels.ravel(), minlength=3)[1:]) / labels.size
    if smaller >= max(_MIN_FIELD_FRACTION, _MIN_AREA_RATIO * larger):
        return None
    return (
        "Its two lung fields could not be found: check that it shows both lungs from apex to diaphragm, "
        "and that it is neither too light nor too dark."
    )


@cache
def _load_network() -> LungFieldNetwork:
    return LungFieldNetwork().load(WEIGHTS, torch.device("cpu"))
