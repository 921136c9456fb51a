import threading

import pytest
from pydicom import Dataset
from pynetdicom import AE, build_context, build_role, evt
from sqlalchemy import select

from node.delivery.worker import DeliveryWorker
from node.dimse.commitment import STORAGE_COMMITMENT, WELL_KNOWN_INSTANCE
from node.ledger import admin_actions, results
from node.ledger.commitments import MAX_RESENDS, REPORT_WAITS_SECONDS
from node.ledger.tables import ResultRow
from node.lifecycle import Reason
from node.service import Node
from tests.delivery.outboxes import STUDY, dimse, uids
from tests.intake.callers import listening
from tests.node import tiny
from tests.peers import LOOPBACK, Orthanc, Receiver, wait_for

NO_SUCH_OBJECT, CLASS_NOT_SUPPORTED = 0x0112, 0x0122


def report_on(request, missing=(), reason=NO_SUCH_OBJECT):
    report = Dataset()
    report.TransactionUID, report.ReferencedSOPSequence, report.FailedSOPSequence = (
        request.TransactionUID,
        [],
        [],
    )
    for asked in request.ReferencedSOPSequence:
        item = Dataset()
        item.update(asked)
        if item.ReferencedSOPInstanceUID in missing:
            item.FailureReason = reason
        (report.FailedSOPSequence if "FailureReason" in item else report.ReferencedSOPSequence).append(item)
    return report


class Archive(Receiver):
    """Takes requests for commitment, and with `reports_at_once` reports on the same association."""

    def __init__(self, *, reports_at_once=False):
        super().__init__()
        self.requests, self.statuses, self._reports_at_once = [], [], reports_at_once
        self._ae.add_supported_context(STORAGE_COMMITMENT)

    def _note_proposal(self, event):
        event.assoc.bind(evt.EVT_N_ACTION, self._on_request)

    def _on_request(self, event):
        self.requests.append(event.action_information)
        if self._reports_at_once:
            threading.Thread(target=self._report, args=(event.assoc, self.requests[-1])).start()
        return 0, None

    def _report(self, association, request):
        status, _ = association.send_n_event_report(
            report_on(request), 1, STORAGE_COMMITMENT, WELL_KNOWN_INSTANCE
        )
        self.statuses.append(status.get("Status"))


@pytest.fixture
def archive():
    with Archive() as archive:
        yield archive


@pytest.fixture
def bench(owing, archive, monkeypatch):
    """Its result is stored, and commitment has been asked for once."""
    monkeypatch.setattr("node.delivery.commitment.REPORT_WAIT_SECONDS", 0)
    bench = owing(pacs=dimse(archive.port, commitment=True))
    assert bench.delivery_worker.deliver_next()
    assert bench.delivery_worker.commitment.ask_next()
    return bench


def tell(bench, report, ae_title="PACS", address=LOOPBACK):
    """Send a report to the node's listener. Return its status, or None if the node refuses to take one."""
    role = [build_role(STORAGE_COMMITMENT, scp_role=True)]
    with listening(bench) as port:
        association = AE(ae_title).associate(
            LOOPBACK,
            port,
            [build_context(STORAGE_COMMITMENT)],
            "PARENCHYMA",
            ext_neg=role,
            bind_address=(address, 0),
        )
        if not association.is_established:
            return None
        status, _ = association.send_n_event_report(report, 1, STORAGE_COMMITMENT, WELL_KNOWN_INSTANCE)
        association.release()
    return status.Status


@pytest.mark.slow
def test_orthanc_commits_on_a_new_association_and_gets_again_what_it_lost(owing, tmp_path, port):
    with Orthanc(tmp_path / "orthanc") as orthanc:
        orthanc.add_node(port)
        bench = owing(pacs=dimse(orthanc.dicom_port, ae_title="ORTHANC", commitment=True))
        assert bench.delivery_worker.deliver_next()
        orthanc.call("DELETE", f"/instances/{orthanc.call('GET', '/instances')[0]}")

        with Node(bench.edited(dicom={"port": port}), tiny.ANALYZERS):
            wait_for(lambda: bench.deliveries("commitment") == {"committed"})
        assert uids(map(orthanc.download, orthanc.call("GET", "/instances"))) == bench.objects()
    assert (
        "pacs: 1 object to be sent again. The peer did not commit to keeping the object (0x0112)."
        in bench.timeline()
    )


def test_a_report_on_the_same_association_is_taken_and_answered(owing, monkeypatch):
    monkeypatch.setattr("node.delivery.commitment.REPORT_WAIT_SECONDS", 60)
    with Archive(reports_at_once=True) as archive:
        bench = owing(pacs=dimse(archive.port, commitment=True))
        bench.delivery_worker.deliver_or_wait()
        assert wait_for(lambda: archive.statuses) == [0]
    assert bench.deliveries("commitment") == {"committed"}


def test_a_node_that_has_restarted_takes_the_report_and_commits_to_nothing_itself(bench, archive):
    with Node(bench.config, tiny.ANALYZERS) as node:
        as_provider = [build_role(STORAGE_COMMITMENT, scp_role=True)]
        association = AE("PACS").associate(
            LOOPBACK, node.port, [build_context(STORAGE_COMMITMENT)], "PARENCHYMA", ext_neg=as_provider
        )
        report = report_on(archive.requests[0])
        status, _ = association.send_n_event_report(report, 1, STORAGE_COMMITMENT, WELL_KNOWN_INSTANCE)
        association.release()
        assert (status.Status, bench.deliveries("commitment")) == (0, {"committed"})

        association = AE("PACS").associate(
            LOOPBACK, node.port, [build_context(STORAGE_COMMITMENT)], "PARENCHYMA"
        )
        if association.is_established:
            status, _ = association.send_n_action(
                archive.requests[0], 1, STORAGE_COMMITMENT, WELL_KNOWN_INSTANCE
            )
            association.release()
            assert status.get("Status") != 0


def test_what_stays_missing_is_sent_a_few_times_and_then_parked(bench, archive):
    lost, *_ = bench.objects()
    for _ in range(MAX_RESENDS + 1):
        assert tell(bench, report_on(archive.requests[-1], [lost])) == 0
        bench.pass_time(minutes=1)
        bench.delivery_worker.deliver_next()
        bench.delivery_worker.commitment.ask_next()
    assert uids(archive.stored) == [lost] * MAX_RESENDS + bench.objects()
    report = bench.report(STUDY)
    assert (report.state, report.reason) == (
        "parked",
        "pacs: The peer did not commit to keeping the object (0x0112).",
    )

    assert bench.do(lambda ledger: admin_actions.resend(ledger, ledger.find_study(STUDY), "admin")) == 1
    bench.delivery_worker.deliver_next()
    bench.delivery_worker.commitment.ask_next()
    tell(bench, report_on(archive.requests[-1]))
    assert bench.deliveries("commitment") == {"committed"}


def test_a_report_that_never_comes_is_asked_for_again_and_a_very_late_one_still_counts(bench, archive):
    for seconds in REPORT_WAITS_SECONDS:
        bench.pass_time(seconds=seconds - 1)
        assert not bench.delivery_worker.commitment.ask_next()
        assert bench.deliveries("commitment") == {"awaited"}
        bench.pass_time(seconds=1)
        assert DeliveryWorker("pacs", bench.site).commitment.ask_next()  # it remembers nothing itself
    assert len({request.TransactionUID for request in archive.requests}) == len(REPORT_WAITS_SECONDS)
    assert (bench.deliveries("state"), bench.deliveries("commitment")) == ({"sent"}, {"unconfirmed"})
    assert "No report came after 5 requests" in bench.timeline()

    tell(bench, report_on(archive.requests[0]))
    assert bench.deliveries("commitment") == {"committed"}


def test_a_stale_failure_another_callers_report_and_a_malformed_report_change_nothing(bench, archive):
    bench.pass_time(minutes=1)
    bench.delivery_worker.commitment.ask_next()
    stale, latest = archive.requests
    tell(bench, report_on(stale, bench.objects()))
    others = {"scanner": dimse(1, ae_title="SCANNER"), "namesake": dimse(1, host="127.0.0.2")}
    bench.reload(peers={"pacs": dimse(archive.port, commitment=True), **others})
    assert tell(bench, report_on(latest), ae_title="SCANNER") is None
    assert tell(bench, report_on(latest), address="127.0.0.2") is None
    del (malformed := report_on(latest)).TransactionUID
    assert tell(bench, malformed) == 0x0115
    assert (bench.deliveries("state"), bench.deliveries("commitment")) == ({"sent"}, {"awaited"})


def test_a_result_that_is_no_longer_valid_is_not_sent_again(bench, archive):
    bench.do(
        lambda ledger: results.invalidate(ledger, ledger.scalar(select(ResultRow)), Reason.PATIENT_CHANGED)
    )
    tell(bench, report_on(archive.requests[0], bench.objects()))
    assert (bench.deliveries("state"), bench.deliveries("commitment")) == ({"sent"}, {"unconfirmed"})


def test_a_class_that_the_archive_commits_to_none_of_is_not_sent_again(bench, archive):
    tell(bench, report_on(archive.requests[0], bench.objects()[:1], CLASS_NOT_SUPPORTED))
    assert (bench.deliveries("state"), bench.deliveries("commitment")) == (
        {"sent"},
        {"committed", "unconfirmed"},
    )


def test_the_wait_outlasts_an_outage_and_ends_once_the_config_stops_asking(bench, port):
    bench.reload(peers={"pacs": dimse(port, commitment=True)})
    for _ in REPORT_WAITS_SECONDS:
        bench.pass_time(days=1)
        assert not bench.delivery_worker.commitment.ask_next()
    assert bench.deliveries("commitment") == {"awaited"}

    bench.reload(peers={"pacs": dimse(port)})
    bench.pass_time(minutes=1)
    bench.delivery_worker.commitment.ask_next()
    assert bench.deliveries("commitment") == {"unconfirmed"}


@pytest.mark.parametrize(("is_asked", "commitment"), [(True, "unconfirmed"), (False, None)])
def test_nothing_is_awaited_of_a_peer_that_is_not_asked_or_does_not_offer_it(owing, is_asked, commitment):
    with Receiver() as pacs:
        bench = owing(pacs=dimse(pacs.port, commitment=is_asked))
        bench.delivery_worker.deliver_or_wait()
    assert (bench.report(STUDY).state, bench.deliveries("commitment")) == ("done", {commitment})
