"""A PACS rejects images, or the node's own objects, with an IOCM rejection note."""

import pytest
from sqlalchemy import select

from node.errors import LeaseLostError
from node.intake.receiving import Origin
from node.ledger import jobs
from node.ledger.tables import DeliveryRow
from tests.identity.steps import (
    EXPIRED,
    QUALITY,
    RIGHT,
    SAFETY,
    WORKLIST,
    WRONG,
    first_text,
    free,
    noisy_pair,
    not_withdrawn,
    pages,
    patients_with_results,
    report_of,
    settle,
    stored_uids,
    with_new_uids,
)
from tests.node import tiny
from tests.node.tiny import rejection_note
from tests.notices.harness import WITHDRAWAL, descriptions, series_uids, withdrawn_by
from tests.peers import LOOPBACK

TITLES = [QUALITY, SAFETY, WORKLIST]


@pytest.mark.parametrize("title", TITLES)
def test_a_note_before_the_result_has_left_cancels_it(harness, uid, title):
    harness.analyse(pair := tiny.make_pair(uid))
    harness.receive([rejection_note(pair, title)])

    assert harness.send() == settle(harness) == []
    assert harness.versions(uid) == [("tiny_pair", None, "cancelled")]
    assert harness.report(uid).state.is_final


@pytest.mark.parametrize(("title", "is_freed"), [(QUALITY, False), (SAFETY, True), (WORKLIST, False)])
def test_a_note_after_the_result_has_left_withdraws_it_for_good(harness, uid, title, is_freed):
    pair, sent = harness.delivered_pair(uid)
    if is_freed:
        free(harness, uid)
    harness.receive([rejection_note(pair, title)])

    (page,) = settle(harness)
    assert (page.PatientID, withdrawn_by(page)) == (WRONG, series_uids(sent))
    assert "rejected in the PACS" in page.ImageComments

    harness.receive(pair)
    assert settle(harness) == []
    assert [series for series in harness.report(uid).series if series.images] == []


@pytest.mark.slow
@pytest.mark.parametrize("is_freed", [False, True], ids=["stored", "freed and resent"])
def test_the_series_that_remains_gives_a_result_without_the_rejected_one(harness, uid, is_freed):
    pair, _ = harness.delivered_pair(uid)
    kept, rejected = pair[: tiny.SLICES], pair[tiny.SLICES :]
    if is_freed:
        free(harness, uid)
    harness.receive([rejection_note(rejected), *pair])

    assert "PredecessorDocumentsSequence" in report_of(settle(harness))
    assert harness.versions(uid) == [("tiny_pair", 1, "replaced"), ("tiny_single", 2, "current")]
    latest = next(row for row in harness.results_by_object().values() if row.version == 2)
    assert set(latest.images) == {image.SOPInstanceUID for image in kept}


@pytest.mark.slow
def test_one_rejected_slice_withdraws_a_result_whose_images_were_freed(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    free(harness, uid)
    harness.receive([rejection_note(pair[3:4])])

    assert descriptions(settle(harness)) == [WITHDRAWAL]
    assert patients_with_results(harness) == set()


@pytest.mark.slow
def test_a_note_during_the_analysis_stops_it(harness, uid):
    harness.receive(pair := tiny.make_pair(uid))
    running = harness.claim()
    harness.receive([rejection_note(pair)])
    with pytest.raises(LeaseLostError):
        harness.do(jobs.renew, running)
    assert settle(harness) == []


def test_images_that_arrive_after_their_note_are_acknowledged_and_dropped(harness, uid):
    pair = tiny.make_pair(uid)
    harness.receive([rejection_note(pair[1 : tiny.SLICES]), *pair])
    assert stored_uids(harness) == {image.SOPInstanceUID for image in [pair[0], *pair[tiny.SLICES :]]}


@pytest.mark.slow
@pytest.mark.parametrize("is_freed", [False, True], ids=["stored", "freed"])
def test_a_note_on_an_image_that_no_result_used_changes_no_result(harness, uid, is_freed):
    harness.receive([dose := tiny.dose_screen(uid)])
    harness.delivered_pair(uid)
    if is_freed:
        free(harness, uid)
    harness.receive([rejection_note([dose])])

    assert settle(harness) == []
    assert (harness.versions(uid), harness.report(uid).state) == ([("tiny_pair", 1, "current")], "done")


@pytest.mark.slow
@pytest.mark.parametrize("is_freed", [False, True], ids=["stored", "freed"])
def test_rejecting_the_object_that_blocks_a_study_unblocks_it(harness, uid, is_freed):
    harness.delivered_pair(uid)
    if is_freed:
        free(harness, uid)
    harness.receive([dose := tiny.dose_screen(uid, **RIGHT), rejection_note([dose], WORKLIST)])

    assert settle(harness) == []
    assert (harness.report(uid).state, harness.report(uid).patient_ids) == ("done", (WRONG,))


def test_an_expired_retention_period_withdraws_nothing(harness, uid):
    pair, sent = harness.delivered_pair(uid)
    harness.receive([rejection_note([*pair, *sent], EXPIRED)])

    assert settle(harness) == []
    assert (harness.versions(uid), len(stored_uids(harness))) == ([("tiny_pair", 1, "current")], len(pair))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sender", "origin", "counts"),
    [
        ("STRANGER", Origin.PEER, False),
        ("PACS", Origin.WEB, False),
        ("pacs", Origin.UPLOAD, False),
        ("pacs", Origin.WEB, True),
        ("pacs", Origin.PEER, True),
    ],
    ids=["unlisted AE title", "token named as an AE title", "upload", "token named as a peer", "back-fill"],
)
def test_only_a_listed_peers_note_counts(harness, uid, sender, origin, counts):
    harness.analyse(pair := tiny.make_pair(uid))
    harness.intake.receive([tiny.as_bytes(rejection_note(pair))], sender, origin=origin)
    assert (settle(harness) == []) is counts


def test_a_note_on_the_nodes_own_objects_marks_them_and_retracts_them_elsewhere(make_harness, uid):
    harness = make_harness(send_to=["pacs", "archive"])
    pair, sent = harness.delivered_pair(uid)
    harness.send("archive")
    harness.receive([rejection_note(sent)])

    assert settle(harness) == []
    (page,) = pages(harness.send("archive"))
    assert withdrawn_by(page) == series_uids(sent)
    assert "administrator" not in page.ImageComments
    assert harness.versions(uid) == [("tiny_pair", 1, "retracted")]
    with harness.ledger.read() as ledger:
        rejected = ledger.scalars(select(DeliveryRow.destination).filter_by(state="rejected")).all()
    assert rejected == ["pacs"] * len(sent)

    harness.receive(pair)
    assert settle(harness) == []


@pytest.mark.slow
def test_a_note_on_one_of_the_nodes_objects_withdraws_the_others(harness, uid):
    _, (rejected, *others) = harness.delivered_pair(uid)
    harness.receive([rejection_note([rejected])])
    (page,) = pages(settle(harness))
    assert withdrawn_by(page) == series_uids(others)


@pytest.mark.slow
def test_a_peer_whose_name_is_the_senders_ae_title_is_still_told(make_harness, uid):
    peers = {"PACS": {"ae_title": "OLD"}, "pacs": {"ae_title": "PACS"}}
    peers = {name: peer | {"host": LOOPBACK, "port": 1} for name, peer in peers.items()}
    harness = make_harness(peers=peers, send_to=list(peers))
    _, sent = harness.delivered_pair(uid)
    harness.deliver("PACS")
    harness.receive([rejection_note(sent)])
    harness.review()
    assert len(pages(harness.deliver("PACS"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_freed", [False, True], ids=["stored", "freed"])
@pytest.mark.parametrize("note_comes_first", [True, False], ids=["note first", "copy first"])
def test_a_move_by_rejection_and_new_uids_needs_no_person(harness, uid, note_comes_first, is_freed):
    harness.analyse(pair := noisy_pair(uid))
    settle(harness)
    if is_freed:
        free(harness, uid)
    copy = with_new_uids(pair, **RIGHT)
    for images in ([rejection_note(pair, WORKLIST)], copy)[:: 1 if note_comes_first else -1]:
        harness.receive(images)
        settle(harness)

    assert patients_with_results(harness) == {"RIGHT"}
    assert "do not use" in first_text(report_of(not_withdrawn(harness.received["pacs"].values())))
    assert not any(harness.report(each).state.needs_attention for each in harness.stored_states())
