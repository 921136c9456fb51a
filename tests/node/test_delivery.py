import socket
import threading
from datetime import timedelta

import pytest
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian, SegmentationStorage

from node.delivery.batch import MAX_ERRORS
from node.ledger import admin_actions
from tests.node.tiny import make_pair
from tests.peers import LOOPBACK, Receiver, free_port, wait_for


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def bench(make_bench, port, uid):
    """With one result in the outbox."""
    bench = make_bench(pacs_port=port)
    bench.analyse(make_pair(uid))
    return bench


def uids(datasets):
    return [dataset.SOPInstanceUID for dataset in datasets]


def test_only_the_needed_classes_are_proposed_and_implicit_vr_will_do(bench, port, uid):
    with Receiver(port, syntaxes=[ImplicitVRLittleEndian]) as pacs:
        assert bench.delivery_worker.deliver_next()

    (proposed,) = pacs.proposed
    assert sorted(c.abstract_syntax for c in proposed) == sorted({d.SOPClassUID for d in pacs.stored})
    assert proposed[0].transfer_syntax == [ExplicitVRLittleEndian, ImplicitVRLittleEndian]
    assert {str(dataset.PatientName) for dataset in pacs.stored} == {"Müller^Zoë"}
    assert bench.report(uid).state == "done"


def test_a_pacs_that_is_down_and_then_full_gets_the_same_objects_after_a_pause(bench, port, uid):
    assert not bench.delivery_worker.deliver_next()
    assert bench.report(uid).reason == f"PACS at {LOOPBACK}:{port} does not answer."

    with Receiver(port, answer=lambda dataset: 0xA700) as pacs:
        bench.delivery_worker.deliver_next()
        refused = uids(pacs.received)
        assert bench.due() == []
        bench.now += timedelta(seconds=1)
        pacs.answer = lambda dataset: 0
        bench.delivery_worker.deliver_next()

    assert uids(pacs.stored) == refused != []
    assert bench.report(uid).state == "done"


def test_a_warning_counts_as_stored(bench, port, uid):
    warnings = iter([0xB000, 0xB006, 0xB007])
    with Receiver(port, answer=lambda dataset: next(warnings, 0)):
        bench.delivery_worker.deliver_next()
    report = bench.report(uid)
    assert report.state == "done"
    assert any("0xB006" in event.message for event in report.events)


def test_a_refused_class_is_parked_by_name_while_the_rest_is_sent(bench, port, uid):
    def resend(ledger):
        return admin_actions.resend(ledger, ledger.find_study(uid), "admin")

    total = len(bench.due())
    with Receiver(port, refuse=[SegmentationStorage]) as pacs:
        bench.delivery_worker.deliver_next()
        assert bench.do(resend) == 1
        bench.delivery_worker.deliver_next()  # now it refuses all that is proposed
    assert len(pacs.stored) == total - 1
    report = bench.report(uid)
    assert (report.state, report.reason) == ("parked", "pacs: The peer does not accept Segmentation Storage.")

    bench.do(resend)
    with Receiver(port) as mended:
        bench.delivery_worker.deliver_next()
    assert [dataset.Modality for dataset in mended.stored] == ["SEG"]


def test_an_object_that_keeps_failing_is_parked_in_the_end(bench, port, uid):
    with Receiver(port, answer=lambda dataset: 0xC000 if dataset.Modality == "SR" else 0) as pacs:
        while bench.delivery_worker.deliver_next():
            bench.now += timedelta(minutes=1)
    assert sum(dataset.Modality == "SR" for dataset in pacs.received) == MAX_ERRORS
    assert bench.report(uid).state == "parked"


def test_a_silent_pacs_times_out_and_the_object_is_kept(make_bench, bench, port, uid):
    impatient, given_up = make_bench(pacs_port=port, limits={"send_seconds": 0.5}), threading.Event()
    with socket.create_server((LOOPBACK, port)):
        assert not impatient.delivery_worker.deliver_next()
    with Receiver(port, answer=lambda dataset: given_up.wait(30) and 0):
        impatient.delivery_worker.deliver_next()
        given_up.set()
    assert bench.report(uid).state == "sending"
    assert all(delivery.state == "pending" for delivery in bench.report(uid).results[0].deliveries)


def test_a_delivery_worker_can_be_interrupted_while_it_waits_for_a_silent_pacs(bench, port):
    woken = threading.Event()
    with Receiver(port, answer=lambda dataset: woken.wait(100) and 0) as pacs:
        delivery_worker = threading.Thread(target=bench.delivery_worker.deliver_next)
        delivery_worker.start()
        wait_for(lambda: pacs.received)
        bench.delivery_worker.interrupt()
        delivery_worker.join(30)
        woken.set()
        assert not delivery_worker.is_alive()
        assert len(pacs.received) == 1
