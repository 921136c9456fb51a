import logging
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from pydicom.uid import generate_uid
from sqlalchemy import event, select, update

from node import retention
from node.config.values import MB
from node.errors import NoSpaceError
from node.ledger import admin_actions, jobs, outbox, removal, reports
from node.ledger.tables import AuditRow, DeliveryRow, FetchRow, InstanceRow, ObjectRow, StudyRow
from node.lifecycle import CommitmentState, FetchState
from node.retention import RetentionWorker, describe_retention, purge
from tests.node import tiny


def files(bench):
    root = bench.config.data_dir
    return {str(path.relative_to(root)) for path in root.glob("[ir]*/**/*") if path.is_file()}


def recorded(bench):
    with bench.ledger.read() as ledger:
        objects = ledger.scalars(select(ObjectRow.path).where(~ObjectRow.is_purged))
        return {*objects, *ledger.scalars(select(InstanceRow.path))}


def purged(bench):
    with bench.ledger.read() as ledger:
        return set(ledger.scalars(select(StudyRow.uid).where(StudyRow.purged_at.is_not(None))))


def finish(bench, uid):
    images = tiny.make_pair(uid)
    bench.analyse(images)
    bench.deliver()
    return images


def ignored_studies(bench, count):
    """Return the UIDs of studies of 1 MB each, a day apart, the last a day old."""
    uids = [generate_uid() for _ in range(count)]
    for uid in uids:
        bench.receive(tiny.make_series(uid, slices=1, size=724, PixelData=bytes(MB)))
        bench.do(lambda ledger, uid=uid: jobs.cancel(ledger, ledger.find_study(uid)))
        bench.now += timedelta(days=1)
    return uids


def forward_mr(bench, count):
    """Return the UIDs of studies of 1 MB each that no analyzer takes."""
    uids = [generate_uid() for _ in range(count)]
    for uid in uids:
        bench.receive([tiny.dose_screen(uid, size=724, PixelData=bytes(MB), Modality="MR")])
        bench.now += timedelta(seconds=1)
    return uids


def stored_images(bench, uids):
    return [sum(series.images for series in bench.report(uid).series) for uid in uids]


def leave_free(bench, megabytes):
    """Put the data directory on a disk that now has this much free."""

    def used():
        return sum((bench.config.data_dir / name).stat().st_size for name in files(bench))

    size = megabytes * MB + used()
    bench.site.data.free_bytes = lambda: int(size - used())


def free_studies(bench, **later):
    bench.now += timedelta(**later)
    return RetentionWorker(bench.site).free_studies()


def test_by_default_nothing_is_freed_while_there_is_room(bench, uid):
    finish(bench, uid)
    leave_free(bench, 4097)
    assert free_studies(bench, days=3650) == 0
    assert describe_retention(bench.config).endswith("studies when less than 4096 MB of disk is free.")


def test_age_frees_files_and_folders_and_keeps_the_history(make_bench, uid):
    bench = make_bench(retention={"days": 30})
    finish(bench, uid)
    assert free_studies(bench, days=29.9) == 0
    assert files(bench) == recorded(bench) != set()

    assert free_studies(bench, days=0.1) == 1

    assert list(bench.config.data_dir.glob("[ir]*/*")) == []
    assert recorded(bench) == set()
    report = bench.report(uid)
    assert (report.state, report.patient_ids) == ("done", (tiny.PATIENT["PatientID"],))
    assert report.results[0].measurements
    assert "retention.days (30)" in report.events[-1].message
    assert (
        bench.do(lambda ledger: ledger.scalar(select(AuditRow.study_uid).filter_by(action="purged"))) == uid
    )
    assert free_studies(bench, days=100) == 0


def test_the_folder_that_intake_is_writing_in_stays(bench, uid):
    bench.receive([tiny.dose_screen(uid)])
    (file,) = bench.stored_files()
    assert purge(bench.site, uid)
    retention.remove_empty_folders(bench.config.data_dir, bench.now)
    assert list(file.parent.iterdir()) == []


def _analysed(bench, uid):
    bench.analyse(tiny.make_pair(uid))


def _queued(bench, uid):
    bench.receive(tiny.make_pair(uid))
    bench.do(jobs.requeue_uncounted, bench.claim(), "Stopped.")


def _running(bench, uid):
    bench.receive(tiny.make_pair(uid))
    bench.claim()


def _failed(bench, uid):
    bench.receive(tiny.make_pair(uid))
    bench.do(jobs.fail, bench.claim(), "It crashed.", 1)


def _parked(bench, uid):
    _analysed(bench, uid)
    bench.do(outbox.park, bench.due()[0], "Refused.")
    bench.deliver()


def _blocked(bench, uid):
    bench.receive(tiny.make_series(uid) + tiny.make_series(uid, 3, PatientID="OTHER"))


def _flagged(bench, uid):
    bench.receive(tiny.changed(finish(bench, uid), StudyInstanceUID=generate_uid()))


def _retracted(bench, uid):
    finish(bench, uid)
    bench.do(lambda ledger: admin_actions.retract(ledger, reports.find(ledger, uid), "admin"))


def _uncommitted(bench, uid):
    finish(bench, uid)
    bench.do(lambda ledger: ledger.execute(update(DeliveryRow).values(commitment=CommitmentState.AWAITED)))


def _being_fetched(bench, uid):
    finish(bench, uid)
    fetch = {"peer": "pacs", "send": True, "is_begun": True, "state": FetchState.RETRIEVING}
    bench.do(lambda ledger: ledger.add(FetchRow(study_uid=uid, due_at=bench.now, **fetch)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("leave", "settings"),
    [
        pytest.param(lambda bench, uid: bench.receive(tiny.make_pair(uid)), {}, id="settling"),
        pytest.param(_queued, {}, id="queued"),
        pytest.param(_running, {}, id="running"),
        pytest.param(_analysed, {}, id="pending"),
        pytest.param(_analysed, {"delivery": "hold"}, id="held"),
        pytest.param(_parked, {}, id="parked"),
        pytest.param(_blocked, {}, id="blocked"),
        pytest.param(_failed, {}, id="worker failed"),
        pytest.param(
            lambda bench, uid: bench.analyse(tiny.make_pair(uid, SeriesDescription="raise")), {}, id="failed"
        ),
        pytest.param(_flagged, {}, id="awaiting withdrawal"),
        pytest.param(_retracted, {}, id="awaiting its rejection note"),
        pytest.param(_uncommitted, {}, id="awaiting commitment"),
        pytest.param(_being_fetched, {}, id="being fetched"),
        pytest.param(_analysed, {"send_to": []}, id="only copy"),
    ],
)
def test_neither_age_nor_a_full_disk_frees_a_study_with_anything_outstanding(
    make_bench, uid, leave, settings
):
    bench = make_bench(retention={"days": 1, "headroom_mb": 1}, **settings)
    leave(bench, uid)
    before, finished = files(bench), generate_uid()
    bench.receive([tiny.dose_screen(finished)])
    bench.site.data.free_bytes = lambda: MB - 1

    free_studies(bench, days=3650)

    assert purged(bench) == {finished}
    assert not purge(bench.site, uid)
    assert files(bench) == before


def test_a_failure_that_a_retry_fixed_no_longer_keeps_the_study(bench, uid):
    _failed(bench, uid)
    bench.do(lambda ledger: admin_actions.reanalyse(ledger, reports.find(ledger, uid), "admin", rerun=False))
    bench.analyse()
    bench.deliver()
    assert purge(bench.site, uid)


def test_only_copies_go_where_the_config_says_so(make_bench, uid):
    bench = make_bench(send_to=[], retention={"days": 1, "only_copies": True})
    _analysed(bench, uid)
    assert free_studies(bench, days=1) == 1


def test_a_held_back_score_keeps_its_study_for_a_week_and_then_goes_with_notice(make_bench, uid):
    bench = make_bench(analyzers=[tiny.TinyScoreAlone()], retention={"days": 1})
    _analysed(bench, uid)
    assert free_studies(bench, days=6.9) == 0

    assert free_studies(bench, days=0.1) == 1

    report = bench.report(uid)
    assert any("score of trial was never released" in event.message for event in report.events)
    assert (report.results[0].scores[0]["score"], report.results[0].held_back) == (0.625, ())
    assert files(bench) == set()


def test_a_study_stays_while_it_is_read_or_may_still_be_arriving(make_bench, uid):
    bench = make_bench(retention={"days": 0}, max_wait_seconds=600)
    bench.receive([tiny.dose_screen(uid)])
    assert free_studies(bench, seconds=599) == 0
    bench.do(lambda ledger: ledger.audit("viewer", "read", uid))
    assert free_studies(bench, minutes=59) == 0
    assert free_studies(bench, minutes=1) == 1


def test_an_image_that_arrives_after_the_choice_saves_its_study(bench, uid):
    bench.receive([tiny.dose_screen(uid)])
    chosen_at = bench.now
    bench.now += timedelta(seconds=1)
    bench.receive([tiny.dose_screen(uid)])
    assert not purge(bench.site, uid, received_by=chosen_at)


def test_a_study_is_not_freed_in_the_middle_of_its_resend(make_bench, uid):
    bench = make_bench(retention={"days": 1})
    images = finish(bench, uid)
    bench.now += timedelta(days=2)
    bench.receive(images[:1])
    assert free_studies(bench) == 0


def test_space_is_freed_before_the_reserve_oldest_first_and_no_more_than_is_needed(make_bench):
    bench = make_bench(limits={"reserve_mb": 10}, retention={"headroom_mb": 10})
    uids = ignored_studies(bench, 5)
    leave_free(bench, 18.5)
    assert (free_studies(bench), free_studies(bench)) == (2, 0)
    assert purged(bench) == set(uids[:2])


def test_a_disk_too_small_for_the_headroom_gives_up_only_what_clears_the_reserve(make_bench):
    bench = make_bench(limits={"reserve_mb": 10}, retention={"headroom_mb": 20})
    uids = ignored_studies(bench, 5)
    leave_free(bench, 11.5)
    assert (free_studies(bench), free_studies(bench)) == (1, 0)
    assert purged(bench) == set(uids[:1])


def test_a_disk_that_something_else_filled_costs_no_study_and_is_reported_once(make_bench, caplog):
    bench = make_bench(limits={"reserve_mb": 10})
    ignored_studies(bench, 5)
    leave_free(bench, 1)
    worker = RetentionWorker(bench.site)
    with caplog.at_level(logging.WARNING):
        assert (worker.free_studies(), worker.free_studies()) == (0, 0)
    assert caplog.text.count("would not help") == 1


def test_the_last_day_is_kept_even_if_something_else_keeps_filling_the_disk(make_bench):
    bench = make_bench(retention={"headroom_mb": 1})
    *older, last = ignored_studies(bench, 3)
    bench.now -= timedelta(minutes=1)
    for _ in range(4):
        leave_free(bench, 0.5)
        free_studies(bench)
    assert purged(bench) == set(older)
    assert bench.report(last).series[0].images == 1


def test_forwarded_mr_that_fills_the_disk_is_freed_so_that_a_chest_is_accepted(make_bench, uid):
    bench = make_bench(limits={"reserve_mb": 10}, retention={"headroom_mb": 15})
    forwarded = forward_mr(bench, 4)
    leave_free(bench, 10)
    with pytest.raises(NoSpaceError):
        bench.receive(tiny.make_pair(uid))
    assert free_studies(bench) == 0  # they may still be arriving

    assert free_studies(bench, seconds=30) == 2
    assert stored_images(bench, forwarded) == [0, 0, 1, 1]
    assert files(bench) == recorded(bench)
    finish(bench, uid)
    assert bench.report(uid).state == "done"


def test_objects_that_nothing_analyses_are_freed_before_older_chest_images(make_bench):
    bench = make_bench(limits={"reserve_mb": 10}, retention={"headroom_mb": 10})
    chests, forwarded = ignored_studies(bench, 2), forward_mr(bench, 2)
    leave_free(bench, 18.5)
    assert (free_studies(bench, days=1), free_studies(bench)) == (2, 0)
    assert stored_images(bench, chests + forwarded) == [1, 1, 0, 0]


def test_a_waiting_job_keeps_the_objects_that_it_will_be_given(make_bench, uid):
    bench = make_bench(limits={"reserve_mb": 10})
    bench.receive([*tiny.make_pair(uid), tiny.dose_screen(uid)])
    assignment = bench.claim()
    leave_free(bench, 1)
    assert free_studies(bench) == 0
    bench.finish(assignment)
    assert free_studies(bench) == 1
    assert [series.images for series in bench.report(uid).series] == [tiny.SLICES, tiny.SLICES, 0]
    assert bench.deliver()


def test_no_headroom_frees_nothing_for_space(make_bench):
    bench = make_bench(limits={"reserve_mb": 10}, retention={"headroom_mb": 0})
    ignored_studies(bench, 2)
    leave_free(bench, 9.5)
    assert free_studies(bench) == 0


@pytest.mark.slow
@pytest.mark.parametrize("dies_in", [(removal, "purge"), (Path, "unlink"), (removal, "forget_discards")])
def test_a_crash_at_any_step_leaves_no_row_without_its_file_and_then_no_orphan(bench, uid, dies_in):
    finish(bench, uid)
    step = getattr(*dies_in)

    def die_after(*arguments, **options):
        step(*arguments, **options)
        raise SystemExit

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*dies_in, die_after)
        with pytest.raises(SystemExit):
            purge(bench.site, uid)
    assert recorded(bench) <= files(bench)

    free_studies(bench)
    assert recorded(bench) == files(bench)
    assert bool(files(bench)) == (dies_in[1] == "purge")


def test_the_search_skips_freed_studies_and_reads_no_table_whole(make_bench, uid):
    bench = make_bench(retention={"days": 1})
    finish(bench, uid)
    statements = []
    with bench.ledger.read() as ledger:
        event.listen(ledger.get_bind(), "before_cursor_execute", lambda *call: statements.append(call[2:4]))
    assert free_studies(bench, days=1) == 1

    with closing(sqlite3.connect(bench.ledger.path)) as ledger:
        queries = [(sql, values) for sql, values in statements if not sql.startswith(("BEGIN", "INSERT"))]
        plans = [
            row[3] for sql, values in queries for row in ledger.execute(f"EXPLAIN QUERY PLAN {sql}", values)
        ]
    assert any("purged_at=? AND last_received_at<?" in plan for plan in plans)
    assert {plan for plan in plans if "SCAN" in plan} == {"SCAN discards"}
    assert not [plan for plan in plans if "(state=?" in plan or "(commitment=?" in plan]
