import getpass

import pytest
from pydicom.uid import generate_uid
from sqlalchemy import select
from typer.testing import CliRunner

from node.delivery.notice_worker import NoticeWorker
from node.errors import LeaseLostError, UnknownStudyError
from node.ledger import admin_actions, jobs, outbox, reports
from node.ledger.tables import AuditRow, FetchRow
from node.lifecycle import FetchState
from parenchyma.cli import app
from tests.node import tiny


def delete(bench, *arguments, answer=None):
    arguments = ["studies", "delete", *arguments, "--config", str(bench.config_file)]
    return CliRunner().invoke(app, arguments, input=answer, catch_exceptions=False)


def every_byte(bench):
    return b"".join(path.read_bytes() for path in bench.config.data_dir.rglob("*") if path.is_file())


def audited(bench):
    deletions = select(AuditRow.actor, AuditRow.study_uid, AuditRow.detail).filter_by(action="deleted")
    return bench.do(lambda ledger: [tuple(row) for row in ledger.execute(deletions)])


def test_no_byte_of_the_patient_is_left_and_a_resend_does_as_the_command_says(bench, uid):
    other, images = generate_uid(), tiny.make_pair(uid, AccessionNumber="ACC-77", StudyDescription="Cough")
    bench.analyse(tiny.make_pair(other, PatientName="Other^One", PatientID="KEPT-1"))
    bench.analyse(images)
    bench.deliver()
    fetch = {"peer": "pacs", "send": False, "is_begun": True, "state": FetchState.RETRIEVED}
    bench.do(lambda ledger: ledger.add(FetchRow(study_uid=uid, due_at=bench.now, **fetch)))
    details = [word.encode() for word in ("Müller", "müller", "SECRET-4711", "ACC-77", "Cough")]
    assert all(word in every_byte(bench) for word in details)

    result = delete(bench, "ACC-77", answer="y\n")

    assert result.exit_code == 0
    assert f"{len(images)} images" in result.output
    assert "analysed as new, and they get a second set" in result.output
    assert [word for word in details if word in every_byte(bench)] == []
    assert audited(bench) == [(getpass.getuser(), uid, "")]
    assert len(bench.stored_files()) == len(images)
    assert bench.report(other).patient_ids == ("KEPT-1",)
    bench.analyse(images)
    assert {dataset.StudyInstanceUID for dataset in bench.deliver()} == {uid}


def test_without_a_yes_nothing_is_deleted(make_bench, uid):
    bench = make_bench(send_to=[])
    bench.analyse(tiny.make_pair(uid))
    for answer in ("n\n", "\n", ""):
        result = delete(bench, uid, answer=answer)
        assert result.exit_code == 1
        assert "this is their only copy" in result.output
    assert bench.stored_files()
    assert audited(bench) == []


def test_a_study_under_analysis_goes_only_by_force_and_its_worker_commits_nothing(bench, uid):
    bench.receive(tiny.make_pair(uid))
    assignment = bench.claim()
    refused = delete(bench, uid, "--yes")
    assert (refused.exit_code, "under way" in refused.stderr, "--force" in refused.stderr) == (1, True, True)
    assert bench.stored_files()

    assert delete(bench, uid, "--yes", "--force").exit_code == 0

    assert bench.stored_files() == []
    assert audited(bench)[0][2] == "Forced, though its analysis is waiting or under way."
    with pytest.raises(UnknownStudyError):
        bench.report(uid)
    bench.receive(tiny.make_pair(generate_uid()))
    assert bench.claim()
    with pytest.raises(LeaseLostError):
        bench.do(jobs.renew, assignment)


def test_an_object_in_flight_at_a_forced_deletion_is_not_taken_for_the_next_studys(bench, uid):
    bench.analyse(tiny.make_pair(uid))
    items = bench.due()
    assert bench.do(outbox.offer, items[0])
    assert delete(bench, uid, "--yes", "--force").exit_code == 0
    bench.analyse(tiny.make_pair(generate_uid()))

    bench.do(outbox.mark_sent, items[0])

    assert not bench.do(outbox.offer, items[1])
    assert len(bench.deliver()) == len(items)


def test_a_retracted_study_goes_only_once_its_destinations_have_been_told(bench, uid):
    bench.analyse(tiny.make_pair(uid))
    bench.deliver()
    bench.do(lambda ledger: admin_actions.retract(ledger, reports.find(ledger, uid), "admin"))
    assert "a notice has yet to be made" in delete(bench, uid, "--yes").stderr
    NoticeWorker(bench.site).review()
    assert "yet to be delivered" in delete(bench, uid, "--yes").stderr
    bench.deliver()

    assert delete(bench, uid, "--yes").exit_code == 0
    assert list(bench.config.data_dir.glob("**/*.dcm")) == []


def test_an_unknown_study_is_named_as_such(bench):
    result = delete(bench, "1.2.3", "--yes")
    assert (result.exit_code, "No study has that UID" in result.stderr) == (1, True)
