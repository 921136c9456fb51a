"""Checks that a radiograph's two lung fields can be found, for the models that pool within them."""

from functools import cache

import numpy as np
import torch
from scipy import ndimage

from analyzers.geometry import Floats
from analyzers.networks.lung_fields import WEIGHTS, LungFieldNetwork

_MIN_PROBABILITY = 0.8  # at 0.5, a blank picture has fields, and two real ones may touch
_POSSIBLE_PROBABILITY = 0.2
_MIN_SURE_SHARE = 0.5  # of the area that is possibly lung; noise has under 0.4, and chests over 0.55
_MIN_FIELD_FRACTION = 0.01  # of the picture, which may have wide blank margins
_MIN_AREA_RATIO = 0.2  # of the smaller field to the larger
_MAX_END_WIDTH = 0.7  # of the fields at their top or bottom, over their greatest width; whole lungs taper


def field_probability(picture: Floats) -> Floats:
    """Return the probability of lung field, as a square map that covers the whole of an upright picture."""
    logits: torch.Tensor = _load_network()(torch.from_numpy(np.ascontiguousarray(picture))[None, None])
    return logits[0, 0].sigmoid().numpy()


def why_no_fields(picture: Floats) -> str | None:
    """Return the reason to decline a radiograph, if its two lung fields cannot be found whole."""
    probability = field_probability(picture)
    labels, _ = ndimage.label(probability > _MIN_PROBABILITY)
    areas = np.bincount(labels.ravel(), minlength=3)[1:] / labels.size
    smaller, larger = areas.argsort()[-2:]
    is_unsure = (
        areas[smaller] + areas[larger] < _MIN_SURE_SHARE * (probability > _POSSIBLE_PROBABILITY).mean()
    )
    if is_unsure or areas[smaller] < max(_MIN_FIELD_FRACTION, _MIN_AREA_RATIO * areas[larger]):
        return (
            "Its two lung fields could not be found: check that it shows both lungs from apex to diaphragm, "
            "and that it is neither too light nor too dark."
        )
    widths = np.trim_zeros(np.isin(labels - 1, (smaller, larger)).sum(1))
    for part, end in (("tops", widths[:2]), ("bases", widths[-2:])):  # the outermost row may be partial
        if end.max() > _MAX_END_WIDTH * widths.max():
            return (
                f"The {part} of the lungs are cut off: send an image that shows them from apex to diaphragm."
            )
    return None


@cache
def _load_network() -> LungFieldNetwork:
    return LungFieldNetwork().load(WEIGHTS, torch.device("cpu"))
