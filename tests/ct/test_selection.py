from dataclasses import replace

import numpy as np
import pytest
import torch

from analyzers.ct.breath import says_expiration
from analyzers.ct.scans import ChestScans
from analyzers.ct.selection import choose_inspiration, choose_pair
from analyzers.errors import UnfitInputError
from analyzers.geometry import Source


@pytest.fixture(scope="module")
def series(phantom, examine):
    """Return a function that makes a named Scan of either phase, with some of its header changed."""
    scans = {"in": examine(phantom.inspiration), "ex": examine(phantom.expiration)}

    def named(name, sharpness=1, shallower_pct=0, **header):
        scan = scans[name[:2]]
        stack = replace(scan.stack, source=Source(name, name), **({"thickness_mm": 1} | header))
        stack = replace(stack, grid=replace(stack.grid, spacing_zyx_mm=(1, 2, 2)))
        texture = replace(scan.texture, power=scan.texture.power * sharpness**scan.texture.frequency_per_mm)
        sides = scan.lungs.sides.numpy().copy()
        lung = np.flatnonzero(sides)
        sides.flat[lung[: len(lung) * shallower_pct // 100]] = 0
        return replace(
            scan, stack=stack, texture=texture, lungs=replace(scan.lungs, sides=torch.from_numpy(sides))
        )

    return named


def names(choice):
    return {role: scan.stack.source.uid for role, scan in choice.scans.items()}


def test_volume_tells_the_phases_apart_whatever_the_descriptions_say(series):
    scans = [series("ex", description="Inspiration"), series("in", description="Expiration")]
    choice = choose_pair(ChestScans(scans), force=False)
    assert (names(choice), choice.warnings) == ({"inspiration": "in", "expiration": "ex"}, ())


def test_a_routine_study_gives_its_soft_thin_supine_pair_and_a_reason_for_each_other_series(series):
    scans = [
        series("in sharp", 1e4, kernel="B70f"),
        series("ex sharp", 1e4, kernel="B70f"),
        series("in thick", thickness_mm=5),
        series("in prone", patient_position="HFP"),
        series("in derived", is_original=False),
        series("in shallow", shallower_pct=15),
        series("in", patient_position="FFS"),
        series("ex"),
    ]
    choice = choose_pair(ChestScans(scans), force=False)
    assert names(choice) == {"inspiration": "in", "expiration": "ex"}
    reasons = {
        "in sharp": "sharper",
        "ex sharp": "sharper",
        "in thick": "thicker",
        "in prone": "another position",
        "in derived": "derived",
        "in shallow": "depth of breath",
    }
    assert choice.passed_over.keys() == reasons.keys()
    assert all(words in choice.passed_over[name] for name, words in reasons.items())


def test_the_sharp_kernel_inspiration_is_used_if_the_only_expiration_has_that_kernel(series):
    scans = [series("in"), series("in sharp", 1e4, kernel="B70f"), series("ex sharp", 1e4, kernel="B70f")]
    assert names(choose_pair(ChestScans(scans), force=False)) == {
        "inspiration": "in sharp",
        "expiration": "ex sharp",
    }


@pytest.mark.parametrize(
    ("other", "header", "words", "can_be_forced"),
    [
        ("ex", {"kernel": "B50f"}, "kernels", True),
        ("in", {"shallower_pct": 7}, "falls by only 7 %", True),
        ("in", {"shallower_pct": 1}, "same lung volume", False),
        ("ex", {"patient_position": "HFP"}, "supine and prone", False),
    ],
)
def test_an_unfit_pair_is_declined_and_force_lifts_only_limits(series, other, header, words, can_be_forced):
    found = ChestScans([series("in"), series(f"{other} 2", **header)])
    with pytest.raises(UnfitInputError, match=words):
        choose_pair(found, force=False)
    if can_be_forced:
        assert words in " ".join(choose_pair(found, force=True).lifted_limits)
    else:
        with pytest.raises(UnfitInputError, match=words):
            choose_pair(found, force=True)


def test_a_weak_expiration_is_a_warning(series):
    choice = choose_pair(ChestScans([series("in"), series("in 2", shallower_pct=20)]), force=False)
    assert "falls by only 20 %" in choice.warnings[0]


def test_series_named_the_wrong_way_round_are_declined(series):
    scans = [replace(series("in"), role="expiration"), replace(series("ex"), role="inspiration")]
    with pytest.raises(UnfitInputError, match="Swap"):
        choose_pair(ChestScans(scans), force=True)


@pytest.mark.parametrize(("name", "description"), [("ex", "Inspiration"), ("in", "Thorax Exspiration")])
def test_a_lone_series_that_may_be_an_expiration_is_declined(series, name, description):
    with pytest.raises(UnfitInputError, match="may not be a full inspiration"):
        choose_inspiration(ChestScans([series(name, description=description)]), force=False)


def test_an_expiration_never_stands_in_for_an_unfit_inspiration(phantom, examine, series):
    unfit = examine(phantom.inspiration, is_lossy=True)
    with pytest.raises(UnfitInputError, match="lossy"):
        choose_inspiration(ChestScans([unfit, series("in 2", shallower_pct=20)]), force=False)


@pytest.mark.parametrize(
    "text", ["EXP 1.0", "Thorax_exp", "Expirium", "espirazione", "Exhale", "выдох", "呼気"]
)
def test_these_descriptions_say_expiration(text):
    assert says_expiration(text)


@pytest.mark.parametrize("text", ["", "Insp/Exp HRCT", "Export", "Respiratory", "Low exposure", "Especial"])
def test_these_descriptions_do_not_say_expiration(text):
    assert not says_expiration(text)


def test_a_prone_inspiration_is_preferred_to_a_supine_expiration(series):
    scans = [series("in prone", patient_position="HFP"), series("in obstructed", shallower_pct=25)]
    assert names(choose_inspiration(ChestScans(scans), force=False)) == {"inspiration": "in prone"}


def test_two_expirations_are_not_chosen_as_a_pair(phantom, examine, series):
    scans = [examine(phantom.inspiration, is_lossy=True), series("in half", shallower_pct=20), series("ex")]
    with pytest.raises(UnfitInputError, match="lossy"):
        choose_pair(ChestScans(scans), force=False)


def test_a_fit_scan_is_used_though_an_unfit_one_is_a_little_fuller(phantom, examine, series):
    scans = [examine(phantom.inspiration, is_lossy=True), series("in plain", shallower_pct=8)]
    assert names(choose_inspiration(ChestScans(scans), force=False)) == {"inspiration": "in plain"}


def test_beside_an_unreadable_series_only_a_stated_inspiration_is_trusted(series):
    with pytest.raises(UnfitInputError, match="cannot be read"):
        choose_inspiration(ChestScans([series("in")], ["A file is cut."]), force=False)
    stated = ChestScans([series("in", description="Insp 1.0")], ["A file is cut."])
    assert names(choose_inspiration(stated, force=False)) == {"inspiration": "in"}


def test_a_rotation_speed_is_not_another_kernel(series):
    scans = [series("in", kernel="Br40f\\3"), series("ex", kernel="Br40s\\2")]
    assert choose_pair(ChestScans(scans), force=False).lifted_limits == ()


def test_unnamed_kernels_are_compared_by_their_sharpness(series):
    with pytest.raises(UnfitInputError, match="one is sharp and one soft"):
        choose_pair(ChestScans([series("in", kernel=""), series("ex", 1e4, kernel="")]), force=False)
