from dataclasses import replace
from datetime import datetime

from analyzers.ct import measures
from sr_templates.encoding import ascii_signs
from sr_templates.render import render
from sr_templates.report import DISCLAIMER
from sr_templates.types import Policy, Predecessor
from tests.reports.reading import datasets, read_sr
from tests.reports.sample_results import PARAMETERS, with_findings


def groups(result):
    return read_sr(render(result)).content.get_volumetric_roi_measurement_groups()


def test_the_sr_starts_with_the_summary_and_then_the_remarks(result):
    result = replace(
        with_findings(result, notes=("Assumed.",)), warnings=("Thick.",), lifted_limits=("Contrast.",)
    )
    policy = Policy(version=2, replaces=Predecessor("2.25.1", "2.25.2", datetime(2026, 3, 4, 9, 30)))
    sr = datasets(render(result, policy), "sr")[0]

    assert [item.TextValue for item in sr.ContentSequence[0].ContentSequence] == [
        result.findings.summary.replace("≤ −950", "<= -950"),
        "Thick.",
        "Assumed.",
        "Contrast.",
        "Version 2, replaces the result of 2026-03-04 at 09:30.",
        DISCLAIMER,
    ]
    series = sr.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0]
    assert (series.SeriesInstanceUID, series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID) == (
        "2.25.1",
        "2.25.2",
    )


def test_each_group_has_its_coded_measures_and_the_first_also_has_the_quality_checks(result):
    for group, region in zip(groups(result), result.findings.regions, strict=True):
        values = {**region.values, **(result.findings.quality if region.segment.key == "whole_lung" else {})}
        expected = {(one.code.value, one.unit.code.value): value for one, value in values.items() if one.code}
        assert {(one.name.value, one.unit.value): one.value for one in group.get_measurements()} == expected
        assert len(expected) == len(values) - 1  # the Jacobian has no code


def test_regions_name_their_site_and_side(result):
    sites = {group.tracking_identifier: group.finding_sites[0] for group in groups(result)}

    assert sites["Both lungs"].laterality is None
    assert (sites["Left lung"].value.meaning, sites["Left lung"].laterality.meaning) == ("Lung", "Left")
    assert sites["Right middle lobe"].value.meaning == "Middle lobe of right lung"


def test_the_observer_is_a_device_and_each_measurement_names_the_algorithm(result):
    content = read_sr(render(result)).content
    measurement = content.get_volumetric_roi_measurement_groups()[1].get_measurements()[-1]

    assert [context.observer_type.meaning for context in content.get_observer_contexts()] == ["Device"]
    assert [item.TextValue for item in measurement[0].ContentSequence] == [
        "copd_prm",
        "1",
        *map(ascii_signs, PARAMETERS),
    ]


def test_the_evidence_lists_both_scans_and_the_segs(result):
    rendering = render(result)
    (study,) = datasets(rendering, "sr")[0].CurrentRequestedProcedureEvidenceSequence
    listed = [
        (series.SeriesInstanceUID, instance.ReferencedSOPInstanceUID)
        for series in study.ReferencedSeriesSequence
        for instance in series.ReferencedSOPSequence
    ]

    scans = [
        (source.uid, frame.sop_instance_uid) for source in result.inputs.values() for frame in source.frames
    ]
    segs = [(one.series_uid, one.sop_instance_uid) for one in rendering.objects if one.kind == "seg"]
    assert sorted(listed) == sorted(scans + segs)


def test_numbers_are_rounded_to_fit_a_decimal_string_and_non_finite_ones_are_left_out(result):
    values = {measures.NORMAL: 100 / 3, measures.FSAD: float("nan"), measures.PERC15: float("-inf")}
    whole = replace(result.findings.regions[0], values=values)
    sr = datasets(render(with_findings(result, regions=(whole,), quality={})), "sr")[0]

    items = sr.ContentSequence[-1].ContentSequence[0].ContentSequence
    (measured,) = [item.MeasuredValueSequence[0] for item in items if item.ValueType == "NUM"]
    assert (str(measured.NumericValue), measured.FloatingPointValue) == ("33.33", 100 / 3)


def test_each_groups_comment_names_its_region_and_mentions_any_warning(result):
    def comments(result):
        left = next(group for group in groups(result) if group.tracking_identifier == "Left lung")
        return [item.TextValue for item in left[0].ContentSequence if item.name.meaning == "Comment"]

    assert comments(result) == ["Left lung: values for the whole region"]
    for remarks in ({"warnings": ("Thick.",)}, {"lifted_limits": ("Contrast.",)}):
        assert comments(replace(result, **remarks)) == [
            "Left lung: values for the whole region (see the report's warnings)"
        ]


def test_headline_measurements_have_a_point_so_that_ohif_shows_them(result):
    for group in groups(result):
        with_points = [one.name.value for one in group.get_measurements() if one.referenced_coordinates]
        assert with_points == ["PRM-NORMAL", "PRM-FSAD", "PRM-EMPHYSEMA"]
