"""The one result type that every analyzer returns and every renderer reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from analyzers.geometry import Floats, Grid, Hounsfield, Labels, Source, Volume

PRIVATE_SCHEME = "99PARENCHYMA"
LUNG_WINDOW_HU = (-1350.0, 150.0)  # level −600, width 1500


class Code(NamedTuple):
    value: str
    scheme: str
    meaning: str


class Status(StrEnum):
    DONE = "done"
    DECLINED = "declined"  # the input is unfit
    FAILED = "failed"  # the fault is ours


@dataclass(frozen=True)
class Unit:
    code: Code  # UCUM
    symbol: str
    decimals: int  # as printed for people


@dataclass(frozen=True)
class Measure:
    """A kind of number. One without a code is for researchers, and stays out of the SR and the pages."""

    key: str  # in result.json and the CSV
    label: str  # short enough for a page
    unit: Unit
    code: Code | None = None
    derivation: Code | None = None
    headline: bool = False  # printed large on page one
    by_region: bool = False  # gets a column in the regional chart, as headline shares do
    definition: str = ""  # spells out a label that is an abbreviation
    at_least: float | None = None  # the acceptable range of a quality figure
    at_most: float | None = None

    def format(self, value: float) -> str:
        return f"{value:.{self.unit.decimals}f} {self.unit.symbol}".replace("-", "−").strip()


@dataclass(frozen=True)
class Segment:
    """The voxels of a label map that hold any of `labels`."""

    key: str
    label: str
    labels: tuple[int, ...]
    colour_rgb: tuple[int, int, int]
    category: Code
    kind: Code
    laterality: Code | None = None
    definition: str = ""  # for the legend
    share: Measure | None = None  # the percentage that these voxels make


@dataclass(frozen=True)
class LabelMap:
    """Labels on the grid of the result's reference volume. Segments may overlap, or be empty."""

    key: str
    title: str
    labels: Labels
    segments: tuple[Segment, ...]


@dataclass(frozen=True)
class Region:
    segment: Segment  # of one of the result's label maps
    inner_voxel_zyx: tuple[int, int, int]
    values: Mapping[Measure, float]  # finite; a measure that does not apply is left out


class DensityBand(NamedTuple):
    """A range of densities that a label map colours, for a histogram to colour alike."""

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
    """Voxel counts, with a dimension for each of one or two axes."""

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
    """A scan that pages show without colours beside the reference, such as the expiration."""

    title: str
    volume: Volume  # on a grid of its own
    lungs: Labels  # above 0 in the lungs
    # For spaced slices, which make no coronal view: the reference's z that matches each slice of `volume`.
    matched_z: tuple[int, ...] = ()


@dataclass(frozen=True)
class Findings:
    """What a finished analysis found."""

    title: str
    summary: str  # a sentence that a radiologist can paste into the report
    reference: Volume  # the scan that the label maps lie on
    regions: tuple[Region, ...]  # the whole first, then each side, then the parts of each side
    label_maps: tuple[LabelMap, ...]  # the first is the one that pages show
    histogram: Histogram | None = None
    quality: Mapping[Measure, float] = field(default_factory=dict)  # of the analysis, not of the patient
    notes: tuple[str, ...] = ()  # what was assumed or done, which a reader needs to know
    maps: Mapping[str, VoxelMap] = field(default_factory=dict)  # only where the options ask for them
    parameters: tuple[str, ...] = ()  # the settings that the figures depend on, which every object names
    second_scan: SecondScan | None = None


class Evidence(StrEnum):
    RESEARCH = "research"
    VALIDATED = "validated"  # on the site's own labelled patients


@dataclass(frozen=True)
class Verdict:
    """What only a validated model may say."""

    finding: Code
    is_present: bool
    cutoff: float
    sensitivity_pct: float
    specificity_pct: float


@dataclass(frozen=True)
class Attention2d:
    picture: Floats  # (rows, columns) of the upright radiograph, from 0 for black to 1 for white
    heat: Floats  # from 0 to 1 on an absolute scale; of any size, and spans the whole picture
    pixel_aspect: float = 1.0  # a pixel's height over its width


@dataclass(frozen=True)
class Score:
    task: str
    title: str  # "COPD score"
    value: float  # from 0 to 1
    model: str
    checksum: str  # SHA-256 of the weights
    evidence: Evidence
    basis: str  # what the model was trained on, in a sentence or two
    attention: Attention2d | VoxelMap  # Grad-CAM; a voxel map lies over the findings' reference, on its axes
    caveats: tuple[str, ...] = ()
    verdict: Verdict | None = None


@dataclass(frozen=True)
class Result:
    analyzer: str
    version: str
    status: Status
    findings: Findings | None = None  # a done result has findings, scores or both
    scores: tuple[Score, ...] = ()
    reason: str | None = None  # why it is not done
    inputs: Mapping[str, Source] = field(default_factory=dict)  # by role, such as "inspiration"
    passed_over: Mapping[str, str] = field(default_factory=dict)  # series UID: why it was not used
    warnings: tuple[str, ...] = ()
    lifted_limits: tuple[str, ...] = ()  # the reasons to decline that `force` overrode
    seconds: Mapping[str, float] = field(default_factory=dict)
    window_hu: tuple[float, float] = LUNG_WINDOW_HU  # CT images show this range, from black to white

    @property
    def measurements(self) -> dict[str, dict[str, float]]:
        """Plain numbers by region and measure, as in result.json."""
        return {
            region.segment.key: {measure.key: value for measure, value in region.values.items()}
            for region in (self.findings.regions if self.findings else ())
        }


def score_entry(score: Score) -> dict[str, Any]:
    """A score as in result.json. Only a validated model says whether its finding is present."""
    return {
        "model": score.model,
        "task": score.task,
        "evidence": str(score.evidence),
        "score": round(float(score.value), 4),
        "finding": bool(score.verdict.is_present) if score.verdict else None,
        "checksum": score.checksum,
    }
