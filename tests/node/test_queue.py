from datetime import timedelta

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from pydicom.uid import DigitalXRayImageStorageForPresentation, generate_uid
from sqlalchemy import text

from analyzers.cf_ild import CfIld
from node.assignments import JobOutcome
from node.errors import LeaseLostError, StartError
from node.ledger import jobs
from node.ledger.tables import SCHEMA
from tests.node.tiny import SLICES, TinyPair, dose_screen, make_pair, make_series


def test_the_migrations_build_the_schema_of_the_models(bench):
    with bench.ledger.read() as ledger:
        context = MigrationContext.configure(ledger.connection(), opts={"compare_type": True})
        assert compare_metadata(context, SCHEMA) == []


def test_a_ledger_from_a_newer_version_is_left_alone(bench):
    bench.do(lambda ledger: ledger.execute(text("UPDATE alembic_version SET version_num = '9999'")))
    with pytest.raises(StartError, match="newer version"):
        bench.ledger.upgrade()


def test_each_usable_image_restarts_the_quiet_timer_and_no_other_does(bench, uid):
    first, *rest = make_pair(uid)
    bench.receive(rest)
    assert bench.claim(29) is None
    bench.receive([first])
    assert bench.claim(29) is None
    bench.receive([dose_screen(uid), first])
    assert len(bench.claim(1).senders) == 2 * SLICES + 1


def test_a_lone_series_waits_ten_times_as_long(bench, uid):
    bench.receive(make_series(uid))
    assert bench.claim(299) is None
    assert bench.claim(1)


def test_a_trickle_of_images_is_analysed_after_the_longest_wait(make_bench, uid):
    bench = make_bench(max_wait_seconds=50)
    images = make_pair(uid)
    for image in images[:2]:
        bench.receive([image])
        assert bench.claim(20) is None
    bench.receive(images[2:])
    assert bench.claim(10)


def test_a_restart_restarts_the_timer_but_frees_settled_and_running_jobs_at_once(bench):
    running, queued, settling = (generate_uid() for _ in range(3))
    bench.receive(make_pair(running) + make_pair(queued))
    assert bench.claim(30, worker="local").study_uid == running
    bench.receive(make_pair(settling))
    bench.now += timedelta(seconds=45)

    bench.do(jobs.resume, bench.site.quiet_times)

    assert {bench.claim(0).study_uid, bench.claim(0).study_uid} == {running, queued}
    assert bench.claim(29) is None
    assert bench.claim(1).study_uid == settling


def test_a_study_that_no_analyzer_accepts_gets_no_job_and_a_reason(bench, uid):
    bench.receive([dose_screen(uid)])
    assert bench.claim() is None
    assert (bench.report(uid).state, bench.report(uid).reason) == (
        "ignored",
        "No analyzer takes images of this kind.",
    )


def test_a_radiograph_goes_before_older_cts_even_those_with_a_dose_screen(make_bench, uid):
    bench = make_bench(analyzers=[TinyPair(), CfIld()])
    for ct in (generate_uid(), generate_uid(), generate_uid()):
        bench.receive([*make_pair(ct), dose_screen(ct)])
    assert bench.claim(30)  # one is under way, and two are queued

    bench.receive([dose_screen(uid, SOPClassUID=DigitalXRayImageStorageForPresentation, Modality="DX")])
    assert bench.claim(30).study_uid == uid


def test_only_the_holder_of_a_lease_commits(bench, uid):
    bench.receive(make_pair(uid))
    first = bench.claim()
    second = bench.claim(jobs.LEASE_SECONDS)

    with pytest.raises(LeaseLostError):
        bench.do(jobs.commit, first, JobOutcome(reason="First."), bench.config)
    bench.do(jobs.commit, second, JobOutcome(reason="Second."), bench.config)
    assert bench.report(uid).reason == "Second."


def test_a_renewed_lease_keeps_the_job(bench, uid):
    bench.receive(make_pair(uid))
    assignment = bench.claim()
    for _ in range(3):
        assert bench.claim(jobs.LEASE_SECONDS - 1) is None
        bench.do(jobs.renew, assignment)


def test_a_job_whose_workers_vanish_fails_after_three_claims(bench, uid):
    bench.receive(make_pair(uid))
    assert [bool(bench.claim()) for _ in range(4)] == [True, True, True, False]
    assert bench.report(uid).state == "failed"


def test_a_job_that_is_requeued_for_a_stop_loses_no_attempt(bench, uid):
    bench.receive(make_pair(uid))
    for _ in range(5):
        bench.do(jobs.requeue_uncounted, bench.claim(), "Stopped.")
    assert bench.claim()
    assert bench.report(uid).events[-1].message.endswith("(attempt 1).")


def test_two_workers_never_analyse_one_study_at_once(bench, uid):
    bench.receive(make_pair(uid))
    first = bench.claim()
    bench.receive(make_series(uid, 4))
    assert bench.claim(30) is None

    bench.do(jobs.fail, first, "It crashed.", 3)

    assert len(bench.claim(0).senders) == 3 * SLICES
    assert bench.claim(0) is None
