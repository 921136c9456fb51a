"""Visits without images, made from a sample of lung densities."""

from dataclasses import replace

import numpy as np

from analyzers.signature import ANGLES, DEPTHS_MM
from analyzers.visits import HISTOGRAM_HU, ImageReference, Visit

CT_IMAGE = "1.2.840.10008.5.1.4.1.1.2"
_RANDOM = np.random.default_rng(0)
_TISSUE, _NOISE, _PLACE = _RANDOM.gamma(25, 1 / 25, 40_000), *_RANDOM.standard_normal((2, 40_000))
_PLACE = _PLACE.argsort() / 400  # each voxel's rank, from 0 to 100


def shape(width_mm=55, depth_mm=85):
    """Two lungs with oval sections, which widen from the apex."""
    size = np.sqrt(DEPTHS_MM[:, None] / DEPTHS_MM[-1] + 0.05)
    reach_mm = size * np.hypot(depth_mm * np.sin(ANGLES), width_mm * np.cos(ANGLES))
    return {
        side: (10 * (reach_mm + x_mm * np.cos(ANGLES))).round().astype(int).ravel().tolist()
        for side, x_mm in (("right", -70), ("left", 70))
    }


def visit(year, *, emphysema_pct=5, breath=1.0, inflation=(1, 1), noise_hu=15, drift_hu=0, more=(), **fields):
    """`inflation` is how strongly healthy and destroyed lung follow the breath: 1 is the sponge model."""
    healthy, destroyed = (
        g_per_l / breath**power for g_per_l, power in zip((125, 35), inflation, strict=True)
    )
    density = np.where(emphysema_pct > _PLACE, destroyed, healthy) * _TISSUE
    hu = density - 1000 + drift_hu + noise_hu * np.roll(_NOISE, year)
    figures = {
        "inspiratory_volume_l": 5 * breath,
        "laa950_pct": 100 * float(np.mean(hu <= -950)),
        "perc15_hu": float(np.percentile(hu, 15)),
        "mean_hu": float(hu.mean()),
        "haa_pct": 4 / breath,
    } | dict(more)
    usual = Visit(
        f"1.2.{year}", f"{year}-03-01", "10:00:00", "P-17", "", "19600101", "F", shape(),
        dict.fromkeys(("whole_lung", "right_lung", "left_lung"), figures),
        series_uid=f"1.3.{year}", image=ImageReference(CT_IMAGE, f"1.4.{year}", None, 256.0),
        acquisition="1 mm, B30f", kernel="B30", thickness_mm=1, kvp=120, posture="S", air_hu=drift_hu - 1000,
        noise_hu=noise_hu, thresholds_hu=(-950,),
        cumulative_pct=tuple((np.searchsorted(np.sort(hu), HISTOGRAM_HU) / 400).tolist()),
    )  # fmt: skip
    return replace(usual, **fields)
