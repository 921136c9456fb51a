"""How rules, retention, retraction, back-fills and a change of peers affect each other."""

import pytest

from node.delivery.worker import DeliveryWorker
from node.ledger import admin_actions, fetches
from node.retention import purge
from tests.node import tiny
from tests.notices.harness import WITHDRAWAL, descriptions, moved
from tests.peers import LOOPBACK, Receiver


def peers(port):
    return {name: {"ae_title": "PACS", "host": LOOPBACK, "port": port} for name in ("pacs", "archive")}


def run_delivery_worker(harness, name, rounds=4):
    delivery_worker = DeliveryWorker(name, harness.site)
    for _ in range(rounds):
        harness.review()
        delivery_worker.deliver_next()


def test_a_peer_that_left_send_to_is_still_told_that_its_result_was_corrected(make_harness, uid):
    with Receiver() as archive:
        harness = make_harness(peers=peers(archive.port), send_to=["pacs", "archive"])
        pair, _ = harness.delivered_pair(uid)
        run_delivery_worker(harness, "archive")
        before = len(archive.stored)
        assert before
        harness.reload(send_to=("pacs",))
        harness.correct(pair, "SOFT")
        harness.review_and_send("pacs")
        run_delivery_worker(harness, "archive")
        assert archive.stored[before:], (harness.report(uid).state, harness.report(uid).reason)


def test_a_not_analysed_page_that_a_peer_stopped_taking_is_not_made_for_ever(make_harness, uid):
    harness = make_harness(notify_declined=True)
    harness.analyse(tiny.make_pair(uid, StudyID="UNFIT"))
    harness.review()
    pacs = harness.config.peers["pacs"].model_copy(update={"objects": ("sr", "seg")})
    harness.reload(peers={**harness.config.peers, "pacs": pacs})
    run_delivery_worker(harness, "pacs", 10)
    assert len(harness.report(uid).notices) == 1


@pytest.mark.parametrize("keyword", ["ProtocolName", "BodyPartExamined", "RequestedProcedureDescription"])
def test_a_resend_that_corrects_the_tag_that_a_rule_reads_is_analysed(make_harness, uid, keyword):
    harness = make_harness(rules=[{"name": "chest", "match": {keyword: "CHEST"}}])
    pair = tiny.make_pair(uid, **{keyword: "ABDOMEN"})
    harness.receive(pair)
    harness.analyse(tiny.changed(pair, **{keyword: "CHEST"}))
    assert harness.review_and_send(), harness.report(uid).reason


def test_a_resend_that_a_rule_now_excludes_stops_the_unsent_result(make_harness, uid):
    harness = make_harness(rules=[{"name": "chest", "exclude": {"ProtocolName": "*ANGIO*"}}])
    harness.analyse(pair := tiny.make_pair(uid, ProtocolName="CHEST"))
    harness.receive(tiny.changed(pair, ProtocolName="CHEST ANGIO"))
    if job := harness.claim():
        harness.finish(job)
    assert descriptions(harness.review_and_send()) == []


@pytest.mark.parametrize("event", ["move", "resend after retention"])
def test_a_retracted_study_gives_no_result_from_a_series_that_it_already_had(make_harness, uid, event):
    harness = make_harness(analyzers=(tiny.TinySingle(),))
    used, spare = tiny.make_series(uid, 2), tiny.make_series(uid, 3)
    harness.analyse(used + spare)
    harness.review_and_send()
    harness.act(admin_actions.retract, uid)
    assert WITHDRAWAL in descriptions(harness.review_and_send())
    if event == "move":
        harness.receive(moved(used))
    else:
        assert purge(harness.site, uid)
        harness.receive(spare)
    while job := harness.claim():
        harness.finish(job)
    assert [d.SeriesDescription for d in harness.review_and_send() if d.StudyInstanceUID == uid] == []


def test_a_correction_that_the_rules_then_refuse_withdraws_also_after_retention(make_harness, uid):
    harness = make_harness(rules=[{"name": "chest", "exclude": {"StudyDescription": "*ANGIO*"}}])
    pair, _ = harness.delivered_pair(uid)
    assert purge(harness.site, uid)
    harness.analyse(tiny.changed(pair, StudyDescription="CHEST ANGIO"))
    assert descriptions(harness.review_and_send()) == [WITHDRAWAL], harness.report(uid).events[-2:]


def test_the_same_correction_withdraws_before_retention(make_harness, uid):
    harness = make_harness(rules=[{"name": "chest", "exclude": {"StudyDescription": "*ANGIO*"}}])
    pair, _ = harness.delivered_pair(uid)
    harness.analyse(tiny.changed(pair, StudyDescription="CHEST ANGIO"))
    assert descriptions(harness.review_and_send()) == [WITHDRAWAL]


@pytest.mark.parametrize("is_purged", [False, True])
def test_a_dose_screen_that_comes_again_with_an_issuer_withdraws_nothing(harness, uid, is_purged):
    dose = tiny.dose_screen(uid)
    harness.receive([dose])
    harness.delivered_pair(uid)
    assert not is_purged or purge(harness.site, uid)
    harness.receive(tiny.changed([dose], IssuerOfPatientID="HOSPITAL"))
    if job := harness.claim():
        harness.finish(job)
    assert descriptions(harness.review_and_send()) == []


def test_releasing_research_scores_sends_nothing_of_a_held_back_fill(harness, uid):
    harness.do(fetches.request, [uid], "pacs", "admin", send=False)
    harness.do(fetches.begin, uid)
    harness.analyse(tiny.make_pair(uid))
    harness.do(fetches.finish, uid)
    harness.reload(research_scores=True)
    for each in harness.do(admin_actions.releasable, research=True):  # release --all --research
        harness.act(admin_actions.release_research, each, harness.config)
    assert descriptions(harness.review_and_send()) == []


def test_a_pilot_sends_nothing_of_a_back_fill(make_harness, uid):
    harness = make_harness(delivery="hold")
    harness.do(fetches.request, [uid], "pacs", "admin", send=True)
    harness.do(fetches.begin, uid)
    harness.analyse(tiny.make_pair(uid))
    assert descriptions(harness.review_and_send()) == []


def test_a_failed_study_whose_images_moved_away_is_no_longer_failed(harness, uid):
    harness.analyse(pair := tiny.make_pair(uid, StudyID="BUG"))
    harness.receive(moved(pair))
    harness.review()
    assert harness.report(uid).state == "ignored"


def test_new_work_is_not_held_by_a_fetch_again_that_was_cancelled(harness, uid):
    harness.receive(tiny.make_pair(uid))  # new work, settling
    harness.do(fetches.request, [uid], "pacs", "admin", send=False)  # fetch --again over today
    harness.do(fetches.cancel)
    harness.analyse()
    assert harness.review_and_send(), harness.report(uid).state


def test_a_merge_from_the_pacs_replaces_a_result_that_a_rule_took_for_its_scanner(make_harness, uid):
    harness = make_harness(rules=[{"name": "ct", "match": {"calling_ae_title": "ARCHIVE"}}])
    for image in (pair := tiny.make_pair(uid)):
        harness.intake.receive([tiny.as_bytes(image)], "ARCHIVE")
    harness.analyse()
    assert harness.review_and_send()
    harness.analyse(tiny.changed(pair, PatientID="MERGED"))  # sent by PACS
    *version, page = harness.review_and_send()
    assert WITHDRAWAL not in descriptions(version)
    assert {dataset.PatientID for dataset in version} == {"MERGED"}
    assert (page.SeriesDescription, page.PatientID) == (WITHDRAWAL, tiny.PATIENT["PatientID"])
