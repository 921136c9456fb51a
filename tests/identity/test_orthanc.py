"""Corrections that are made in a real Orthanc, and what each of its patients then holds."""

from contextlib import closing

import pytest

from node.config import load_config
from node.ledger import admin_actions, reports
from node.ledger.database import Ledger
from node.lifecycle import StudyState
from node.retention import purge
from node.site import Site
from tests.identity.steps import RIGHT, WRONG, first_text, noisy_pair, not_withdrawn, pages, report_of
from tests.node import tiny
from tests.peers import orthanc_and_node, wait_for

pytestmark = pytest.mark.slow

UIDS = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]


class Hospital:
    """An Orthanc, and the ledger of the running node that it forwards to."""

    def __init__(self, orthanc, site):
        self.orthanc, self.site = orthanc, site

    def store(self, images):
        return [self.orthanc.call("POST", "/instances", tiny.as_bytes(image))["ID"] for image in images]

    def forward(self, *resources):
        self.orthanc.call("POST", "/modalities/node/store", {"Resources": resources})
        self.wait_until_idle()

    def wait_until_idle(self):
        wait_for(lambda: all(state.is_final for state in self.states().values()), pause_seconds=0.1)

    def states(self):
        with self.site.ledger.read() as ledger:
            return {report.uid: report.state for report in reports.latest(ledger, 10, None)}

    def act(self, action, uid, **options):
        with self.site.ledger.write() as ledger:
            assert action(ledger, ledger.find_study(uid), "admin", **options)
        self.wait_until_idle()

    def patients(self):
        """Return Orthanc's own ID of each patient, by patient ID."""
        return {
            p["MainDicomTags"]["PatientID"]: p["ID"] for p in self.orthanc.call("GET", "/patients?expand")
        }

    def modify_patient(self, **options):
        """Give the study to the right patient. Orthanc copies the node's objects with the images."""
        body = {"Replace": RIGHT, "Force": True} | options
        self.orthanc.call("POST", f"/patients/{self.patients()[WRONG]}/modify", body)

    def objects_of(self, patient_id):
        series = self.orthanc.call("GET", f"/patients/{self.patients()[patient_id]}/series")
        ours = (each for each in series if each["MainDicomTags"].get("Manufacturer") == "Parenchyma")
        return [self.orthanc.download(instance) for each in ours for instance in each["Instances"]]


@pytest.fixture
def pair(uid):
    return noisy_pair(uid)


@pytest.fixture
def hospital(tmp_path, pair):
    """The wrong patient has the pair and its result."""
    with orthanc_and_node(tmp_path, tiny.installed(tmp_path), quiet_seconds=1) as (orthanc, node):
        config = load_config(node.config_file, tiny.ANALYZERS)
        with closing(Ledger(config.data_dir, url=config.ledger)) as ledger:
            hospital = Hospital(orthanc, Site(config, tiny.ANALYZERS, ledger))
            hospital.forward(*hospital.store(pair))
            assert report_of(hospital.objects_of(WRONG))
            yield hospital


def names_of(objects):
    return {f"{each.SeriesNumber} {each.SeriesDescription}" for each in objects}


@pytest.mark.parametrize("is_freed", [False, True], ids=["stored", "freed"])
def test_modifying_a_patient_with_new_uids_marks_both_old_sets(hospital, uid, is_freed):
    first = hospital.objects_of(WRONG)
    if is_freed:
        wait_for(lambda: purge(hospital.site, uid))
    hospital.modify_patient()
    copied = {each.SOPInstanceUID for each in hospital.objects_of("RIGHT")}

    hospital.forward(hospital.patients()["RIGHT"])

    new = [each for each in hospital.objects_of("RIGHT") if each.SOPInstanceUID not in copied]
    assert len(copied) == len(first)
    assert all(words in first_text(report_of(new)) for words in ("do not use them", *names_of(first)))
    assert {each.SeriesNumber for each in new}.isdisjoint(each.SeriesNumber for each in first)
    assert hospital.states() == {uid: StudyState.BLOCKED, new[0].StudyInstanceUID: StudyState.DONE}

    hospital.act(admin_actions.decide_on_copies, uid, belong_here=False)

    assert not_withdrawn(hospital.objects_of(WRONG)) == []
    assert len(hospital.objects_of("RIGHT")) == len(copied) + len(new)


@pytest.mark.parametrize("keeps_old_copy", [True, False], ids=["old copy kept", "old copy deleted"])
def test_a_merge_withdraws_the_result_wherever_the_former_patient_still_has_it(hospital, keeps_old_copy):
    hospital.modify_patient(Keep=UIDS)
    if not keeps_old_copy:
        hospital.orthanc.call("DELETE", f"/patients/{hospital.patients()[WRONG]}")

    hospital.forward(hospital.patients()["RIGHT"])

    held = hospital.objects_of("RIGHT")
    assert "PredecessorDocumentsSequence" in report_of(e for e in held if "Version 2" in e.SeriesDescription)
    assert (pages(held), set(hospital.states().values())) == ([], {StudyState.DONE})
    if keeps_old_copy:
        assert not_withdrawn(hospital.objects_of(WRONG)) == []
    else:
        assert set(hospital.patients()) == {"RIGHT"}


def test_a_rejection_note_that_orthanc_forwards_withdraws_the_result(hospital, pair):
    hospital.forward(*hospital.store([tiny.rejection_note(pair)]))

    held = hospital.objects_of(WRONG)
    assert (len(pages(held)), not_withdrawn(held)) == (1, [])
