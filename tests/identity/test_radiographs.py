"""One radiograph, with the real analyzer and its starter model."""

import pytest
from pydicom import dcmread

from analyzers.cf_ild import CfIld
from analyzers.phantom.files import write_radiograph
from tests.identity.steps import RIGHT, first_text, settle, with_new_uids
from tests.node import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def harness(make_harness):
    return make_harness(analyzers=(CfIld(),), research_scores=True)


@pytest.fixture
def film(harness, phantom, uid, tmp_path):
    """Its score has been delivered."""
    harness.receive(images := [dcmread(write_radiograph(phantom, tmp_path, StudyInstanceUID=uid))])
    assert len(settle(harness)) == 2
    return images


def test_four_clerical_changes_in_turn_make_no_version(harness, uid, film):
    for change in (
        {"StudyDescription": "Chest, routine"},
        {"ReferringPhysicianName": "Other^Doctor"},
        {"PatientWeight": 71},
        {"WindowCenter": film[0].WindowCenter + 20},
    ):
        harness.receive(film := tiny.changed(film, **change))
        assert settle(harness) == []
    assert (harness.versions(uid), harness.report(uid).state) == ([("cf_ild", 1, "current")], "done")


def test_a_copy_under_another_patient_is_recognised(harness, uid, film):
    harness.receive(with_new_uids(film, **RIGHT))
    (report,) = [each for each in settle(harness) if each.Modality == "SR"]
    assert (report.PatientID, "do not use them" in first_text(report)) == ("RIGHT", True)
    assert harness.report(uid).state == "blocked"
