"""Volume and density measures of one phase, from the histogram of a region."""

import numpy as np
from numpy.typing import NDArray

from analyzers.ct import measures
from analyzers.ct.thresholds import EMPHYSEMA_HU, HIGH_ATTENUATION_HU, MILD_EMPHYSEMA_HU, TRAPPING_HU
from analyzers.geometry import Hounsfield
from analyzers.registration.tissue import AIR_HU, TISSUE_HU
from analyzers.results import Measure

HU = np.arange(-2048, 3072)  # a bin for every value
_AIR_FRACTION = ((TISSUE_HU - HU) / (TISSUE_HU - AIR_HU)).clip(0, 1)

Counts = NDArray[np.float64]


def bins_of(hu: Hounsfield) -> Hounsfield:
    return np.asarray(hu.clip(int(HU[0]), int(HU[-1])) - int(HU[0]))


def mean_hu(counts: Counts) -> float:
    return float(counts @ HU / counts.sum())


def percent_at_or_below(counts: Counts, threshold_hu: int) -> float:
    return float(100 * counts[threshold_hu >= HU].sum() / counts.sum())


def inspiratory_measures(
    counts: Counts, voxel_ml: float, emphysema_hu: int = EMPHYSEMA_HU
) -> dict[Measure, float]:
    total, (lowest, highest) = counts.sum(), HIGH_ATTENUATION_HU
    return {
        measures.INSPIRATORY_VOLUME: total * voxel_ml / 1000,
        **{
            measures.low_attenuation(threshold_hu): percent_at_or_below(counts, threshold_hu)
            for threshold_hu in (emphysema_hu, EMPHYSEMA_HU, MILD_EMPHYSEMA_HU)
        },
        measures.PERC15: HU[np.searchsorted(counts.cumsum(), 0.15 * total)],
        measures.MEAN_DENSITY: mean_hu(counts),
        measures.HAA: 100 * counts[(lowest <= HU) & (highest >= HU)].sum() / total,
        measures.TLC: counts @ _AIR_FRACTION * voxel_ml / 1000,
    }


def expiratory_measures(counts: Counts, voxel_ml: float) -> dict[Measure, float]:
    if not (total := counts.sum()):  # the region empties wholly
        return {measures.EXPIRATORY_VOLUME: 0, measures.FRC: 0}
    return {
        measures.EXPIRATORY_VOLUME: total * voxel_ml / 1000,
        measures.LAA856: percent_at_or_below(counts, TRAPPING_HU),
        measures.FRC: counts @ _AIR_FRACTION * voxel_ml / 1000,
    }
