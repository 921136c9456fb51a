"""The text that a radiologist pastes into the report: the figures, where disease lies, and the caveats."""

from collections.abc import Iterator, Mapping, Sequence

from analyzers.ct import measures
from analyzers.ct.faults import Fault
from analyzers.ct.thresholds import STANDARD_THRESHOLDS, Thresholds
from analyzers.results import Measure, Region

# Two shares differ much if they are this many points apart, and one is this many times the other.
LARGE_DIFFERENCE_PCT, LARGE_RATIO = 5.0, 1.5
DENSE_LUNG_PCT = 12
_LEVELS = ("upper", "middle", "lower")


def has_dense_lung(whole: Region) -> bool:
    return whole.values.get(measures.HAA, 0) > DENSE_LUNG_PCT


def distribution(regions: Sequence[Region], names: Mapping[Measure, str]) -> Iterator[str]:
    """Yield a sentence for each named share that is uneven, from apex to base or between the lungs."""
    if has_dense_lung(regions[0]):  # below this, high attenuation is mostly the edges of vessels
        names = {**names, measures.HAA: "High-attenuation lung"}
    by_key = {region.segment.key: region.values for region in regions}
    for measure, name in names.items():
        if clauses := [*_zones(by_key, measure), *_sides(by_key, measure)]:
            yield f"{name} {', and '.join(clauses)}."


def changed_thresholds(thresholds: Thresholds) -> list[str]:
    return [
        f"The {name} threshold is −{-hu} HU, not the standard −{-standard_hu} HU."
        for name, hu, standard_hu in (
            ("emphysema", thresholds.emphysema_hu, STANDARD_THRESHOLDS.emphysema_hu),
            ("air trapping", thresholds.trapping_hu, STANDARD_THRESHOLDS.trapping_hu),
        )
        if hu != standard_hu
    ]


def with_caveats(summary: str, faults: Sequence[Fault]) -> str:
    """The gravest come first. Both phases often share a finding, which is then given once."""
    ordered = sorted(faults, key=lambda fault: -fault.gravity)
    findings = list(dict.fromkeys(fault.finding for fault in ordered if fault.in_summary))
    return f"{summary} Caveat{'s' * (len(findings) > 1)}: {'; '.join(findings)}." if findings else summary


def _zones(by_key: Mapping[str, Mapping[Measure, float]], measure: Measure) -> Iterator[str]:
    shares_pct = {}
    for level in _LEVELS:
        thirds = [values for key, values in by_key.items() if key.endswith(f"_{level}_third")]
        weighted = [(each[measure], each[measures.INSPIRATORY_VOLUME]) for each in thirds if measure in each]
        if not weighted:
            return
        shares_pct[level] = sum(pct * size for pct, size in weighted) / sum(size for _, size in weighted)
    least_pct, most_pct = min(shares_pct.values()), max(shares_pct.values())
    if _differ_much(least_pct, most_pct):
        levels = [
            level for level, pct in shares_pct.items() if pct > least_pct + 2 / 3 * (most_pct - least_pct)
        ]
        yield f"predominates in the {' and '.join(levels)} thirds"


def _sides(by_key: Mapping[str, Mapping[Measure, float]], measure: Measure) -> Iterator[str]:
    right, left = (by_key.get(key, {}).get(measure) for key in ("right_lung", "left_lung"))
    if right is not None and left is not None and _differ_much(min(right, left), max(right, left)):
        yield f"makes up {measure.format(right)} of the right lung against {measure.format(left)} of the left"


def _differ_much(lower_pct: float, higher_pct: float) -> bool:
    return higher_pct - lower_pct >= LARGE_DIFFERENCE_PCT and higher_pct >= LARGE_RATIO * lower_pct
