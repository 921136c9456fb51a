"""What the networks are given. Training and inference share this preprocessing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Sample:
    input: Tensor  # float32 (channels, *shape), as the model's `InputSpec` says
    measurements: Mapping[str, float] = field(default_factory=dict)  # of a pair: fsad_pct, emphysema_pct
