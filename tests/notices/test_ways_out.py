"""Whatever stops a result from leaving, its study needs attention, says why, and can be moved on."""

import logging
import threading
import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
from pydicom import dcmread
from pydicom.uid import KeyObjectSelectionDocumentStorage, generate_uid

from node.delivery import batch
from node.delivery.worker import POLL_SECONDS, DeliveryWorker
from node.dicom_status import SendOutcome, SendStatus, no_response, not_stored
from node.errors import PeerRejectionError, UnreachableError
from node.ledger import admin_actions, outbox
from node.ledger.admin_actions import Action
from node.service import Node
from node.workers.scheduler import Scheduler
from tests.node import tiny
from tests.notices.harness import DESTINATIONS, WITHDRAWAL, descriptions
from tests.peers import LOOPBACK, Orthanc, Receiver, wait_for

STORED = SendOutcome(SendStatus.STORED)
REFUSED = not_stored(SendStatus.REFUSED, "The peer refused it.")


class ScriptedPeer:
    """A `Sender` that gives `answer(dataset)` for each object."""

    is_disconnected = False

    def __init__(self, answer):
        self.answer, self.tried, self.stored = answer, [], []

    def connected(self, sop_class_uids, images):
        return nullcontext()

    def store(self, sop_class_uid, sop_instance_uid, path):
        self.tried.append(dataset := dcmread(path))
        if (outcome := self.answer(dataset)) == STORED:
            self.stored.append(dataset)
        return outcome


def failing(error):
    def answer(dataset):
        raise error

    return ScriptedPeer(answer)


def worker_for(harness, peer, destination="pacs"):
    return DeliveryWorker(destination, harness.site, lambda *_: peer)


def send_all(harness, peer, destination="pacs"):
    worker = worker_for(harness, peer, destination)
    assert not all(worker.deliver_next() for _ in range(20)), "The worker never rests."
    harness.review(0)
    return peer.stored


def why_it_needs_attention(harness, uid):
    harness.review(0)
    report = harness.report(uid)
    assert harness.stored_states()[uid] == report.state
    return report.reason if report.state.needs_attention else None


def actions(harness, uid):
    return harness.do(
        lambda ledger: admin_actions.available_actions(ledger, ledger.find_study(uid), harness.config)
    )


def test_a_peer_that_rejects_the_node_makes_every_waiting_study_need_attention(harness):
    uids = [generate_uid() for _ in range(2)]
    for uid in uids:
        harness.analyse(tiny.make_pair(uid))
    send_all(harness, failing(PeerRejectionError("It does not know our AE title.")))
    for uid in uids:
        assert "pacs keeps failing. It does not know our AE title." in why_it_needs_attention(harness, uid)

    assert harness.send()  # the node goes on trying, so mending the peer is enough
    assert [harness.report(uid).state for uid in uids] == ["done", "done"]


@pytest.mark.slow
def test_orthanc_that_does_not_know_our_title_makes_the_study_need_attention(make_harness, tmp_path, uid):
    with Orthanc(tmp_path / "orthanc", {"DicomCheckCalledAet": True}) as orthanc:
        pacs = {"ae_title": "WRONG", "host": LOOPBACK, "port": orthanc.dicom_port}
        harness = make_harness(peers={"pacs": pacs})
        harness.analyse(tiny.make_pair(uid))
        assert not harness.delivery_worker.deliver_next()
    assert "rejected" in why_it_needs_attention(harness, uid)


def test_an_outage_needs_attention_only_once_it_is_long(harness, uid):
    harness.analyse(tiny.make_pair(uid))
    worker, reasons = worker_for(harness, failing(UnreachableError("It is down."))), []
    for minutes in (0, 14, 1):
        harness.pass_time(minutes=minutes)
        worker.deliver_next()
        reasons.append(why_it_needs_attention(harness, uid))
    assert reasons[:2] == [None, None]
    assert "It is down." in reasons[2]

    worker_for(harness, failing(UnreachableError("It is down."))).deliver_next()  # as after a restart
    assert why_it_needs_attention(harness, uid) == reasons[2]


def test_a_peer_that_stays_full_needs_attention(harness, uid):
    harness.analyse(tiny.make_pair(uid))
    full = ScriptedPeer(lambda dataset: not_stored(SendStatus.LATER, "It has no room."))
    for _ in range(batch.MANY_DEFERRALS):
        assert harness.report(uid).state == "sending"
        worker_for(harness, full).deliver_next()
        harness.pass_time(minutes=1)
    assert "It has no room." in why_it_needs_attention(harness, uid)


def test_a_study_that_the_peer_never_answers_for_lets_the_others_go_first(harness, uid, monkeypatch):
    clock_seconds = [0.0]

    def answer(dataset):
        if dataset.StudyInstanceUID != uid:
            return STORED
        clock_seconds[0] += 120
        harness.pass_time(seconds=120)
        return no_response("an object")

    for each in (uid, other := generate_uid()):
        harness.analyse(tiny.make_pair(each))
    monkeypatch.setattr(batch.time, "monotonic", lambda: clock_seconds[0])
    send_all(harness, peer := ScriptedPeer(answer))
    assert (harness.report(other).state, clock_seconds) == ("done", [120])

    harness.pass_time(seconds=239)
    send_all(harness, peer)
    assert (clock_seconds, why_it_needs_attention(harness, uid)) == ([120], None)
    harness.pass_time(seconds=1)
    send_all(harness, peer)
    assert "did not respond" in why_it_needs_attention(harness, uid)
    assert len({d.SOPInstanceUID for d in peer.tried if d.StudyInstanceUID == uid}) == 2  # each gets a turn


def test_an_object_parked_at_one_destination_is_not_hidden_by_another_that_is_down(make_harness, uid):
    harness = make_harness(send_to=DESTINATIONS)
    harness.analyse(tiny.make_pair(uid))
    send_all(harness, failing(UnreachableError("It is down.")), "archive")
    send_all(harness, ScriptedPeer(lambda dataset: REFUSED if dataset.Modality == "SEG" else STORED))
    assert why_it_needs_attention(harness, uid).startswith("pacs: The peer refused it.")


def test_a_delivery_to_a_peer_that_left_the_config_can_be_redirected_and_cancelled(harness, uid):
    harness.analyse(tiny.make_pair(uid))
    harness.reload(send_to=(), peers={"archive": harness.config.peers["archive"]})
    harness.send()
    assert "pacs is no longer a destination" in why_it_needs_attention(harness, uid)
    assert {Action.SEND, Action.CANCEL} <= set(actions(harness, uid))

    count = harness.act(admin_actions.send_to, uid, "archive", harness.config)
    assert harness.act(admin_actions.cancel, uid, "pacs") == count == len(harness.send("archive"))
    assert (why_it_needs_attention(harness, uid), harness.report(uid).state) == (None, "done")
    assert {Action.SEND, Action.CANCEL}.isdisjoint(actions(harness, uid))


def test_a_cancelled_delivery_can_be_asked_for_again_but_no_research_score_goes_with_it(harness, uid):
    harness.analyse(tiny.make_pair(uid))
    count = harness.act(admin_actions.cancel, uid, "pacs")
    assert harness.review_and_send() == []
    assert harness.act(admin_actions.send_to, uid, "pacs", harness.config) == count
    sent = descriptions(harness.review_and_send())
    assert len(sent) == count
    assert not any(description.startswith("Research") for description in sent)


def test_a_cancelled_withdrawal_page_is_not_made_again_and_the_study_ends(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    harness.correct(pair, "UNFIT")
    harness.review()
    assert harness.act(admin_actions.cancel, uid, "pacs") == 1
    assert (harness.review_and_send(), harness.report(uid).state) == ([], "withdrawn")
    assert harness.versions(uid) == [("tiny_pair", 1, "withdrawn")]

    harness.act(admin_actions.retract, uid)
    assert WITHDRAWAL in descriptions(harness.review_and_send())


def test_a_result_that_was_made_with_no_destination_is_sent_on_request_and_later_withdrawn(harness, uid):
    harness.reload(send_to=())
    pair, sent = harness.delivered_pair(uid)
    assert (sent, harness.report(uid).state) == ([], "done")

    assert (
        harness.act(admin_actions.send_to, uid, "archive", harness.config) == len(harness.send("archive")) > 0
    )
    harness.correct(pair, "UNFIT")
    assert descriptions(harness.review_and_send("archive")) == [WITHDRAWAL]


def test_a_reload_that_drops_a_destination_warns(make_harness, caplog):
    harness = make_harness(workers=1)
    with Node(harness.config, tiny.ANALYZERS) as node, caplog.at_level(logging.WARNING):
        node.reload(harness.config)
        assert not caplog.records
        node.reload(harness.config.model_copy(update={"send_to": ()}))
    assert "pacs is no longer under any send_to" in caplog.text


def test_the_page_suffices_for_a_peer_that_refuses_key_objects(make_harness, uid):
    with Receiver(refuse=[KeyObjectSelectionDocumentStorage]) as pacs:
        harness = make_harness(peers={"pacs": {"ae_title": "PACS", "host": LOOPBACK, "port": pacs.port}})
        harness.delivered_pair(uid)
        harness.act(admin_actions.retract, uid)
        for _ in range(4):
            harness.review()
            harness.delivery_worker.deliver_next()
    report = harness.report(uid)
    assert (descriptions(pacs.stored), report.state, len(report.notices)) == ([WITHDRAWAL], "retracted", 2)


@pytest.mark.parametrize("is_restarted", [False, True])
def test_owed_work_goes_on_after_the_clock_is_set_back(harness, uid, is_restarted):
    retracted, settling = generate_uid(), generate_uid()
    harness.delivered_pair(retracted)
    harness.analyse(tiny.make_pair(uid))
    harness.act(admin_actions.retract, retracted)
    harness.receive(tiny.make_pair(settling))
    (scheduler := Scheduler(harness.site)).advance()

    harness.pass_time(hours=-2)
    (Scheduler(harness.site) if is_restarted else scheduler).advance()
    harness.finish(harness.claim(30))
    harness.review_and_send()
    assert [harness.report(each).state for each in (uid, retracted, settling)] == [
        "done",
        "retracted",
        "done",
    ]


def test_resend_ends_the_pause_after_an_outage(harness, uid, monkeypatch):
    monkeypatch.setattr(outbox, "back_off_seconds", lambda failures: 3600)
    harness.analyse(tiny.make_pair(uid))
    worker = worker_for(harness, failing(UnreachableError("It is down.")))
    (waiting := threading.Thread(target=worker.deliver_or_wait, daemon=True)).start()
    wait_for(lambda: harness.report(uid).reason.startswith("It is down."))
    time.sleep(2 * POLL_SECONDS)
    assert waiting.is_alive()

    harness.now += timedelta(seconds=1)
    harness.act(admin_actions.resend, uid)
    waiting.join(30)
    assert not waiting.is_alive()


@pytest.mark.parametrize("takes_pages", [False, True])
def test_a_refused_rerun_that_is_resent_gives_version_2_alone(harness, uid, takes_pages):
    _, first = harness.delivered_pair(uid)
    harness.act(admin_actions.reanalyse, uid, rerun=True)
    harness.analyse()
    peer = ScriptedPeer(lambda d: STORED if takes_pages and d.SeriesDescription == WITHDRAWAL else REFUSED)
    for _ in range(2):
        assert send_all(harness, peer) == []
        harness.review()
    assert harness.report(uid).state == "parked"

    harness.act(admin_actions.resend, uid)
    sent = [*harness.review_and_send(), *harness.review_and_send()]
    assert descriptions(sent) == [f"{title} (Version 2, replaces 1)" for title in descriptions(first)]


@pytest.mark.parametrize("send_to", [(), ("pacs",)])
def test_a_rerun_is_explained_as_one_and_takes_the_next_number(make_harness, uid, send_to):
    harness = make_harness(send_to=send_to)
    harness.delivered_pair(uid)
    harness.act(admin_actions.reanalyse, uid, rerun=True)
    harness.analyse()
    report = harness.report(uid)
    assert report.results[-2].note == "An administrator asked for a new version from the same images."
    assert not any(words in event.message for event in report.events for words in ("changed", "not give"))
    assert report.results[-1].version == 2


def test_a_version_that_every_peer_refused_does_not_restart_the_numbering(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    harness.correct(pair, "SOFT")
    send_all(harness, ScriptedPeer(lambda dataset: REFUSED))
    harness.correct(pair, "UNFIT")
    assert descriptions(harness.review_and_send()) == [WITHDRAWAL]
    harness.correct(pair, "SHARP")
    assert [version for _, version, _ in harness.versions(uid)] == [1, None, 2]
