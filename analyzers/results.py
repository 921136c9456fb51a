"""`Result`, which every analyzer returns and the renderer reads, and the types that it is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from analyzers.geometry import Floats, Grid, Hounsfield, Labels, Source, Volume
from analyzers.visits import Visit

PRIVATE_SCHEME = "99PARENCHYMA"
LUNG_WINDOW_HU = (-1350.0, 150.0)  # level −600, width 1500


class Code(NamedTuple):
    """A DICOM coded concept."""

    value: str
    scheme: str
    meaning: str


class Status(StrEnum):
    DONE = "done"
    DECLINED = "declined"  # the input is unfit for the analysis
    FAILED = "failed"  # the software is at fault


@dataclass(frozen=True)
class Unit:
    code: Code  # UCUM
    symbol: str
    decimals: int  # when printed


@dataclass(frozen=True)
class Measure:
    """A kind of measurement. One without a code is for researchers, and is left out of the SR and pages."""

    key: str  # in result.json and the CSV
    label: str  # short enough for a page
    unit: Unit
    code: Code | None = None
    derivation: Code | None = None  # how the value is derived, such as by taking a mean
    headline: bool = False  # printed large on page one
    by_region: bool = False  # gets a column in the "By region" chart
    definition: str = ""  # spells out a label that is an abbreviation
    at_least: float | None = None  # with `at_most`, the acceptable range of a quality check
    at_most: float | None = None
    by_lobe: bool = False  # gets one if the result has lobes

    def format(self, value: float) -> str:
        return f"{value:z.{self.unit.decimals}f} {self.unit.symbol}".replace("-", "−").strip()


@dataclass(frozen=True)
class Segment:
    """The voxels of a label map whose value is any of `labels`."""

    key: str
    label: str
    labels: tuple[int, ...]
    colour_rgb: tuple[int, int, int]
    category: Code  # Segmented Property Category
    kind: Code  # Segmented Property Type
    laterality: Code | None = None
    definition: str = ""  # for the legend
    share: Measure | None = None  # the measure that gives these voxels as a percentage of a region


class Outline(StrEnum):
    """How page one draws a label map other than the first, which it shows in colour."""

    CONTOUR = "contour"  # a line around each segment, over the first map and on axial slices of its own
    BOUNDARIES = "boundaries"  # where the segments of each lung meet, on sagittal slices


@dataclass(frozen=True)
class LabelMap:
    """Labels on the grid of the result's reference volume. Segments may overlap, or be empty."""

    key: str
    title: str
    labels: Labels
    segments: tuple[Segment, ...]
    outline: Outline | None = None
    caption: str = ""  # printed with the outline


@dataclass(frozen=True)
class Region:
    segment: Segment  # of one of the result's label maps
    inner_voxel_zyx: tuple[int, int, int]  # any voxel inside it, where a viewer shows the SR's numbers
    values: Mapping[Measure, float]  # finite; a measure that does not apply is left out


class DensityBand(NamedTuple):
    """A range of HU that a histogram draws in colour, to match the label map."""

    lowest_hu: float
    highest_hu: float
    colour_rgb: tuple[int, int, int]


@dataclass(frozen=True)
class HistogramAxis:
    label: str
    edges_hu: Floats
    threshold_hu: float
    bands: tuple[DensityBand, ...] = ()


@dataclass(frozen=True)
class Histogram:
    """Voxel counts over one axis, or over two for a joint histogram."""

    title: str
    axes: tuple[HistogramAxis, ...]
    counts: NDArray[np.int64]


@dataclass(frozen=True)
class VoxelMap:
    """Values on a grid of their own: (z, y, x), or (z, y, x, 3) for vectors in LPS millimetres."""

    values: Floats | Labels | Hounsfield
    grid: Grid


@dataclass(frozen=True)
class SecondScan:
    """A scan, such as the expiration, that page one shows beside the reference without an overlay."""

    title: str
    volume: Volume  # on a grid of its own
    lungs: Labels  # above 0 in the lungs
    # Only for spaced slices, which cannot be shown coronally: each slice's matching z in the reference.
    matched_z: tuple[int, ...] = ()
    aligned: Volume | None = None  # warped onto a box of the reference's grid, if `Options.aligned_scan`


@dataclass(frozen=True)
class Findings:
    """The measurements of a CT analysis, and the images that show them."""

    title: str
    summary: str  # a sentence that a radiologist can paste into the report
    reference: Volume  # the scan whose grid the label maps share
    regions: tuple[Region, ...]  # both lungs first, then each lung, then the parts of each lung
    label_maps: tuple[LabelMap, ...]  # pages and overlays show the first
    histogram: Histogram | None = None
    quality: Mapping[Measure, float] = field(default_factory=dict)  # checks, such as of the registration
    notes: tuple[str, ...] = ()  # assumptions and processing that a reader needs to know about
    maps: Mapping[str, VoxelMap] = field(default_factory=dict)  # empty unless `Options.maps` is set
    parameters: tuple[str, ...] = ()  # the settings that the measurements depend on; every object lists them
    second_scan: SecondScan | None = None


class ComparedMeasure(NamedTuple):
    prior: Measure
    now: Measure
    change: Measure  # left out of a region's values where the difference would mislead


class Trend(NamedTuple):
    measure: Measure
    # For each of the comparison's visits: the value of both lungs, then its other plausible values.
    values: tuple[tuple[float, ...], ...]
    limit: float = 0  # what two scans differ by anyway; 0 if that is not known


@dataclass(frozen=True)
class Comparison:
    """The change since an earlier visit. It has no voxels, and its first five fields are as in `Findings`."""

    title: str
    summary: str
    regions: tuple[Region, ...]
    notes: tuple[str, ...]
    parameters: tuple[str, ...]
    rows: tuple[ComparedMeasure, ...]  # the measures of the regions
    changed: bool  # by more than two scans differ by anyway
    is_in_doubt: bool  # a change can be neither shown nor ruled out
    visits: tuple[Visit, ...]  # oldest first; the last two are the prior and the study's own
    trends: tuple[Trend, ...]


class Evidence(StrEnum):
    RESEARCH = "research"
    VALIDATED = "validated"  # on the site's own labelled patients


@dataclass(frozen=True)
class Verdict:
    """A positive or negative finding, which only a validated model may give."""

    finding: Code
    is_present: bool
    cutoff: float
    sensitivity_pct: float
    specificity_pct: float


@dataclass(frozen=True)
class OutlinedArea:
    """An area of a radiograph, which the page draws as a line and names in its legend."""

    label: str
    inside: Floats  # over 0.5 in the area; covers the whole picture, at any resolution


@dataclass(frozen=True)
class Attention2d:
    """A radiograph and its Grad-CAM heat map."""

    picture: Floats  # (rows, columns) of the upright radiograph, from 0 for black to 1 for white
    heat: Floats  # from 0 to 1 on an absolute scale; covers the whole picture, at any resolution
    pixel_aspect: float = 1.0  # a pixel's height over its width
    outline: OutlinedArea | None = None
    is_relative: bool = False  # the heat is what exceeds that of a typical training radiograph


@dataclass(frozen=True)
class Score:
    task: str
    title: str  # "COPD score"
    value: float  # from 0 to 1
    model: str
    checksum: str  # SHA-256 of the weights
    evidence: Evidence
    basis: str  # what the model was trained on, in a sentence or two
    attention: Attention2d | VoxelMap  # Grad-CAM; a VoxelMap's axes are parallel to the reference scan's
    caveats: tuple[str, ...] = ()
    verdict: Verdict | None = None
    has_failed_validation: bool = False  # the model's latest one at this site; a caveat says why


@dataclass(frozen=True)
class Acquisition:
    """How one scan was made, and how it was smoothed. A value that is not known is empty, or None."""

    manufacturer: str = ""
    scanner_model: str = ""
    kernel: str = ""
    thickness_mm: float | None = None
    kvp: float | None = None
    exposure_mas: float | None = None  # this and the next are means over the slices
    ctdivol_mgy: float | None = None
    blur_mm: float | None = None  # the sigma of the Gaussian that was applied; 0 if none was
    sharpness: float | None = None  # this and the next are measured in the lungs, before the blur
    noise_hu: float | None = None


@dataclass(frozen=True)
class Result:
    analyzer: str
    version: str
    status: Status
    findings: Findings | None = None  # a done result has findings, scores or both
    scores: tuple[Score, ...] = ()
    reason: str | None = None  # why it was declined or failed
    inputs: Mapping[str, Source] = field(default_factory=dict)  # by role, such as "inspiration"
    passed_over: Mapping[str, str] = field(default_factory=dict)  # by series UID: why it was not used
    warnings: tuple[str, ...] = ()
    lifted_limits: tuple[str, ...] = ()  # the acquisition limits that `force` overrode, as sentences
    seconds: Mapping[str, float] = field(default_factory=dict)  # time taken, by stage
    window_hu: tuple[float, float] = LUNG_WINDOW_HU  # the lowest and highest HU that pages and overlays show
    acquisitions: Mapping[str, Acquisition] = field(default_factory=dict)  # by role, the reference first
    visit: Visit | None = None  # of a CT result that is done
    comparison: Comparison | None = None  # a follow-up has this in place of findings
    compared: tuple[Visit, ...] = ()  # the visits that decided a follow-up, or its decline; its own is last

    @property
    def content(self) -> Findings | Comparison | None:
        return self.findings or self.comparison

    @property
    def prior(self) -> str | None:
        """The UID of the study that a follow-up compares with, or declines to."""
        visits = self.comparison.visits if self.comparison else self.compared
        return visits[-2].study_uid if visits else None

    @property
    def changed(self) -> bool | None:
        return self.comparison.changed if self.comparison else None

    @property
    def measurements(self) -> dict[str, dict[str, float]]:
        """Plain numbers by region and measure, as in result.json."""
        return {
            region.segment.key: {measure.key: value for measure, value in region.values.items()}
            for region in (self.content.regions if self.content else ())
        }


def score_entry(score: Score) -> dict[str, Any]:
    """Return a score as result.json and the ledger store it. `finding` is None for a research score."""
    return {
        "model": score.model,
        "task": score.task,
        "evidence": str(score.evidence),
        "score": round(float(score.value), 4),
        "finding": bool(score.verdict.is_present) if score.verdict else None,
        "checksum": score.checksum,
    }
