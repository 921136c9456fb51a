"""Checks that a scan's values are true HU, and corrects an offset or coarse quantisation.

LAA-950 moves by a percentage point for every few HU, so errors that no reader would see change it greatly.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from analyzers.ct.issues import ScanIssue, Severity
from analyzers.geometry import PADDING_HU, Grid, Hounsfield
from analyzers.lungs.coarse import VOXEL_ML, CoarseChest
from analyzers.lungs.segmentation import Lungs
from analyzers.masks import (
    dilate,
    erode,
    flat_indices,
    from_first,
    values_in,
)
from analyzers.resampling import DeviceVolume, nearest_indices
from analyzers.thresholds import AIR_HU

NOTABLE_OFFSET_HU, AIR_TOLERANCE_HU, MAX_CORRECTION_HU = 10, 20, 100
MAX_TRACHEA_HU = -920  # scatter raises it 15 to 50 HU above room air, and more in a large patient
CLIPPED_FLOOR_HU, CLIPPED_CEILING_HU = -990, 120  # below this ceiling, contrast could not be detected
MAX_STEP_HU = 20
MIN_ROOM_AIR_ML = 100
MIN_TRACHEA_SAMPLES = 10  # the median of fewer is mostly noise
_MAX_SAMPLES = 50_000


@dataclass(frozen=True)
class Calibration:
    """What a scan's values show about its HU scale."""

    room_air_hu: float | None  # None if too little of it is in view
    trachea_hu: float | None
    lowest_hu: int  # in the whole scan, apart from padding
    highest_hu: int
    step_hu: float  # between the values that occur in the lungs

    @classmethod
    def of(cls, volume: DeviceVolume, whole: CoarseChest, lungs: Lungs) -> "Calibration":
        room = _values_at(_room_air(whole), whole.grid, volume)
        trachea = _values_at(erode(lungs.trachea, 2), lungs.chest.grid, volume)
        lung = _values_at(lungs.mask, lungs.chest.grid, volume)
        sample = volume.hu[::2, ::3, ::3].contiguous()
        steps_hu = np.diff(np.unique(lung[lung < -600]).astype(np.float64))
        has_room_air = room.size and np.ptp(np.percentile(room, (10, 90)))  # uniform air is erased or clipped
        return cls(
            room_air_hu=float(np.median(room)) if has_room_air else None,
            trachea_hu=float(np.median(trachea)) if trachea.size >= MIN_TRACHEA_SAMPLES else None,
            lowest_hu=int(sample.masked_fill(sample <= PADDING_HU, torch.iinfo(sample.dtype).max).min()),
            highest_hu=int(sample.max()),
            step_hu=float(np.median(steps_hu)) if steps_hu.size else 1.0,
        )

    @property
    def air_hu(self) -> float:
        """The value of air in this scan. Nothing is darker than air, so the trachea is an upper bound."""
        if self.trachea_hu is None:
            return self.room_air_hu or AIR_HU
        if self.room_air_hu is None and self.trachea_hu > MAX_TRACHEA_HU:
            return self.trachea_hu
        return min(self.room_air_hu or AIR_HU, self.trachea_hu)

    @property
    def offset_hu(self) -> int:
        """The correction to add to every voxel."""
        is_off = abs(self.air_hu - AIR_HU) > AIR_TOLERANCE_HU
        return round(AIR_HU - self.air_hu) if is_off and not self.is_clipped else 0

    @property
    def is_clipped(self) -> bool:
        """Whether air, and the darkest lung with it, lies below the lowest value in the file."""
        # A floor at about −1000 HU is common, and harmless while room air shows that the scale is right.
        is_usual_floor = -1010 <= self.lowest_hu <= CLIPPED_FLOOR_HU and self.room_air_hu is not None
        airs_hu = [hu for hu in (self.room_air_hu, self.trachea_hu) if hu is not None]
        return min(airs_hu, default=CLIPPED_FLOOR_HU) <= self.lowest_hu + 1 and not is_usual_floor

    def issues(self) -> Iterator[ScanIssue]:
        use_original, recalibrate = "Send the scanner's original images.", "Check the scanner's calibration."
        air = f"air measures {_hu(self.air_hu)} instead of −1000 HU"
        if self.is_clipped or self.highest_hu < CLIPPED_CEILING_HU:
            at_hu = self.lowest_hu if self.is_clipped else self.highest_hu
            yield ScanIssue(Severity.DEFECT, f"the pixel values are clipped at {_hu(at_hu)}", use_original)
        elif abs(self.offset_hu) > MAX_CORRECTION_HU or (self.offset_hu and self.room_air_hu is None):
            yield ScanIssue(Severity.LIMIT, f"{air}, so lung densities are unreliable", recalibrate)
        elif self.offset_hu:
            corrected = f"{air}, so all densities were corrected by {_hu(self.offset_hu, '+')}"
            yield ScanIssue(Severity.WARNING, corrected, recalibrate)
        elif self.room_air_hu is None:
            unchecked = "the images show no air around the patient, so the HU calibration was not checked"
            yield ScanIssue(Severity.WARNING, unchecked)
        elif abs(self.air_hu - AIR_HU) > NOTABLE_OFFSET_HU:
            uncorrected = f"{air}, and this uncorrected offset biases the density figures"
            yield ScanIssue(Severity.WARNING, uncorrected)
        steps = f"pixel values are stored in steps of {self.step_hu:.0f} HU"
        if self.step_hu > MAX_STEP_HU:
            too_coarse = f"{steps}, which is too coarse to measure emphysema"
            yield ScanIssue(Severity.LIMIT, too_coarse, use_original)
        elif self.step_hu > 1:
            yield ScanIssue(Severity.NOTE, f"{steps}, so lung densities were interpolated", in_summary=False)

    def remove_offset(self, volume: DeviceVolume) -> DeviceVolume:
        if not self.offset_hu:
            return volume
        hu = volume.hu.clamp(max=30_000)  # so that the sum cannot overflow int16
        return replace(volume, hu=hu.add_(hu > PADDING_HU, alpha=self.offset_hu))

    def dequantize(self, volume: DeviceVolume, sides: Tensor) -> DeviceVolume:
        """Spread the lung's voxels over the whole HU values that each stored value stands for.

        In steps of 10 HU, a stored −950 stands for voxels on both sides of the threshold. They are
        distributed along a smooth curve through the cumulative histogram.
        """
        if self.step_hu <= 1:
            return volume
        from scipy.interpolate import PchipInterpolator  # slow to import, and seldom needed

        lung = sides.bool()
        stored_hu = values_in(volume.hu, lung).cpu().numpy()
        values, positions, counts = np.unique(stored_hu, return_inverse=True, return_counts=True)
        half_hu, below = self.step_hu / 2, np.concatenate([[0], counts.cumsum()])
        edges_hu = [values[0] - half_hu, *(values[:-1] + np.diff(values) / 2), values[-1] + half_hu]
        fine_hu = np.arange(np.ceil(edges_hu[0]), edges_hu[-1] - 0.5)
        ranks = below[positions] + np.random.default_rng(0).random(len(positions)) * counts[positions]
        spread_hu = fine_hu[0] + np.searchsorted(PchipInterpolator(edges_hu, below)(fine_hu + 0.5), ranks)
        return replace(volume, hu=volume.hu.masked_scatter(lung, torch.from_numpy(spread_hu).to(volume.hu)))


def _room_air(chest: CoarseChest) -> Tensor:
    """Return the air in front of the patient, if the scan shows enough of it."""
    behind_skin = from_first(chest.body, 1)
    in_front = ~dilate(behind_skin, 4) & behind_skin[:, -1:] & (chest.hu < -800)
    # Outside the field of view, and where software has erased the background, values are −1024 HU or less.
    air = in_front & ~dilate(erode(chest.hu < -1023.9), 3)
    return air & (air.count_nonzero() * VOXEL_ML > MIN_ROOM_AIR_ML)


def _values_at(mask: Tensor, grid: Grid, volume: DeviceVolume) -> Hounsfield:
    """Return the scan's unblurred values at a sample of the voxels of a coarse mask."""
    positions = flat_indices(mask)
    sampled = positions[:: len(positions) // _MAX_SAMPLES + 1]
    rows, x = sampled // mask.shape[2], sampled % mask.shape[2]
    to_z, to_y, to_x = nearest_indices(volume.grid, grid, mask.device)
    values: Hounsfield = (
        volume.hu[to_z[rows // mask.shape[1]], to_y[rows % mask.shape[1]], to_x[x]].cpu().numpy()
    )
    return values[values > PADDING_HU]


def _hu(value: float, sign: str = "") -> str:
    return f"{value:{sign}.0f} HU".replace("-", "−")
