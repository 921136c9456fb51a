"""The verdict, the figures and the sentences of a comparison."""

from dataclasses import replace
from io import BytesIO

import pytest
from pydicom import dcmread

from analyzers.follow_up import compare
from sr_templates.header import read_header
from sr_templates.render import render
from tests.follow_up.visits import visit
from tests.node import tiny


def compared(prior, now):
    return compare([now], [prior])


def coded_verdict(result):
    header = read_header(BytesIO(tiny.as_bytes(tiny.make_series("1.2", slices=1)[0])))
    render(result, header=header).objects[0].write(sr := BytesIO())
    whole_lung = dcmread(BytesIO(sr.getvalue())).ContentSequence[-1].ContentSequence[0]
    return whole_lung.ContentSequence[-1].ConceptCodeSequence[0].CodeMeaning


@pytest.mark.parametrize("emphysema_pct", [0, 12, 45])
@pytest.mark.parametrize("inflation", [(1, 1), (1.2, 0), (1.3, 1.3)])
@pytest.mark.parametrize("breath", [0.81, 0.91, 1.09, 1.24])
def test_another_depth_of_breath_is_no_change_however_the_lung_inflates(emphysema_pct, inflation, breath):
    later = visit(2022, emphysema_pct=emphysema_pct, breath=breath, inflation=inflation)
    result = compared(visit(2020, emphysema_pct=emphysema_pct), later)

    whole = result.measurements["whole_lung"]
    assert result.changed is False
    assert "creased" not in result.content.summary
    assert f"may be only a {'deeper' if breath > 1 else 'shallower'} breath" in result.content.summary
    assert not {"change_laa950_pct", "change_perc15_hu", "change_haa_pct", "change_mean_hu"} & whole.keys()
    assert abs(whole.get("change_adjusted_laa950_pct", 0)) <= 3.7


def test_perc15_is_adjusted_by_the_sponge_model():
    prior, later = visit(2020, noise_hu=0), visit(2022, noise_hu=0, breath=1.2)

    whole = compared(prior, later).measurements["whole_lung"]

    assert whole["adjusted_perc15_hu"] + 1000 == pytest.approx((whole["perc15_hu"] + 1000) * 1.2)
    assert whole["change_adjusted_perc15_hu"] == pytest.approx(0, abs=0.01)
    assert whole["prior_perc15_hu"] == prior.figures["whole_lung"]["perc15_hu"]


@pytest.mark.parametrize("breath", [0.9, 1, 1.1])
def test_new_emphysema_is_found_and_measured_at_any_depth_of_breath(breath):
    result = compared(visit(2020), visit(2022, emphysema_pct=13, breath=breath))

    true_points = visit(2022, emphysema_pct=13).figures["whole_lung"]["laa950_pct"]
    true_points -= visit(2020).figures["whole_lung"]["laa950_pct"]
    assert (result.changed, result.prior) == (True, "1.2.2020")
    assert result.measurements["whole_lung"]["change_adjusted_laa950_pct"] == pytest.approx(
        true_points, abs=0.5
    )
    assert "has increased since the CT of 2020-03-01, 24 months earlier" in result.content.summary


def test_less_emphysema_is_a_change_too():
    result = compared(visit(2020, emphysema_pct=13), visit(2022))

    assert result.changed
    assert "has decreased" in result.content.summary


def test_small_steps_that_add_up_to_a_change_are_mentioned():
    result = compare([visit(2022, emphysema_pct=11)], [visit(2020), visit(2021, emphysema_pct=8)])

    assert result.changed is False
    assert "Since the CT of 2020-03-01, low-attenuation lung has increased" in result.content.summary
    assert coded_verdict(result) == "Absent"


def test_a_scanners_drift_is_corrected_by_its_air():
    result = compared(visit(2020, emphysema_pct=40), visit(2022, emphysema_pct=40, drift_hu=-15))

    whole = result.measurements["whole_lung"]
    assert whole["laa950_pct"] - whole["prior_laa950_pct"] > 3.7
    assert whole["change_adjusted_laa950_pct"] == pytest.approx(0, abs=0.3)
    assert (result.changed, "change_laa950_pct" in whole) == (False, False)


@pytest.mark.parametrize("cause", [{"noise_hu": 40}, {"drift_hu": -12, "air_hu": None, "emphysema_pct": 60}])
def test_a_difference_that_noise_or_unknown_drift_could_cause_is_left_open(cause):
    prior = visit(2020, emphysema_pct=cause.get("emphysema_pct", 0))
    result = compared(prior, visit(2022, **{"emphysema_pct": 0} | cause))

    assert result.changed is False
    assert "neither shown nor ruled out" in result.content.summary
    assert coded_verdict(result) == "Undetermined"
    assert [key for key in result.measurements["whole_lung"] if "change" in key] == [
        "change_inspiratory_volume_l"
    ]


def test_smoothing_that_hides_emphysema_is_no_improvement():
    smoothed = visit(2022, emphysema_pct=45, drift_hu=14, air_hu=-1000, blur_mm=0.8)

    assert compared(visit(2020, emphysema_pct=45), replace(smoothed, blur_mm=0)).changed
    assert compared(visit(2020, emphysema_pct=45), smoothed).changed is False


@pytest.mark.parametrize(("expiratory_l", "difference"), [(3.1, 15), (3.6, None)])
def test_fsad_gets_no_verdict_and_a_difference_only_after_a_like_expiration(expiratory_l, difference):
    prior = visit(2020, more={"fsad_pct": 20, "expiratory_volume_l": 3}, thresholds_hu=(-950, -856))
    later = visit(
        2022, more={"fsad_pct": 35, "expiratory_volume_l": expiratory_l}, thresholds_hu=(-950, -856)
    )

    result = compared(prior, later)

    assert result.changed is False
    assert result.measurements["whole_lung"].get("change_fsad_pct") == difference
    assert "fSAD was 20.0 % and is 35.0 %; this varies with the breath out" in result.content.summary


def test_a_pair_is_compared_with_a_single_scan_in_the_figures_that_both_have():
    later = visit(2022, more={"fsad_pct": 35, "expiratory_volume_l": 3}, thresholds_hu=(-950, -856))

    whole = compared(visit(2020), later).measurements["whole_lung"]

    assert ("change_laa950_pct" in whole, "fsad_pct" in whole) == (True, False)


def test_only_lobes_that_both_visits_have_from_one_source_are_compared():
    def with_lobes(each, *keys):
        return replace(each, figures=each.figures | dict.fromkeys(keys, each.figures["whole_lung"]))

    prior = with_lobes(visit(2020), "right_upper_and_middle_lobes", "right_lower_lobe", "left_lower_lobe")
    later = with_lobes(visit(2022), "right_upper_and_middle_lobes", "right_lower_lobe", "left_upper_lobe")

    assert list(compared(prior, later).measurements)[3:] == [
        "right_upper_and_middle_lobes",
        "right_lower_lobe",
    ]
    assert list(compared(prior, replace(later, supplied_masks=("lobes",))).measurements)[3:] == []
