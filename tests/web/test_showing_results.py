"""DICOMweb serves a result only while the result would be valid in a PACS."""

import pytest
from pydicom import dcmread

from node import retention
from node.ledger import admin_actions, reports
from tests.node import tiny
from tests.web.harness import AS_STORED, uids_of

SCORED = (tiny.TinyScored(),)


def shown(web, study_uid):
    """Return the UIDs of the result objects that can be read, having checked that every route agrees."""
    on_disk = {
        each.SOPInstanceUID: each for each in map(dcmread, web.config.data_dir.glob("results/**/*.dcm"))
    }
    listed = web.search(f"/studies/{study_uid}/instances")
    found = {each.SOPInstanceUID for each in listed if each.Modality != "CT"}
    for each in {each.SeriesInstanceUID: each for each in on_disk.values()}.values():
        status = web.http.get("/studies/{}/series/{}/instances/{}".format(*uids_of(each))).status_code
        assert status == (200 if each.SOPInstanceUID in found else 404)
    for study in web.search("/studies", StudyInstanceUID=study_uid):
        assert (
            study.NumberOfStudyRelatedInstances == len(listed) == len(web.parts(study.RetrieveURL, AS_STORED))
        )
        assert all(on_disk[uid].Modality in study.ModalitiesInStudy for uid in found)
    has_report = any(on_disk[uid].Modality == "SR" for uid in found)
    assert bool(web.search("/studies", StudyInstanceUID=study_uid, ModalitiesInStudy="SR")) == has_report
    return found


def delivered(web):
    sent = {each.SOPInstanceUID for each in web.deliver()}
    assert sent
    return sent


def act(web, action, study_uid, *arguments):
    return web.do(lambda ledger: action(ledger, reports.find(ledger, study_uid), "admin", *arguments))


@pytest.mark.slow
def test_a_result_is_hidden_while_held_while_unconfirmed_and_once_retracted(make_web, uid):
    web = make_web(delivery="hold")
    web.analyse(tiny.make_pair(uid))
    assert shown(web, uid) == set()

    act(web, admin_actions.release, uid)
    objects = delivered(web)
    assert shown(web, uid) == objects

    web.receive(tiny.make_series(uid, 4))
    assert shown(web, uid) == set()
    web.analyse()
    assert shown(web, uid) == objects

    act(web, admin_actions.retract, uid)
    assert shown(web, uid) == set()


@pytest.mark.slow
def test_a_held_result_is_hidden_even_with_no_destination(make_web, uid):
    web = make_web(delivery="hold", send_to=[])
    web.analyse(tiny.make_pair(uid))
    assert shown(web, uid) == set()

    act(web, admin_actions.release, uid)
    assert shown(web, uid)


def test_a_research_score_is_shown_only_once_released_and_only_while_the_config_allows_it(make_web, uid):
    web = make_web(analyzers=SCORED)
    web.analyse(tiny.make_pair(uid))
    measurements = delivered(web)
    assert shown(web, uid) == measurements

    web.reload(research_scores=True)
    assert shown(web, uid) == measurements
    act(web, admin_actions.release_research, uid, web.site.config)
    assert shown(web, uid) == measurements | delivered(web)

    web.reload(research_scores=False)
    assert shown(web, uid) == measurements


@pytest.mark.slow
def test_nothing_is_shown_under_either_patient_until_a_merge_is_complete(make_web, uid):
    web, images = make_web(), tiny.make_pair(uid)
    web.analyse(images)
    former = delivered(web)
    merged = tiny.changed(images, PatientID="OTHER", PatientName="Other^One")

    web.receive(merged[:1])
    assert web.search("/studies") == web.search("/series") == web.search("/instances") == []
    assert web.http.get(f"/studies/{uid}/metadata").status_code == 404

    web.receive(merged[1:])
    assert shown(web, uid) == set()
    assert web.search("/studies", PatientID=tiny.PATIENT["PatientID"]) == []
    web.analyse()
    assert shown(web, uid) == delivered(web) - former
    assert {each["00100020"]["Value"][0] for each in web.client.retrieve_study_metadata(uid)} == {"OTHER"}


@pytest.mark.slow
def test_a_purged_study_is_gone_and_its_objects_stay_gone_when_it_is_sent_again(make_web, uid):
    web, images = make_web(), tiny.make_pair(uid)
    web.analyse(images)
    web.deliver()

    assert retention.purge(web.site, uid)
    assert web.search("/studies") == []

    web.analyse(images)
    assert shown(web, uid) == set()
    assert len(web.search("/series")) == 2


def test_spellings_of_one_patient_give_one_study_and_one_uid_gives_one_image(web, uid):
    first, second, third = tiny.make_series(uid, slices=3, PatientID=uid[-20:])
    first.PatientName, third.PatientName = "", "MÜLLER^ZOË"
    (other_pixels,) = tiny.changed([second], PixelData=bytes(512))
    web.receive([first, second, third, other_pixels])

    for key in ({"PatientID": uid[-20:]}, {"PatientName": "müller*", "StudyInstanceUID": uid}):
        (study,) = web.search("/studies", **key)
        assert (study.PatientName, study.NumberOfStudyRelatedInstances) == ("Müller^Zoë", 3)
    assert web.parts(study.RetrieveURL, AS_STORED) == [tiny.as_bytes(i) for i in (first, other_pixels, third)]
