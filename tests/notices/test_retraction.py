"""`parenchyma studies retract`."""

import pytest
from pydicom import dcmread

from node.errors import LeaseLostError
from node.ledger import admin_actions, jobs
from node.retention import purge
from tests.node import tiny
from tests.notices.harness import (
    DESTINATIONS,
    REJECTION,
    WITHDRAWAL,
    descriptions,
    rejected_by,
    series_uids,
    with_directive,
    withdrawn_by,
)
from tests.peers import orthanc_and_node, wait_for
from tests.validators import dcentvfy, dciodvfy, dsrdump


def uids(objects):
    return {dataset.SOPInstanceUID for dataset in objects}


@pytest.mark.parametrize(
    ("options", "code"),
    [((), "113037"), (("--reason", "quality"), "113001"), (("--reason", "worklist"), "113038")],
)
@pytest.mark.slow
def test_each_destination_gets_a_note_and_a_page_for_just_what_it_got(make_harness, uid, options, code):
    harness = make_harness(send_to=DESTINATIONS)
    pair, first = harness.delivered_pair(uid)
    harness.correct(pair, "SOFT")
    got = {"pacs": first + harness.review_and_send(), "archive": harness.send("archive", most=2)}

    said = harness.studies("retract", uid, *options).output
    assert f"Retracted {len(got['pacs'])} objects sent to archive, pacs." in said
    for destination, objects in got.items():
        note, page = sorted(harness.review_and_send(destination), key=lambda dataset: dataset.Modality)
        assert (note.ConceptNameCodeSequence[0].CodeValue, rejected_by(note)) == (code, uids(objects))
        assert withdrawn_by(page) == series_uids(objects)
    assert harness.report(uid).state == "retracted"
    assert (harness.studies("retract", uid).exit_code, harness.review_and_send()) == (1, [])


def test_it_works_after_retention_which_then_frees_the_notices_too(harness, uid):
    _, first = harness.delivered_pair(uid)
    assert purge(harness.site, uid)
    assert harness.studies("retract", uid).exit_code == 0

    page, note = harness.review_and_send()
    assert (rejected_by(note), page.PatientName) == (uids(first), tiny.PATIENT["PatientName"])
    assert purge(harness.site, uid)
    assert list(harness.config.data_dir.rglob("*.dcm")) == []


@pytest.mark.parametrize("delivery", ["auto", "hold"])
@pytest.mark.slow
def test_the_same_images_bring_nothing_back_until_a_rerun(make_harness, uid, delivery):
    harness = make_harness(delivery=delivery)
    pair, first = harness.delivered_pair(uid)
    harness.act(admin_actions.retract, uid)
    assert descriptions(harness.review_and_send()) == ([WITHDRAWAL, REJECTION] if first else [])
    assert purge(harness.site, uid)

    harness.reload(delivery="auto")
    for images in (pair[: tiny.SLICES], pair, with_directive(pair[-1:], "SOFT")):
        harness.analyse(images)
        assert (harness.review_and_send(), harness.report(uid).state) == ([], "retracted")
    assert harness.studies("release", uid).exit_code == harness.studies("retry", uid).exit_code == 1

    assert harness.studies("retry", uid, "--rerun").exit_code == 0
    harness.analyse()
    assert {"Version 2" in title for title in descriptions(harness.review_and_send())} == {bool(first)}
    assert harness.report(uid).state == "done"


@pytest.mark.slow
def test_it_stops_an_analysis_that_would_bring_the_result_back(harness, uid):
    harness.delivered_pair(uid)
    harness.act(admin_actions.reanalyse, uid, rerun=True)
    running = harness.claim()
    harness.act(admin_actions.retract, uid)
    with pytest.raises(LeaseLostError):
        harness.do(jobs.renew, running)


@pytest.mark.slow
def test_it_goes_at_once_and_only_once_while_the_images_disagree_on_the_patient(harness, uid):
    harness.delivered_pair(uid)
    stray = tiny.dose_screen(uid)
    harness.receive(tiny.changed([stray], PatientID="OTHER"))
    assert "Retracted 5 objects sent to pacs." in harness.studies("retract", uid).output
    sent = harness.review_and_send()
    assert descriptions(sent) == [WITHDRAWAL, REJECTION]
    assert {dataset.PatientID for dataset in sent} == {tiny.PATIENT["PatientID"]}

    harness.analyse([stray])
    assert harness.review_and_send() == []


@pytest.mark.slow
def test_orthanc_files_valid_notices_in_the_study_and_routing_them_back_starts_nothing(tmp_path, uid):
    def in_orthanc():
        return {series["SeriesDescription"]: series["Instances"] for series in orthanc.series(uid)}

    with orthanc_and_node(tmp_path, tiny.installed(tmp_path), notify_declined=True) as (orthanc, node):
        unfit = tiny.make_series(uid, 9, RescaleSlope=None)
        for images, sent in ((unfit, "1 object"), (tiny.make_pair(uid), "4 objects")):
            for image in images:
                orthanc.call("POST", "/instances", tiny.as_bytes(image))
            orthanc.forward(uid)
            node.wait_for_log(f"pacs: {sent} sent")
        ours = [orthanc.download(i) for title, ids in in_orthanc().items() if title != "Chest" for i in ids]
        node.studies("retract", uid)
        wait_for(lambda: {WITHDRAWAL, REJECTION} <= in_orthanc().keys())
        orthanc.forward(uid)
        wait_for(lambda: uid in node.studies("list", "--state", "retracted"), pause_seconds=0.5)

        paths = {title: tmp_path / f"{ids[0]}.dcm" for title, ids in in_orthanc().items()}
        for path in paths.values():
            path.write_bytes(orthanc.call("GET", f"/instances/{path.stem}/file"))
        assert (orthanc.study_uids(), len(orthanc.call("GET", "/patients"))) == ([uid], 1)
        assert "Analysing" not in node.log.rpartition("4 objects sent")[2]

    assert rejected_by(dcmread(paths[REJECTION])) == uids(ours)
    notices = [path for path in paths.values() if 8900 < dcmread(path).SeriesNumber < 9000]
    assert [dciodvfy(path) for path in notices] == [[], [], []]
    assert dsrdump(paths[REJECTION]) + dcentvfy(notices) == []


@pytest.mark.slow
def test_a_not_analysed_page_is_rejected_or_cancelled_and_not_made_again(make_harness, uid):
    harness = make_harness(send_to=DESTINATIONS, notify_declined=True)
    harness.analyse(with_directive(tiny.make_series(uid), "UNFIT"))
    page = harness.review_and_send()
    harness.act(admin_actions.retract, uid)

    (note,) = harness.review_and_send()
    assert (rejected_by(note), harness.review_and_send("archive"), harness.report(uid).state) == (
        uids(page),
        [],
        "declined",
    )
