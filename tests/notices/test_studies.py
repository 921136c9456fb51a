"""`parenchyma studies list`, `show`, `retry` and `release`, and what may be shown to others."""

import re
from datetime import timedelta

import pytest
from pydicom.uid import generate_uid
from sqlalchemy import insert, select

from node.ledger import admin_actions, reports, results
from node.ledger.tables import AuditRow, ObjectRow, ResultRow, StudyRow
from node.lifecycle import StudyState
from node.retention import purge
from tests.node.tiny import dose_screen, make_pair, make_series
from tests.notices.harness import with_directive


def listed(harness, *options):
    return re.findall(r"^\S+ \S+ +(\w+)", harness.studies("list", *options).output, re.MULTILINE)


def audited(harness):
    with harness.ledger.read() as ledger:
        return list(
            ledger.scalars(select(AuditRow.action).where(AuditRow.action != "sent").order_by(AuditRow.id))
        )


@pytest.mark.slow
def test_the_list_filters_by_state_whether_or_not_the_node_has_caught_up(harness):
    held, failed = generate_uid(), generate_uid()
    harness.delivered_pair(generate_uid())
    harness.analyse(make_series(held), delivery="hold")
    harness.analyse(with_directive(make_series(failed), "BUG"))
    harness.receive([dose_screen(generate_uid())])

    for _ in range(2):
        assert listed(harness, "--attention") == ["failed", "held"]
        assert listed(harness, "--state", "done", "--state", "ignored") == ["ignored", "done"]
        assert listed(harness, "--attention", "--limit", 1) == ["failed"]
        harness.review()
    harness.studies("release", held)
    assert listed(harness, "--state", "sending") == ["sending"]
    for options in (("--state", "held"), ("--state", "sending", "--patient", "nobody")):
        assert harness.studies("list", *options).output == "No study matches.\n"


@pytest.mark.parametrize("wanted", [(), [StudyState.FAILED], [StudyState.DONE, StudyState.IGNORED]])
def test_a_list_takes_no_more_steps_in_a_larger_ledger(harness, wanted):
    def add(ledger, count):
        blank = dict.fromkeys(("accession_number", "date", "time", "description"), "")
        times = [harness.now - timedelta(seconds=age) for age in range(count)]
        rows = [{"uid": generate_uid(), "first_received_at": at, "last_received_at": at} for at in times]
        ledger.execute(insert(StudyRow), [row | blank | {"state": "ignored"} for row in rows])

    def steps(ledger):
        counted, sqlite = [], ledger.connection().connection.driver_connection
        sqlite.set_progress_handler(lambda: counted.append(1), 10)
        reports.latest(ledger, 5, None, wanted)
        sqlite.set_progress_handler(None, 0)
        return len(counted)

    harness.do(add, 20)
    few = harness.do(steps)
    harness.do(add, 2000)
    assert harness.do(steps) <= 2 * few + 10


def test_show_names_the_rule_the_series_it_excluded_the_notices_and_the_purge(make_harness, uid):
    harness = make_harness(rules=[{"name": "chest", "exclude": {"SeriesDescription": "Bone"}}])
    pair = make_pair(uid)
    harness.analyse([*make_series(uid, 1, SeriesDescription="Bone"), *pair])
    harness.review_and_send()
    harness.studies("retract", uid)
    harness.review_and_send()
    assert purge(harness.site, uid)

    shown = harness.studies("show", uid).output
    assert re.search(r"1 +CT +Bone .* passed over: .*SeriesDescription", shown)
    assert re.search(r"Rejection note of .*, for \d+ objects\n.*safety.\n +pacs: 1 sent", shown)
    assert all(text in shown for text in ("Rule: chest", "Purged", "Withdrawal page of"))
    assert "Files:" not in shown
    refused = harness.studies("retry", uid, "--rerun")
    assert (refused.exit_code, "Send the study again" in refused.output) == (1, True)
    assert audited(harness) == ["retracted", "purged"]


@pytest.mark.slow
def test_a_study_that_no_rule_took_says_why_and_is_analysed_on_retry_once_they_are_corrected(
    make_harness, uid
):
    harness = make_harness(rules=[{"name": "knees", "match": {"BodyPartExamined": "KNEE"}}])
    harness.receive(make_pair(uid))
    assert re.search(
        r"ignored. No rule takes it(.|\n)*passed over: .*BodyPartExamined",
        harness.studies("show", uid).output,
    )

    harness = make_harness(rules=[{"name": "all"}])
    assert harness.studies("retry", uid).exit_code == 0
    harness.analyse()
    assert harness.review_and_send()
    assert harness.studies("retry", uid).exit_code == 1
    assert audited(harness) == ["retried"]


@pytest.mark.slow
def test_release_takes_several_studies_or_all_and_a_mistyped_name_releases_none(make_harness):
    harness, uids = make_harness(delivery="hold"), [generate_uid() for _ in range(4)]
    for uid in uids:
        harness.analyse(make_series(uid))

    assert harness.studies("release").exit_code == harness.studies("release", "--all", uids[0]).exit_code == 2
    assert (harness.studies("release", uids[0], "1.2.3").exit_code, harness.review_and_send()) == (1, [])
    for arguments, released in ((uids[:2], uids[:2]), (["--all"], uids[2:])):
        assert "of 2 studies" in harness.studies("release", *arguments).output
        assert {dataset.StudyInstanceUID for dataset in harness.review_and_send()} == set(released)
    assert (
        harness.studies("release", "--all").exit_code
        == harness.studies("release", "--all", "--research").exit_code
        == 1
    )
    assert audited(harness) == ["released"] * 4


def test_an_object_may_be_shown_only_while_it_is_current_is_released_and_is_allowed(make_harness, uid):
    def shown():
        objects = (
            select(ObjectRow.task).join(ResultRow).join(StudyRow).where(results.may_be_shown(harness.config))
        )
        return harness.do(lambda ledger: set(ledger.scalars(objects)))

    harness = make_harness(send_to=[], delivery="hold")
    harness.analyse(make_pair(uid))
    assert (shown(), harness.report(uid).state) == (set(), "held")
    assert harness.studies("release", "--all").exit_code == 0
    assert shown() == {None, "other"}
    harness.reload(research_scores=("trial",))
    assert shown() == {None, "other", "tiny"}
    harness.receive(make_series(uid, 4))
    assert shown() == set()
    harness.analyse()
    assert shown()
    harness.act(admin_actions.retract, uid)
    assert shown() == set()
