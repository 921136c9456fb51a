from dataclasses import replace
from datetime import datetime

import pytest
from pydicom import dcmread

from analyzers.lungs.fissures import Fissure
from sr_templates.render import render
from sr_templates.types import Policy, Predecessor
from tests import validators
from tests.reports.reading import write_objects
from tests.reports.sample_results import (
    block_chest,
    density_result,
    prm_result,
    volumes_result,
    with_dense_lung,
    with_findings,
    with_spaced_slices,
    write_scan,
)


def with_regions(result, *keys):
    """Keep only a few regions. PixelMed takes seconds for each, and all have the same structure."""
    return with_findings(
        result, regions=tuple(one for one in result.findings.regions if one.segment.key in keys)
    )


def test_a_prm_replacement_with_lifted_limits_passes_the_validators(tmp_path):
    volume, sides, prm = block_chest()
    volume = write_scan(volume, tmp_path / "ct", SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë")
    result = prm_result(volume, volume.source, sides, prm, lobes={Fissure.RIGHT_OBLIQUE})
    result = with_dense_lung(with_regions(result, "whole_lung", "right_upper_and_middle_lobes"))
    result = replace(
        with_findings(result, notes=("Noted.",)), warnings=("≤ −950",), lifted_limits=("A.", "B.")
    )
    policy = Policy(version=2, replaces=Predecessor("2.25.1", "2.25.2", datetime(2026, 3, 4)))

    assert validators.validation_errors(write_objects(render(result, policy), tmp_path)) == []


def test_a_density_result_and_its_scan_pass_the_validators(tmp_path):
    volume, sides, _ = block_chest()
    volume = write_scan(volume, tmp_path / "ct", PatientName="山田^太郎")
    result = with_spaced_slices(density_result(volume, sides), volume, sides, (3, 6, 9))
    paths = write_objects(render(with_regions(result, "whole_lung", "left_lower_third")), tmp_path)

    assert validators.validation_errors(paths) == []
    assert validators.dcentvfy([*paths, volume.source.frames[0].path]) == []


def test_a_result_in_another_window_and_without_a_histogram_passes_the_validators(tmp_path):
    volume, sides, _ = block_chest()
    result = with_findings(density_result(write_scan(volume, tmp_path / "ct"), sides), histogram=None)
    paths = write_objects(
        render(replace(with_regions(result, "whole_lung"), window_hu=(-160, 240))), tmp_path
    )

    assert {"sr", "seg-density", "page-1", "axial-001"} <= {path.stem for path in paths}
    assert validators.validation_errors(paths) == []


@pytest.mark.slow
def test_a_volumes_result_passes_the_validators(tmp_path):
    volume, sides, _ = block_chest()
    volume = write_scan(volume, tmp_path / "ct")
    paths = write_objects(render(volumes_result(volume, sides, lobes=True)), tmp_path)

    assert validators.validation_errors(paths) == []
    assert validators.dcentvfy([*paths, volume.source.frames[0].path]) == []


def test_each_validator_reports_a_broken_object(result, tmp_path):
    paths = write_objects(render(with_regions(result, "whole_lung")), tmp_path)
    sr = dcmread(tmp_path / "sr.dcm")
    sr.PatientID = "another"
    del sr.CompletionFlag
    group = sr.ContentSequence[-1].ContentSequence[0]
    group.ContentSequence = group.ContentSequence[:2]  # no segment
    group.ContentSequence[0].RelationshipType = "SELECTED FROM"
    sr.save_as(tmp_path / "sr.dcm")

    reporting = {error.split()[0].rstrip(":") for error in validators.validation_errors(paths)}
    assert reporting == {"dciodvfy", "dcentvfy", "dsrdump", "PixelMed"}


@pytest.mark.parametrize(
    ("in_ci", "outcome"), [(False, pytest.skip.Exception), (True, pytest.fail.Exception)]
)
def test_a_missing_validator_skips_a_test_but_fails_it_in_ci(monkeypatch, tmp_path, in_ci, outcome):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CI", "true") if in_ci else monkeypatch.delenv("CI", raising=False)

    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="dciodvfy is missing") as raised:
        validators.dciodvfy(tmp_path / "any.dcm")
    assert raised.type is outcome
