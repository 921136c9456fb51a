import socket
from contextlib import ExitStack

import pytest
from pydicom.uid import SegmentationStorage
from pynetdicom import AE
from pynetdicom.sop_class import Verification
from sqlalchemy import delete, event, select, update

from node.config.peers import DimsePeer
from node.delivery.probe import probe
from node.dimse.client import DimseClient
from node.ledger import outbox
from node.ledger.tables import DeliveryRow, ObjectRow, StudyRow
from node.service import Node
from tests.delivery.outboxes import STUDY, dimse, uids
from tests.node import tiny
from tests.peers import LOOPBACK, Receiver, free_port, wait_for


@pytest.mark.slow
def test_a_dead_and_a_silent_destination_delay_no_other_and_catch_up(owing):
    dead_port = free_port()
    with Receiver() as pacs, socket.create_server((LOOPBACK, 0)) as silent:
        silent_port = silent.getsockname()[1]
        bench = owing(dead=dimse(dead_port), silent=dimse(silent_port), pacs=dimse(pacs.port))
        with Node(bench.config, tiny.ANALYZERS) as node, ExitStack() as mended:
            wait_for(
                lambda: bench.deliveries("state") == {"sent"} and None not in bench.deliveries("note", "dead")
            )
            assert uids(pacs.stored) == bench.objects()
            assert bench.deliveries("state", "silent") == bench.deliveries("state", "dead") == {"pending"}

            silent.close()
            late = [mended.enter_context(Receiver(port)) for port in (dead_port, silent_port)]
            assert node.wait(STUDY, 120).state == "done"
    assert [uids(one.stored) for one in late] == [bench.objects()] * 2


@pytest.mark.slow
def test_a_running_node_follows_a_peer_that_is_removed_and_comes_back_elsewhere(owing, port):
    bench = owing(pacs=dimse(port))
    with Receiver() as moved, Node(bench.config, tiny.ANALYZERS) as node:
        node.reload(bench.edited(peers={"other": dimse(port)}, send_to=[]))
        wait_for(lambda: "pacs is no longer a destination" in (node.report(STUDY).reason or ""))
        node.reload(bench.edited(peers={"pacs": dimse(moved.port)}, send_to=["pacs"]))
        assert node.wait(STUDY, 60).state == "done"
    assert uids(moved.stored) == bench.objects()


def test_what_is_owed_to_a_peer_that_was_removed_between_runs_says_why_it_waits(owing, port):
    bench = owing(pacs=dimse(port))
    with Node(bench.edited(peers={"other": dimse(port)}, send_to=[]), tiny.ANALYZERS) as node:
        wait_for(lambda: node.report(STUDY).reason)
    assert bench.timeline().count("pacs is no longer a destination") == 1


def test_a_former_destination_gets_only_what_takes_a_result_back(owing):
    with Receiver() as pacs:
        bench = owing(pacs=dimse(pacs.port))
        bench.do(
            lambda ledger: ledger.execute(update(ObjectRow).filter_by(kind="sr").values(kind="rejection"))
        )
        bench.reload(send_to=[])
        assert bench.delivery_worker.deliver_next()
        assert not bench.delivery_worker.deliver_next()
    assert [dataset.Modality for dataset in pacs.received] == ["SR"]
    assert "no longer a destination" in bench.report(STUDY).reason


def test_a_rejected_association_is_noted_with_the_peers_reason(owing):
    with Receiver() as pacs:
        pacs._ae.require_calling_aet = ["OTHER"]
        bench = owing(pacs=dimse(pacs.port))
        assert not bench.delivery_worker.deliver_next()
    assert bench.report(STUDY).state == "stalled"
    assert "rejected PARENCHYMA: Calling AE title not recognised." in bench.report(STUDY).reason


def test_a_reload_stops_a_result_that_is_under_way(owing):
    with Receiver(answer=lambda dataset: bench.reload(send_to=[]) or 0) as pacs:
        bench = owing(pacs=dimse(pacs.port))
        bench.delivery_worker.deliver_next()
    assert (len(pacs.stored), bench.deliveries("state")) == (1, {"sent", "pending"})


def test_a_kind_that_a_peer_has_stopped_taking_is_no_longer_owed(owing):
    with Receiver(refuse=[SegmentationStorage]) as pacs:
        bench = owing(pacs=dimse(pacs.port))
        accepts = probe(bench.config, bench.config.peers["pacs"]).accepts
        bench.reload(peers={"pacs": dimse(pacs.port, objects=["sr", "capture"])})
        bench.delivery_worker.deliver_next()
    assert [name for name, is_accepted in accepts.items() if not is_accepted] == ["Segmentation Storage"]
    assert {dataset.Modality for dataset in pacs.stored} == {"SR", "OT"}
    assert bench.report(STUDY).state == "done"


def test_each_object_is_offered_before_it_leaves_with_one_commit(owing):
    def offered():
        with bench.ledger.read() as ledger:
            known = (
                select(ObjectRow.sop_instance_uid)
                .join(DeliveryRow)
                .where(DeliveryRow.offered_at.is_not(None))
            )
            return sorted(ledger.scalars(known))

    commits, in_step = [], []
    with Receiver(answer=lambda dataset: in_step.append(offered() == uids(pacs.received)) or 0) as pacs:
        bench = owing(pacs=dimse(pacs.port))
        event.listen(bench.ledger.database.writer, "commit", commits.append)
        bench.delivery_worker.deliver_next()
    assert in_step == [True] * len(bench.objects())
    assert len(commits) == len(bench.objects()) + 2


def test_an_object_that_was_refused_does_not_count_as_offered(owing):
    with Receiver(answer=lambda dataset: 0xA700) as pacs:
        bench = owing(pacs=dimse(pacs.port))
        bench.delivery_worker.deliver_next()
    assert (uids(pacs.received), bench.deliveries("offered_at")) == (bench.objects(), {None})


def test_an_answer_about_a_deleted_study_is_not_recorded_for_the_next_one(owing, port):
    bench = owing(pacs=dimse(port))
    items = bench.due()
    bench.do(lambda ledger: ledger.execute(delete(StudyRow)))
    bench.analyse(tiny.make_pair("2.25.2"))
    assert bench.due()[0].delivery_id == items[0].delivery_id

    assert not bench.do(outbox.offer, items[0])
    bench.do(outbox.mark_sent, items[0])
    bench.do(outbox.park, items[1], "refused")
    bench.do(outbox.hold_back, items)
    bench.do(outbox.postpone, items, "down")
    assert (bench.deliveries("state"), bench.deliveries("note")) == ({"pending"}, {None})


def test_an_answer_that_comes_while_the_reactor_polls_still_reaches_the_sender():
    """On a busy machine, pynetdicom's reactor can poll once more after a sender has seen it pause."""
    provider = AE("PACS")
    provider.add_supported_context(Verification)
    server = provider.start_server((LOOPBACK, 0), block=False)
    peer = DimsePeer(**dimse(server.server_address[1]))
    try:
        with DimseClient("NODE", peer, 5).connected([Verification]) as association:
            send = association.dimse.send_msg

            def send_and_poll_as_the_reactor_does(*message):
                send(*message)
                wait_for(lambda: not association.dimse.msg_queue.empty())
                association.dimse.get_msg(block=False)

            association.dimse.send_msg = send_and_poll_as_the_reactor_does
            assert association.send_c_echo().get("Status") == 0
    finally:
        provider.shutdown()
