from datetime import timedelta

import pytest
from pydicom.uid import generate_uid
from sqlalchemy import update

from node.assignments import JobOutcome
from node.config.values import MB
from node.ledger import jobs, queues, reports
from node.ledger.tables import FetchRow, SeriesRow
from node.lifecycle import FetchState
from node.retention import purge
from node.workers.analysis import run_job
from node.workers.scheduler import Scheduler
from tests.faults.scripted import Scripted, ct, radiograph
from tests.node import tiny

LOCAL = jobs.LOCAL_WORKER


@pytest.fixture
def queue(make_bench):
    return make_bench(analyzers=[Scripted()])


def arrive(bench, make, *, back_fill=False):
    uid = generate_uid()
    if back_fill:
        fetch = {"peer": "pacs", "send": False, "is_begun": True, "state": FetchState.RETRIEVED}
        bench.do(lambda ledger: ledger.add(FetchRow(study_uid=uid, due_at=bench.now, **fetch)))
    bench.receive(make(uid))
    bench.now += timedelta(seconds=30)
    bench.do(jobs.advance, 3)
    return uid


def schedule(bench, uid, **options):
    bench.do(lambda ledger: jobs.schedule(ledger, reports.find(ledger, uid), jobs.AT_ONCE, **options))


def drop_the_rules(bench):
    bench.do(lambda ledger: ledger.execute(update(SeriesRow).values(priority=None)))


def restart(bench):
    bench.do(jobs.resume, bench.site.quiet_times)


def test_a_study_that_no_rule_takes_gets_a_job_only_when_asked_for(make_bench, uid):
    bench = make_bench(analyzers=[Scripted()], rules=[{"name": "x-ray", "match": {"Modality": "DX"}}])
    bench.receive(ct(uid))
    assert bench.claim() is None
    schedule(bench, uid, asked=True)
    bench.receive(ct(uid))  # and a late image does not undo that
    assert len(bench.claim().senders) == 2


def test_higher_priorities_go_first_and_may_be_negative(make_bench):
    rules = [
        {"name": name, "match": {"SeriesDescription": name}, "priority": priority}
        for name, priority in (("low", -5), ("plain", 0), ("high", 5))
    ]
    bench = make_bench(analyzers=[Scripted()], rules=rules)
    uids = [arrive(bench, lambda uid, rule=rule: ct(uid, rule["name"])) for rule in rules]
    assert [bench.claim(0).study_uid for _ in uids] == uids[::-1]


@pytest.mark.parametrize("is_running", [False, True])
def test_results_that_wait_to_be_confirmed_get_their_job_whatever_the_rules(bench, uid, is_running):
    bench.receive(tiny.make_pair(uid))
    assignment = bench.claim()
    if not is_running:
        bench.finish(assignment)
    drop_the_rules(bench)
    schedule(bench, uid)
    if is_running:
        bench.finish(assignment)
    assert bench.due() == []

    bench.analyse()

    assert bench.due()


def test_a_freed_study_gets_no_job_without_images(queue):
    uid = arrive(queue, ct)
    queue.finish(queue.claim())
    assert purge(queue.site, uid)
    schedule(queue, uid, asked=True)
    assert queue.claim() is None


def test_back_fills_go_last_and_never_to_the_quick_worker(queue):
    old_radiograph, new_ct = arrive(queue, radiograph, back_fill=True), arrive(queue, ct)
    assert queue.do(jobs.claim, "quick", only_quick=True) is None
    assert [queue.claim(0).study_uid, queue.claim(0).study_uid] == [new_ct, old_radiograph]


def test_one_new_ct_displaces_one_back_fill_and_none_while_a_worker_is_free(queue):
    for _ in range(2):
        arrive(queue, ct, back_fill=True)
    first, _ = queue.claim(0, LOCAL), queue.claim(0, LOCAL)
    assert not queue.do(queues.is_new_ct_stuck, LOCAL, 2)
    arrive(queue, ct)
    assert not queue.do(queues.is_new_ct_stuck, LOCAL, 3)
    assert queue.do(queues.is_new_ct_stuck, LOCAL, 2)
    queue.do(jobs.requeue_uncounted, first, "It gives way.")
    assert not queue.do(queues.is_new_ct_stuck, LOCAL, 2)


def test_a_study_that_failed_an_attempt_waits_behind_the_others(queue):
    first, second = arrive(queue, ct), arrive(queue, ct)
    assignment = queue.claim(1)
    queue.do(jobs.fail, assignment, "It hung.", 3)
    assert [assignment.study_uid, queue.claim(0).study_uid, queue.claim(0).study_uid] == [
        first,
        second,
        first,
    ]


def test_a_node_that_dies_every_minute_whatever_it_does_fails_no_study(queue):
    uid = arrive(queue, ct)
    for _ in range(30):
        queue.claim(60, LOCAL)
        restart(queue)
    queue.finish(queue.claim(300, LOCAL))
    assert queue.report(uid).state == "declined"
    assert "(attempt 2)" not in str(queue.report(uid).events)


def test_a_study_that_takes_the_machine_down_fails_and_another_does_not(queue):
    crashing, harmless, deaths = arrive(queue, ct), arrive(queue, ct), 0
    while running := list(filter(None, [queue.claim(300, LOCAL), queue.claim(0, LOCAL)])):
        if any(assignment.study_uid == crashing for assignment in running):
            restart(queue)
            deaths += 1
        else:
            queue.finish(*running)
        assert deaths <= 8
    assert (queue.report(crashing).state, queue.report(harmless).state) == ("failed", "declined")
    assert "went down 8 times" in queue.report(crashing).reason


def test_a_node_that_is_paused_past_a_lease_costs_its_study_no_attempt(queue):
    uid = arrive(queue, ct)
    assert all(queue.claim(jobs.LEASE_SECONDS, LOCAL) for _ in range(3))
    assert queue.report(uid).events[-1].message.endswith("(attempt 1).")


@pytest.mark.parametrize(("worker", "survives"), [(LOCAL, False), ("far away", True)])
def test_a_start_sweeps_its_dead_workers_folder_and_leaves_another_machines(bench, uid, worker, survives):
    bench.receive(tiny.make_pair(uid))
    assignment = bench.claim(worker=worker)
    with bench.site.data.tentative(assignment.folder, lambda folder: True):
        run_job(assignment, bench.config, bench.analyzers)
        bench.site.sweep()
    restart(bench)
    assert (bench.config.data_dir / assignment.folder).exists() == survives
    if survives:
        bench.do(jobs.commit, assignment, JobOutcome(), bench.config)


def test_a_ct_does_not_settle_while_its_other_images_would_be_refused(make_bench, uid):
    bench = make_bench(analyzers=[Scripted()], limits={"reserve_mb": 10}, max_wait_seconds=1000)
    scheduler, quick = Scheduler(bench.site), generate_uid()

    def states(after_seconds, free_mb):
        bench.now += timedelta(seconds=after_seconds)
        bench.site.data.free_bytes = lambda: free_mb * MB
        scheduler.advance()
        return [bench.report(study).state for study in (uid, quick)]

    bench.receive(ct(uid) + radiograph(quick))
    assert states(0, 10) == ["settling", "settling"]
    assert states(500, 10) == ["settling", "queued"]
    assert [states(seconds, 99)[0] for seconds in (100, 29, 1)] == ["settling", "settling", "queued"]
    bench.receive(ct(uid))
    assert [states(seconds, 10)[0] for seconds in (369, 1)] == ["settling", "queued"]  # the longest wait
