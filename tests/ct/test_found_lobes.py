from dataclasses import replace

import pytest
import torch

from analyzers.ct import lobes
from analyzers.lungs.fissures import Fissure, FoundLobes, supported_fissures
from analyzers.phantom.pair import SMALL, make_pair
from tests.chests import (
    StudyOnDisk,
    results_in,
)

RIGHT, HORIZONTAL, LEFT = Fissure.RIGHT_OBLIQUE, Fissure.HORIZONTAL, Fissure.LEFT_OBLIQUE
RUL, RML, RLL = "right_upper_lobe", "right_middle_lobe", "right_lower_lobe"
LUL, LLL, MERGED = "left_upper_lobe", "left_lower_lobe", "right_upper_and_middle_lobes"
NO_RIGHT, NO_LEFT = "right lung is not divided", "left lung is not divided"


def lobes_in(result):
    return [key for key in result.measurements if "lobe" in key]


@pytest.mark.parametrize(
    ("supported", "labels", "keys", "notes"),
    [
        ({RIGHT, HORIZONTAL, LEFT}, [0, 1, 2, 3, 4, 5], [RUL, RML, RLL, LUL, LLL], []),
        ({RIGHT, LEFT}, [0, 6, 6, 3, 4, 5], [MERGED, RLL, LUL, LLL], ["may be misnamed"]),
        ({HORIZONTAL, LEFT}, [0, 0, 0, 0, 4, 5], [LUL, LLL], [NO_RIGHT]),
        ({RIGHT, HORIZONTAL}, [0, 1, 2, 3, 0, 0], [RUL, RML, RLL], [NO_LEFT]),
        ({HORIZONTAL}, None, None, [NO_RIGHT, NO_LEFT]),
    ],
)
def test_only_supported_boundaries_are_kept(supported, labels, keys, notes):
    found = FoundLobes(torch.arange(6, dtype=torch.uint8), dict.fromkeys(Fissure, 0.5), frozenset(supported))
    kept = lobes.supported_lobes(found)

    label_map = kept.division and kept.division.label_map
    assert (label_map and label_map.labels.tolist()) == labels
    assert (label_map and [segment.key for segment in label_map.segments]) == keys
    assert all(words in issue.message for words, issue in zip(notes, kept.issues, strict=True))
    assert len(kept.quality) == 3


@pytest.mark.parametrize(
    ("volumes_ml", "keys"),
    [
        ([1055, 491, 1256, 1290, 46], [RUL, RML, RLL]),
        ([1050, 457, 34, 1336, 1138], [LUL, LLL]),
        ([1052, 7, 1249, 1336, 1138], [MERGED, RLL, LUL, LLL]),
        ([630, 450, 210, 1060, 450], [RUL, RML, RLL, LUL, LLL]),
    ],
)
def test_a_strip_beside_a_consolidated_lobe_is_not_reported_as_that_lobe(volumes_ml, keys):
    labels, support = torch.arange(6, dtype=torch.uint8), dict.fromkeys(Fissure, 0.7)
    kept = lobes.supported_lobes(FoundLobes(labels, support, supported_fissures(support, [0, *volumes_ml])))
    assert [segment.key for segment in kept.division.label_map.segments] == keys


def test_nothing_is_said_about_the_fissures_of_a_missing_lung():
    kept = lobes.supported_lobes(FoundLobes(torch.ByteTensor([0, 4, 5]), {LEFT: 0.9}, frozenset({LEFT})))
    assert (kept.issues, [measure.key for measure in kept.quality]) == ((), ["left_oblique_support"])


@pytest.mark.parametrize("lobe", [RUL, RML, RLL, LUL, LLL])
def test_each_lobes_figures_match_the_phantom(phantom, phantom_result, lobe):
    found, truth = phantom_result.measurements[lobe], phantom.truth[lobe]
    lung_l = phantom.truth[f"{lobe.split('_')[0]}_lung"]["inspiratory_volume_l"]
    assert found["inspiratory_volume_l"] == pytest.approx(truth["inspiratory_volume_l"], abs=0.03 * lung_l)
    assert all(found[key] == pytest.approx(truth[key], abs=2.5) for key in ("fsad_pct", "emphysema_pct"))
    collapse_pct = 100 * (1 - truth["expiratory_volume_l"] / truth["inspiratory_volume_l"])
    assert found["collapse_pct"] == pytest.approx(collapse_pct, abs=3)


def test_the_difference_in_emphysema_is_taken_across_the_oblique_fissure(
    phantom, phantom_result, single_result
):
    is_low = phantom.inspiration.hu <= -950
    rul, rml, rll, lul, lll = (100 * is_low[phantom.lobes == label].mean() for label in range(1, 6))
    for result in (phantom_result, single_result):
        found = [result.measurements[lobe]["laa950_difference_pct"] for lobe in lobes_in(result)]
        assert found == pytest.approx([rul - rll, rml - rll, rll - rul, lul - lll, lll - lul], abs=1.5)


@pytest.mark.slow
def test_merged_lobes_add_up_to_their_lung_on_expiration_too(phantom_folder, phantom_result, monkeypatch):
    labels = phantom_result.findings.maps["lobes"].values
    found = FoundLobes(torch.from_numpy(labels), dict.fromkeys(Fissure, 0.5), frozenset({RIGHT}))
    monkeypatch.setattr(lobes, "segment_lobes", lambda *_: found)
    result = results_in(phantom_folder)["copd_prm"]

    figures = result.measurements
    assert lobes_in(result) == [MERGED, RLL]
    for key in ("inspiratory_volume_l", "expiratory_volume_l"):
        assert figures[MERGED][key] + figures[RLL][key] == pytest.approx(figures["right_lung"][key])
        assert figures[RLL][key] == pytest.approx(phantom_result.measurements[RLL][key], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "expected", "note"),
    [
        ({"horizontal_fissure": False}, [MERGED, RLL, LUL, LLL], "reported together"),
        ({"removed_lobe": 4}, [RUL, RML, RLL], NO_LEFT),
        ({"removed_lobe": 3}, [LUL, LLL], NO_RIGHT),
    ],
)
def test_no_boundary_is_invented_where_a_phantom_has_no_fissure(tmp_path, change, expected, note):
    StudyOnDisk(tmp_path).add(make_pair(replace(SMALL, **change)).inspiration)
    result = results_in(tmp_path)["lung_density"]

    assert lobes_in(result) == expected
    assert note in " ".join(result.findings.notes)
    assert "left_lower_third" in result.measurements
