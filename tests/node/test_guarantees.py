"""The ledger's six guarantees. Each has a test that is named for it, followed by tests of its edge cases."""

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.uid import (
    DigitalXRayImageStorageForPresentation,
    ImplicitVRLittleEndian,
    RLELossless,
    generate_uid,
)

from node.errors import LeaseLostError
from node.ledger import admin_actions, jobs, outbox
from node.retention import purge
from node.workers.analysis import run_job
from tests.node.bench import report_of
from tests.node.tiny import ANALYZERS, SLICES, TinySingle, changed, dose_screen, make_pair, make_series


def rerun(ledger, uid):
    return admin_actions.reanalyse(ledger, ledger.find_study(uid), "admin", rerun=True)


def predecessor_of(report):
    (series,) = report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    return series.SeriesInstanceUID, series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID


class TakesRadiographs(TinySingle):
    name, fallback_for = "tiny_radiograph", None

    def accepts(self, instance):
        return instance.modality == "DX"

    def run(self, case):
        return []


def test_the_ledger_is_the_only_queue_and_only_the_holder_of_a_lease_commits(make_bench, uid):
    analyzers = (*ANALYZERS, TakesRadiographs())
    bench = make_bench(analyzers=analyzers)
    bench.receive(make_pair(uid))
    radiograph = {"SOPClassUID": DigitalXRayImageStorageForPresentation, "Modality": "DX"}
    bench.receive(make_series(later := generate_uid(), slices=1, **radiograph))

    restarted = make_bench(analyzers=analyzers)
    quick, expired = restarted.claim(), restarted.claim(0)
    assert (quick.study_uid, expired.study_uid) == (later, uid)
    restarted.finish(quick)
    holder = restarted.claim(jobs.LEASE_SECONDS + 1) or restarted.claim(3600)
    with pytest.raises(LeaseLostError):
        restarted.finish(expired)
    restarted.finish(holder)

    assert restarted.versions(uid) == [("tiny_pair", 1, "current")]
    assert any("(attempt 2)" in event.message for event in restarted.report(uid).events)


def test_a_failed_analysis_can_be_retried(bench, uid, monkeypatch):
    bench.analyse(make_pair(uid, SeriesDescription="raise"))
    assert (bench.report(uid).state, bench.report(uid).reason) == ("failed", "ZeroDivisionError: on purpose")

    monkeypatch.setenv("TINY_IS_MENDED", "1")
    assert bench.do(
        lambda ledger: admin_actions.reanalyse(ledger, ledger.find_study(uid), "admin", rerun=False)
    )
    bench.finish(bench.claim(0))
    assert [result.status for result in bench.report(uid).results] == ["done"]


def test_a_job_sees_a_frozen_list_of_images_and_its_result_waits_if_more_arrive_meanwhile(bench, uid):
    bench.receive(make_pair(uid))
    assignment = bench.claim()
    bench.receive(make_series(uid, 4))
    bench.finish(assignment)
    files = set(bench.config.data_dir.glob("results/**/*.dcm"))
    assert len(assignment.senders) == 2 * SLICES
    assert bench.due() == []

    bench.analyse()

    assert {bench.config.data_dir / item.path for item in bench.due()} == files


def test_a_result_is_cancelled_and_never_sent_if_more_slices_arrive(bench, uid):
    *early, late = make_pair(uid)
    bench.receive(early)
    assignment = bench.claim()
    bench.receive([late])
    bench.finish(assignment)
    bench.analyse()

    assert "PredecessorDocumentsSequence" not in report_of(bench.deliver())
    assert bench.versions(uid) == [("tiny_pair", None, "cancelled"), ("tiny_pair", 1, "current")]


def test_a_resend_restores_an_image_that_was_lost_from_the_disk(bench, uid):
    pair = make_pair(uid)
    bench.receive(pair)
    bench.stored_files()[0].unlink()
    bench.analyse(pair)
    assert len(bench.report(uid).results[0].inputs) == 2
    assert len(bench.stored_files()) == 2 * SLICES


def test_one_result_per_fingerprint_even_when_a_study_is_resent_in_parts_after_retention(bench, uid):
    pair = make_pair(uid)
    bench.analyse(pair)
    bench.deliver()
    assert purge(bench.site, uid)

    for resent, withheld in ((pair[:SLICES], ["tiny_single"]), (pair[SLICES:-1], ["tiny_pair"]), (pair, [])):
        bench.analyse(resent)
        assert bench.deliver() == []
        assert bench.versions(uid) == [("tiny_pair", 1, "current")] + [
            (w, None, "withheld") for w in withheld
        ]


def test_resends_and_late_unrelated_images_make_no_new_objects(bench, uid):
    pair = make_pair(uid)
    bench.analyse(pair)
    own = bench.deliver()
    assert {dataset.Modality for dataset in own} >= {"SR", "SEG"}

    reencoded = changed(pair[:2], StationName="ROUTER")
    reencoded[0].file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    reencoded[1].compress(RLELossless, generate_instance_uid=False)
    bench.receive([*pair, *reencoded, dose_screen(uid, PatientBirthDate="")])
    bench.receive(own + changed(own, Manufacturer="Rewritten by the PACS"))
    assert bench.claim() is None
    assert len(bench.stored_files()) == 2 * SLICES + 1

    spare = make_series(uid, 4)
    bench.analyse(spare)
    assert bench.deliver() == []
    (result,) = bench.report(uid).results
    assert result.measurements == {"whole_lung": {"mean_hu": -900}}
    assert result.passed_over[spare[0].SeriesInstanceUID] == "It is one too many."


def test_other_pixels_under_one_uid_are_kept_and_declined_and_the_fallback_replaces_nothing(bench, uid):
    pair = make_pair(uid)
    bench.analyse(pair)
    bench.deliver()
    bench.analyse(changed(pair[-1:], PixelData=np.full((16, 16), -1000, "<i2").tobytes()))

    assert len(bench.stored_files()) == 2 * SLICES + 1
    assert bench.deliver() == []
    assert bench.versions(uid) == [("tiny_pair", 1, "flagged"), ("tiny_single", None, "withheld")]
    assert any("same instance UID" in (result.reason or "") for result in bench.report(uid).results)


def test_objects_are_rendered_once_enter_the_outbox_with_their_result_and_are_retried_as_they_are(bench, uid):
    def commit_and_die(ledger):
        jobs.commit(ledger, assignment, outcome, bench.config)
        raise SystemExit

    bench.receive(make_pair(uid))
    assignment = bench.claim()
    outcome = run_job(assignment, bench.config, bench.analyzers)
    with pytest.raises(SystemExit):
        bench.do(commit_and_die)
    assert (bench.versions(uid), bench.due()) == ([], [])

    bench.do(jobs.commit, assignment, outcome, bench.config)
    first_try = [dcmread(bench.config.data_dir / item.path) for item in bench.due()]
    for item in bench.due():
        bench.do(outbox.offer, item)
        bench.do(outbox.defer, item, "The PACS is full.")
    assert bench.claim() is None
    assert bench.deliver() == first_try != []
    assert all(dataset.SOPInstanceUID.startswith("2.25.") for dataset in first_try)


def test_a_result_counts_as_sent_once_offered_even_if_the_node_died_before_the_answer(bench, uid):
    bench.analyse(make_series(uid, 2))
    first, second, *_ = bench.due()
    assert bench.do(outbox.offer, first)
    bench.receive(make_series(uid, 3))
    assert not bench.do(outbox.offer, second)
    bench.analyse()

    assert predecessor_of(report_of(bench.deliver()))
    assert {delivery.state for delivery in bench.report(uid).results[0].deliveries} == {"cancelled"}


def test_a_replacement_says_so_when_a_late_second_phase_follows_the_fallbacks_result(bench, uid):
    bench.analyse(make_series(uid, 2))
    first = report_of(bench.deliver())
    bench.analyse(make_series(uid, 3))
    second = report_of(objects := bench.deliver())

    assert predecessor_of(second) == (first.SeriesInstanceUID, first.SOPInstanceUID)
    assert all(dataset.SeriesDescription.endswith("(Version 2, replaces 1)") for dataset in objects)
    assert all("Version 2, replaces" in d.ImageComments for d in objects if d.Modality != "SR")
    assert bench.versions(uid) == [("tiny_single", 1, "replaced"), ("tiny_pair", 2, "current")]
    assert bench.report(uid).state == "done"


def test_replacements_are_bounded_until_someone_asks_for_a_rerun(make_bench, uid):
    bench = make_bench(limits={"replacements": 0})
    *early, late = make_pair(uid)
    bench.analyse(early)
    bench.deliver()
    bench.analyse([late])
    assert bench.deliver() == []
    assert bench.report(uid).state == "flagged"
    assert "--rerun" in bench.report(uid).reason

    assert bench.do(rerun, uid)
    bench.finish(bench.claim(0))
    assert predecessor_of(report_of(bench.deliver()))
    assert bench.versions(uid) == [("tiny_pair", 1, "replaced"), ("tiny_pair", 2, "current")]


def test_one_study_has_one_patient_so_a_merge_flags_the_delivered_result_and_replaces_it_once_all_agree(
    bench, uid
):
    pair = make_pair(uid)
    bench.analyse(pair)
    first = report_of(bench.deliver())
    merged = changed(pair, PatientID="MERGED")

    bench.receive(merged[:-1])
    assert bench.report(uid).state == "blocked"
    assert bench.versions(uid) == [("tiny_pair", 1, "flagged")]
    assert bench.claim() is None

    bench.analyse(merged[-1:])
    objects = bench.deliver()
    assert {dataset.PatientID for dataset in objects} == {"MERGED"}
    assert predecessor_of(report_of(objects))[1] == first.SOPInstanceUID
    assert len(bench.stored_files()) == 2 * SLICES
    assert bench.report(uid).patient_ids == ("MERGED",)


def test_a_patient_merge_cancels_unsent_results_and_the_running_job(bench, uid):
    pair = make_pair(uid)
    bench.analyse(pair, delivery="hold")
    bench.do(rerun, uid)
    running = bench.claim(0)

    bench.receive(changed(pair, PatientName="Other^Name"))

    assert bench.versions(uid) == [("tiny_pair", None, "cancelled")]
    assert bench.do(lambda ledger: admin_actions.release(ledger, ledger.find_study(uid), "admin")) == 0
    with pytest.raises(LeaseLostError):
        bench.do(jobs.renew, running)


def test_a_patient_merge_after_retention_replaces_the_result(bench, uid):
    pair = make_pair(uid)
    bench.analyse(pair)
    first = report_of(bench.deliver())
    assert purge(bench.site, uid)
    bench.analyse(changed(pair, PatientID="MERGED"))

    second = report_of(bench.deliver())
    assert (second.PatientID, predecessor_of(second)[1]) == ("MERGED", first.SOPInstanceUID)


def test_nothing_is_sent_while_any_image_names_another_patient(bench, uid):
    bench.analyse(make_pair(uid))
    stray = dose_screen(uid)
    bench.receive(changed([stray], PatientID="SOMEONE-ELSE"))
    assert bench.due() == []
    assert not bench.do(rerun, uid)
    assert "SOMEONE-ELSE" not in bench.report(uid).reason

    bench.analyse([stray])
    assert report_of(bench.deliver()).PatientID == stray.PatientID
