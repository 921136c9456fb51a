"""Whether a scan's values are true HU, and the corrections that make them so.

LAA-950 moves by a point for every few HU, so an offset or a coarse scale that no reader would notice
changes it greatly.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from analyzers.ct.issues import ScanIssue, Severity
from analyzers.geometry import PADDING_HU, Grid, Hounsfield, Labels, Mask, Volume
from analyzers.lungs.coarse import VOXEL_ML, CoarseChest, dilate, erode
from analyzers.lungs.segmentation import Lungs
from analyzers.registration.images import AIR_HU

NOTABLE_OFFSET_HU, AIR_TOLERANCE_HU, LARGEST_CORRECTION_HU = 10, 20, 100
HIGHEST_TRACHEA_HU = -920  # scatter raises it 15 to 50 HU above room air, and more in a large patient
CLIPPED_FLOOR_HU, CLIPPED_CEILING_HU = -990, 120  # the ceiling must leave contrast visible
COARSEST_STEP_HU = 20
LEAST_ROOM_AIR_ML = 100
_MOST_SAMPLES = 50_000


@dataclass(frozen=True)
class Calibration:
    room_air_hu: float | None
    trachea_hu: float | None
    lowest_hu: int
    highest_hu: int
    step_hu: float  # between the values that occur in the lungs

    @classmethod
    def of(cls, volume: Volume, whole: CoarseChest, lungs: Lungs) -> "Calibration":
        room, trachea, lung = (
            _values_at(mask, grid, volume)
            for mask, grid in (
                (_room_air(whole), whole.grid),
                (erode(lungs.trachea, 2), lungs.chest.grid),
                (lungs.mask, lungs.chest.grid),
            )
        )
        sample = volume.hu[::2, ::3, ::3]
        steps_hu = np.diff(np.unique(lung[lung < -600]).astype(np.float64))
        return cls(
            # Air of one value has been erased or clipped, and says nothing.
            room_air_hu=float(np.median(room))
            if room.size and np.ptp(np.percentile(room, (10, 90)))
            else None,
            trachea_hu=float(np.median(trachea)) if trachea.size else None,
            lowest_hu=int(sample[sample > PADDING_HU].min()),
            highest_hu=int(sample.max()),
            step_hu=float(np.median(steps_hu)) if steps_hu.size else 1.0,
        )

    @property
    def air_hu(self) -> float:
        """The density of the scan's own air. Nothing is darker than air, so the trachea bounds it."""
        if self.trachea_hu is None:
            return self.room_air_hu or AIR_HU
        if self.room_air_hu is None and self.trachea_hu > HIGHEST_TRACHEA_HU:
            return self.trachea_hu
        return min(self.room_air_hu or AIR_HU, self.trachea_hu)

    @property
    def offset_hu(self) -> int:
        """What is added to every voxel."""
        is_off = abs(self.air_hu - AIR_HU) > AIR_TOLERANCE_HU
        return round(AIR_HU - self.air_hu) if is_off and not self.is_clipped else 0

    @property
    def is_clipped(self) -> bool:
        """Whether air, and the darkest lung with it, lies below the lowest value in the file."""
        # A floor at about −1000 HU is common, and harmless while room air shows that the scale is right.
        is_usual_floor = -1010 <= self.lowest_hu <= CLIPPED_FLOOR_HU and self.room_air_hu is not None
        airs_hu = [hu for hu in (self.room_air_hu, self.trachea_hu) if hu is not None]
        return min(airs_hu, default=CLIPPED_FLOOR_HU) <= self.lowest_hu + 1 and not is_usual_floor

    def faults(self) -> Iterator[ScanIssue]:
        original = "Use the scanner's original images."
        air = f"air measures {_hu(self.air_hu)}, not −1000"
        if self.is_clipped or self.highest_hu < CLIPPED_CEILING_HU:
            at_hu = self.lowest_hu if self.is_clipped else self.highest_hu
            yield ScanIssue(Severity.DEFECT, f"the densities are clipped at {_hu(at_hu)}", original)
        elif abs(self.offset_hu) > LARGEST_CORRECTION_HU or (self.offset_hu and self.room_air_hu is None):
            yield ScanIssue(Severity.LIMIT, f"{air}, so densities are unreliable", "Check the calibration.")
        elif self.offset_hu:
            corrected = f"{air}, so all densities were corrected by {_hu(self.offset_hu, '+')}"
            yield ScanIssue(Severity.WARNING, corrected, "Check the calibration.")
        elif self.room_air_hu is None:
            yield ScanIssue(
                Severity.WARNING, "no room air is in view, so the calibration could not be checked"
            )
        elif abs(self.air_hu - AIR_HU) > NOTABLE_OFFSET_HU:
            yield ScanIssue(
                Severity.WARNING, f"{air}, which was not corrected and shifts the low-attenuation figures"
            )
        steps = f"densities are stored in steps of {self.step_hu:.0f} HU"
        if self.step_hu > COARSEST_STEP_HU:
            yield ScanIssue(Severity.LIMIT, f"{steps}, which is too coarse for a threshold", original)
        elif self.step_hu > 1:
            yield ScanIssue(Severity.NOTE, f"{steps}, so the histogram was interpolated", in_summary=False)

    def shifted(self, volume: Volume) -> Volume:
        if not self.offset_hu:
            return volume
        hu = volume.hu.clip(max=30_000)  # leaves room for the sum
        np.add(hu, self.offset_hu, out=hu, where=hu > PADDING_HU)
        return replace(volume, hu=hu)

    def with_fine_steps(self, volume: Volume, sides: Labels) -> Volume:
        """Spread the lung's voxels over the whole HU values that each stored value stands for.

        A stored −950 in steps of 10 holds voxels on both sides of the threshold. They are shared out along
        a smooth curve through the cumulative histogram.
        """
        if self.step_hu <= 1:
            return volume
        from scipy.interpolate import PchipInterpolator  # slow to import, and seldom needed

        lung = sides > 0
        values, places, counts = np.unique(volume.hu[lung], return_inverse=True, return_counts=True)
        half_hu, below = self.step_hu / 2, np.concatenate([[0], counts.cumsum()])
        edges_hu = [values[0] - half_hu, *(values[:-1] + np.diff(values) / 2), values[-1] + half_hu]
        fine_hu = np.arange(np.ceil(edges_hu[0]), edges_hu[-1] - 0.5)
        ranks = below[places] + np.random.default_rng(0).random(len(places)) * counts[places]
        hu = volume.hu.copy()
        hu[lung] = fine_hu[0] + np.searchsorted(PchipInterpolator(edges_hu, below)(fine_hu + 0.5), ranks)
        return replace(volume, hu=hu)


def _room_air(chest: CoarseChest) -> Mask:
    """Return the air in front of the patient, if the scan shows enough of it."""
    behind_skin = np.logical_or.accumulate(chest.body, 1)
    in_front = ~dilate(behind_skin, 4) & behind_skin[:, -1:] & (chest.hu < -800)
    # Outside the field of view, and where a program has erased the surroundings, all is −1024 HU or less.
    air: Mask = in_front & ~dilate(erode(chest.hu < -1023.9), 3)
    return air & (np.count_nonzero(air) * VOXEL_ML > LEAST_ROOM_AIR_ML)


def _values_at(mask: Mask, grid: Grid, volume: Volume) -> Hounsfield:
    """Return the scan's own voxels, unblurred, at a sample of the places that a coarse mask marks."""
    places = np.flatnonzero(mask)
    indices = np.column_stack(np.unravel_index(places[:: len(places) // _MOST_SAMPLES + 1], mask.shape))
    nearest = volume.grid.to_index_zyx(grid.to_lps_mm(indices)).round().astype(int)
    values: Hounsfield = volume.hu[tuple(nearest.clip(0, np.subtract(volume.hu.shape, 1)).T)]
    return values[values > PADDING_HU]


def _hu(value: float, sign: str = "") -> str:
    return f"{value:{sign}.0f} HU".replace("-", "−")
