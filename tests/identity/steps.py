"""What a PACS does to a study, and what its readers then see."""

from collections import defaultdict

from pydicom import dcmread
from pydicom.uid import generate_uid

from node.ledger import admin_actions
from node.retention import purge
from tests.node import tiny
from tests.notices.harness import REJECTION, WITHDRAWAL, withdrawn_by

WRONG = tiny.PATIENT["PatientID"]
RIGHT = {"PatientID": "RIGHT", "PatientName": "Right^One"}
QUALITY, SAFETY, WORKLIST, EXPIRED = "113001", "113037", "113038", "113039"


def noisy_pair(study_uid, seed=0, **attributes):
    return tiny.with_noise(tiny.make_pair(study_uid, **attributes), seed)


def with_new_uids(images, **attributes):
    copies, new = tiny.changed(images, **attributes), defaultdict(generate_uid)
    for image in copies:
        for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
            image[keyword].value = new[image[keyword].value]
    return copies


def settle(harness, destination="pacs"):
    """Run every job, and return what the destination then gets."""
    while assignment := harness.claim():
        harness.finish(assignment)
    sent = harness.review_and_send(destination)
    harness.review()
    return sent


def free(harness, uid):
    harness.review()
    assert purge(harness.site, uid)


def choose(harness, uid, name):
    (key,) = [patient.key for patient in harness.report(uid).patients if patient.details.name == name]
    return harness.act(admin_actions.choose_patient, uid, key)


def stored_uids(harness):
    return {dcmread(path).SOPInstanceUID for path in harness.stored_files()}


def is_notice(dataset):
    return dataset.SeriesDescription in (WITHDRAWAL, REJECTION)


def pages(objects):
    return [dataset for dataset in objects if dataset.SeriesDescription == WITHDRAWAL]


def not_withdrawn(objects):
    """Return the result objects that no withdrawal page names under the same patient and study."""
    objects = list(objects)
    named = {(p.PatientID, p.StudyInstanceUID, series) for p in pages(objects) for series in withdrawn_by(p)}
    return [
        each
        for each in objects
        if not is_notice(each)
        and (each.PatientID, each.StudyInstanceUID, each.SeriesInstanceUID) not in named
    ]


def patients_with_results(harness, destination="pacs"):
    return {each.PatientID for each in not_withdrawn(harness.received[destination].values())}


def report_of(objects):
    """Return the SR of the measurements, and not that of a score."""
    (report,) = [each for each in objects if each.Modality == "SR" and "score" not in each.SeriesDescription]
    return report


def first_text(report):
    return report.ContentSequence[0].ContentSequence[0].get("TextValue", "")
