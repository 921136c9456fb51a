"""WILDCAT pooling (Durand et al. 2017), over a whole radiograph or within its lung fields."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate, pad

from analyzers.networks.classifiers import Classifier
from analyzers.networks.lung_fields import LungFieldNetwork

_FULL_WEIGHT_FRACTION = 2 / 3  # of a region in lung. Below 1, because fibrosis often lies at a lung's edge
_MIN_WEIGHT = 1e-3
_PLACES = (14, 14)  # the grid of the typical features, whatever the size of the input


class Wildcat(nn.Module):
    """Averages several class maps, then pools the highest regions plus `alpha` times the lowest."""

    def __init__(self, channels: int, maps: int = 4, fraction: float = 0.2, alpha: float = 0.7) -> None:
        super().__init__()
        self.maps = nn.Conv2d(channels, maps, 1)
        self.fraction, self.alpha = fraction, alpha

    def forward(self, features: Tensor) -> Tensor:
        regions: Tensor = self.maps(features).mean(1).flatten(1).sort().values
        count = max(1, round(self.fraction * regions.shape[1]))
        return (regions[:, -count:].mean(1) + self.alpha * regions[:, :count].mean(1)) / 2


class WeightedWildcat(Wildcat):
    """Pools a fraction of the regions' weight, which is the last channel and a factor in the others."""

    def forward(self, features: Tensor) -> Tensor:
        kernel = pad(self.maps.weight.mean(0).flatten(), (0, 1))  # skips the last channel
        assert self.maps.bias is not None
        weights = features[:, -1].detach().flatten(1)
        shares = (features.movedim(1, -1) @ kernel).flatten(1)
        regions, order = (shares / weights.clamp_min(_MIN_WEIGHT) + self.maps.bias.mean()).sort()
        weights = weights.gather(1, order)
        highest = self._mean_of_first(regions.flip(1), weights.flip(1))
        return (highest + self.alpha * self._mean_of_first(regions, weights)) / 2

    def _mean_of_first(self, regions: Tensor, weights: Tensor) -> Tensor:
        """The last region counts in part, so that the score does not jump when a field's edge moves."""
        wanted = self.fraction * weights.sum(1, keepdim=True)
        taken = (wanted - weights.cumsum(1) + weights).clamp_min(0).minimum(weights)
        return (regions * taken / wanted.clamp_min(1e-6)).sum(1)


class FieldSegmenter(LungFieldNetwork):
    """A model's own copy of the segmenter, so that no later release changes its scores. It never trains."""

    @torch.no_grad()
    def forward(self, values: Tensor) -> Tensor:
        """Return the probability of lung field."""
        with torch.autocast(values.device.type, enabled=False):
            return super().forward(values).sigmoid()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class WeightedFeatures(nn.Sequential):
    """An encoder's standardised features, and a last channel with each region's weight: its part in lung.

    The weight applies twice: it fades a region's features, and sets the region's share in the pooling. Both
    are applied here, so that Grad-CAM shows what each region adds to the score. Without a `segmenter`, every
    weight is 1.
    """

    mean: Tensor
    spread: Tensor
    typical: Tensor

    def __init__(self, layers: dict[str, nn.Module], channels: int, *, within_lung_fields: bool) -> None:
        super().__init__()
        self.segmenter = FieldSegmenter().eval() if within_lung_fields else None
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("spread", torch.ones(channels))
        self.register_buffer("typical", torch.zeros(channels, *_PLACES))

    def forward(self, input: Tensor) -> Tensor:
        features = input
        for layer in self:
            features = features if layer is self.segmenter else layer(features)
        fields = self.segmenter(input) > 0.5 if self.segmenter else torch.ones_like(input)
        in_field = adaptive_avg_pool2d(fields.float(), (features.shape[2], features.shape[3]))
        weights = (in_field / _FULL_WEIGHT_FRACTION).clamp_max(1)
        standardised = (features.float() - self.mean[:, None, None]) / self.spread[:, None, None]
        return torch.cat([standardised * weights**2, weights], 1)

    @torch.no_grad()
    def standardise(self, pictures: list[Tensor]) -> None:
        """Give each feature's average over a picture a mean of 0 and a spread of 1, across these pictures.

        Also record the features that are typical of each place.
        """
        sums = torch.stack([self._sums_by_place(picture) for picture in pictures])
        totals, by_place = sums.sum((2, 3)), sums.sum(0)
        averages = totals[:, :-1] / totals[:, -1:].clamp_min(_MIN_WEIGHT) * self.spread + self.mean
        # The added term stops a feature that is nearly constant from being magnified.
        mean, spread = averages.mean(0), averages.std(0) + 0.01 * averages.std(0).mean() + 1e-6
        typical = by_place[:-1].movedim(0, -1) / by_place[-1, ..., None].clamp_min(_MIN_WEIGHT)
        is_seen = by_place[-1] > 1  # lung in more than one picture
        self.typical = ((typical * self.spread + self.mean - mean) / spread).movedim(-1, 0) * is_seen
        self.mean, self.spread = mean, spread

    def _sums_by_place(self, picture: Tensor) -> Tensor:
        """Return the features times their weight, and then the weight, on the grid of `typical`."""
        features, weights = self(picture[None])[0].split([len(self.mean), 1])
        return adaptive_avg_pool2d(torch.cat([features / weights.clamp_min(_MIN_WEIGHT), weights]), _PLACES)


class WeightedWildcatNetwork(Classifier):
    """Takes one-channel pictures with values from −1 to 1."""

    def __init__(self, layers: dict[str, nn.Module], channels: int, *, within_lung_fields: bool) -> None:
        super().__init__()
        self.features = WeightedFeatures(layers, channels, within_lung_fields=within_lung_fields)
        self.head = WeightedWildcat(channels, fraction=0.5)
        for parameter in self.head.parameters():  # random weights would still show after a short run
            nn.init.zeros_(parameter)

    def typical_features(self, features: Tensor) -> Tensor:
        """Normal anatomy, such as the spine, raises the class map on every film, so it is given no heat."""
        assert isinstance(self.features, WeightedFeatures)
        typical = interpolate(self.features.typical[None], features.shape[2:], mode="bilinear")
        weights = features[:, -1:]
        return torch.cat([typical * weights**2, weights], 1)
