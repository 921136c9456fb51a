import pytest

from analyzers.ct import measures, segments
from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.reporting import describe_distribution, with_caveats
from analyzers.results import Region


def regions(right_pct, left_pct):
    """Make lungs of equal size from the emphysema in their upper, middle and lower thirds."""
    sides = [sum(right_pct) / 3, sum(left_pct) / 3]
    shares = zip(
        segments.LUNGS + segments.THIRDS, [sum(sides) / 2, *sides, *right_pct, *left_pct], strict=True
    )
    return [
        Region(segment, (0, 0, 0), {measures.EMPHYSEMA: pct, measures.INSPIRATORY_VOLUME: 1})
        for segment, pct in shares
    ]


@pytest.mark.parametrize(
    ("right_pct", "left_pct", "expected"),
    [
        ((30, 10, 5), (28, 12, 4), ["Emphysema predominates in the upper thirds."]),
        ((2, 20, 24), (3, 19, 22), ["Emphysema predominates in the middle and lower thirds."]),
        ((20, 20, 20), (4, 4, 4), ["Emphysema makes up 20.0 % of the right lung against 4.0 % of the left."]),
        ((3, 1, 0), (1, 0, 0), []),
        ((46, 40, 38), (40, 36, 33), []),
    ],
)
def test_only_a_large_difference_is_reported(right_pct, left_pct, expected):
    assert (
        list(describe_distribution(regions(right_pct, left_pct), {measures.EMPHYSEMA: "Emphysema"}))
        == expected
    )


def lobes(*pct):
    """Make five lobes, or only the left lung's two."""
    shares = zip(segments.LOBES[-len(pct) :], pct, strict=True)
    return [Region(lobe, (0, 0, 0), {measures.EMPHYSEMA: each}) for lobe, each in shares]


@pytest.mark.parametrize(
    ("lobes_pct", "expected"),
    [
        ((30, 5, 5, 8, 4), "predominates in the right upper lobe (30.0 %)"),
        ((30, 5, 5, 28, 4), "predominates in the right upper lobe (30.0 %) and the left upper lobe (28.0 %)"),
        ((30, 2, 29, 28, 31), "is least in the right middle lobe (2.0 %)"),
        ((28, 4), "predominates in the left upper lobe (28.0 %) and the right upper third (30.0 %)"),
    ],
)
def test_the_summary_names_lobes_where_a_lung_has_them(lobes_pct, expected):
    found = regions((30, 10, 5), (28, 12, 4)) + lobes(*lobes_pct)
    assert list(describe_distribution(found, {measures.EMPHYSEMA: "Emphysema"})) == [f"Emphysema {expected}."]


def test_a_whole_lung_is_not_listed_lobe_by_lobe():
    found = regions((30, 30, 30), (10, 10, 10)) + lobes(31, 30, 29, 11, 9)
    (sentence,) = describe_distribution(found, {measures.EMPHYSEMA: "Emphysema"})
    assert sentence == "Emphysema makes up 30.0 % of the right lung against 10.0 % of the left."


def test_caveats_are_listed_once_each_with_the_most_severe_first():
    issues = [
        ScanIssue(Severity.NOTE, "it was smoothed", series="series 2"),
        ScanIssue(Severity.NOTE, "it was smoothed", series="series 3"),
        ScanIssue(Severity.WARNING, "the age is unknown", in_summary=False),
        ScanIssue(Severity.LIMIT, "it is lossy", "Send the original."),
    ]
    assert with_caveats("Figures.", issues) == "Figures. Caveats: it is lossy; it was smoothed."
