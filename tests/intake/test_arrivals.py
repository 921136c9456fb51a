"""What an arriving object starts, and what it must not."""

import random
from datetime import timedelta
from itertools import count

import highdicom
import numpy as np
import pytest
from pydicom import Dataset, dcmread
from pydicom.sr.codedict import codes
from pydicom.uid import ImplicitVRLittleEndian, KeyObjectSelectionDocumentStorage, RLELossless, generate_uid
from sqlalchemy import select

from node.intake import duplicates, receiving
from node.ledger import fast_path
from node.ledger.tables import AuditRow, EventRow, InstanceRow, JobRow, PatientRow, SeriesRow, StudyRow
from tests.intake.callers import reload
from tests.node.bench import Bench, report_of
from tests.node.tiny import SLICES, as_bytes, changed, dose_screen, make_pair, make_series


def moved(images):
    return changed(images, StudyInstanceUID=generate_uid(), PatientID="RIGHT", PatientName="Right^One")


def rows_of(bench):
    tables = (StudyRow, PatientRow, SeriesRow, InstanceRow, JobRow, EventRow, AuditRow)
    varying = {"changed_at", "lease", "folder"}
    selects = [select(*(c for c in table.__table__.c if c.name not in varying)) for table in tables]
    return bench.do(lambda ledger: [sorted(ledger.execute(each)) for each in selects])


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_fast_path_leaves_the_ledger_as_the_full_path_does(tmp_path, monkeypatch, uid, seed):
    rules = [
        {"name": "urgent", "match": {"calling_ae_title": "ER"}, "priority": 5},
        {"name": "usual", "match": {"calling_ae_title": "PACS"}},
    ]
    series = [make_series(uid, slices=20), make_series(uid, 3), make_series(generate_uid(), slices=20)]
    series[1][5].PatientName, series[1][7].ImageType = "", ["DERIVED", "SECONDARY", "LOCALIZER"]
    files = [as_bytes(image) for images in series for image in images]
    random.Random(seed).shuffle(files)
    record_fast, taken, ledgers, start = fast_path.record, [], [], None
    for path in (lambda *a: taken.append(record_fast(*a)) or taken[-1], lambda *a: [False]):
        (folder := tmp_path / str(len(ledgers))).mkdir()
        bench, chance, names = Bench(folder, rules=rules, max_wait_seconds=350), random.Random(seed), count()
        bench.now = start = start or bench.now
        monkeypatch.setattr(fast_path, "record", path)
        monkeypatch.setattr(receiving, "new_name", lambda *_, names=names: f"images/{next(names)}")
        ledgers.append([])
        for file in files:
            bench.now += timedelta(seconds=chance.randrange(20))
            bench.intake.receive([file], chance.choice(["OTHER"] * 8 + ["PACS"] * 3 + ["ER"]))
            if chance.random() < 0.1:
                bench.claim(after_seconds=100)
            ledgers[-1].append(rows_of(bench))
        bench.ledger.close()
    assert ledgers[0] == ledgers[1]
    assert taken.count([True]) > len(files) / 2


def test_no_result_is_made_from_a_series_that_has_partly_moved_away(bench, uid):
    scan = make_series(uid, slices=2 * SLICES)
    bench.receive([*scan, *moved(scan[:2])])  # what remains would pass for a whole scan
    while assignment := bench.claim():
        assert assignment.study_uid != uid
        bench.finish(assignment)
    assert len(bench.stored_files()) == len(scan)


def test_a_partly_moved_series_is_kept_from_a_job_until_all_that_remains_comes_again(bench, uid):
    pair = make_pair(uid)
    bench.analyse(pair)
    bench.deliver()
    bench.receive(changed(pair[:1], StudyInstanceUID=generate_uid()))  # under the same patient
    bench.receive(pair[:SLICES][:-1])  # moved back, except for its last image
    assignment = bench.claim()
    assert len(assignment.senders) == SLICES
    bench.finish(assignment)
    assert (bench.versions(uid)[0], bench.deliver()) == (("tiny_pair", 1, "flagged"), [])

    bench.analyse(pair[:SLICES][-1:])
    assert (bench.versions(uid), bench.deliver()) == ([("tiny_pair", 1, "current")], [])


def test_an_emptied_study_can_be_given_to_another_patient(bench, uid):
    scan = make_series(uid, slices=2)
    bench.receive([*scan, *moved(scan), *make_series(uid, slices=1, PatientID="THIRD")])
    assert bench.report(uid).state == "settling"


def test_a_resend_is_analysed_once_a_rule_takes_it(make_bench, uid):
    bench = make_bench(rules=[{"name": "er", "match": {"calling_ae_title": "ER"}}])
    by_another_sender, after_a_reload = make_pair(uid), make_pair(generate_uid())
    bench.receive(by_another_sender + after_a_reload)
    assert bench.claim() is None

    for image in by_another_sender:
        bench.intake.receive([as_bytes(image)], "ER")
    bench.analyse()
    assert report_of(bench.deliver()).StudyInstanceUID == uid

    reload(bench)
    bench.receive(after_a_reload)
    assert len(bench.claim().senders) == 2 * SLICES


def test_our_own_results_start_nothing_even_with_new_uids_or_another_maker(bench, uid):
    bench.analyse(make_pair(uid))
    objects, stored, before = bench.deliver(), bench.stored_files(), rows_of(bench)
    for returned in objects:
        uids = {keyword: generate_uid() for keyword in ("SOPInstanceUID", "SeriesInstanceUID")}
        bench.receive(changed([returned], PatientID="OTHER", **uids))
        bench.receive(changed([returned], StudyInstanceUID=generate_uid(), **uids))
        bench.receive(changed([returned], Manufacturer="A router"))
    assert (bench.stored_files(), rows_of(bench)) == (stored, before)


@pytest.mark.parametrize(
    ("title", "is_kept"),
    [
        (codes.DCM.RejectedForQualityReasons, False),
        (codes.DCM.RejectedForPatientSafetyReasons, False),
        (codes.DCM.IncorrectModalityWorklistEntry, False),
        (codes.DCM.DataRetentionPolicyExpired, False),
        (codes.DCM.OfInterest, True),
    ],
    ids=lambda value: getattr(value, "value", ""),
)
def test_a_rejection_note_is_acknowledged_and_dropped_unlike_other_key_objects(bench, uid, title, is_kept):
    note, item = dose_screen(uid, SOPClassUID=KeyObjectSelectionDocumentStorage, Modality="KO"), Dataset()
    del note[0x00280000:]
    item.CodeValue, item.CodingSchemeDesignator, item.CodeMeaning = title[:3]
    note.ValueType, note.ConceptNameCodeSequence = "CONTAINER", [item]
    bench.receive([note])
    assert len(bench.stored_files()) == is_kept


def swap_labels(seg):
    upper, lower = seg.SegmentSequence
    upper.SegmentLabel, lower.SegmentLabel = lower.SegmentLabel, upper.SegmentLabel


def recode(seg):
    seg.SegmentSequence[0].SegmentedPropertyTypeCodeSequence[0].CodeMeaning = "Middle lobe"


def renumber_a_frame(seg):
    seg.PerFrameFunctionalGroupsSequence[0].SegmentIdentificationSequence[0].ReferencedSegmentNumber = 2


def shift_a_frame(seg):
    seg.PerFrameFunctionalGroupsSequence[0].PlanePositionSequence[0].ImagePositionPatient = [0, 0, 9]


def reencode(seg):
    seg.file_meta.TransferSyntaxUID, seg.StationName = ImplicitVRLittleEndian, "ROUTER"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("change", [swap_labels, recode, renumber_a_frame, shift_a_frame, reencode])
def test_a_seg_with_other_labels_over_the_same_pixels_is_a_correction(bench, uid, tmp_path, change):
    sources = make_series(uid, slices=2, PatientBirthDate="", PatientSex="", AccessionNumber="", StudyID="")
    segments = [
        highdicom.seg.SegmentDescription(
            number, name, codes.SCT.AnatomicalStructure, codes.SCT.Lung, "MANUAL"
        )
        for number, name in enumerate(["RUL", "RLL"], 1)
    ]
    labels = np.random.default_rng(0).integers(0, 3, (2, 16, 16), np.uint8)
    identity = highdicom.UID(), 90, highdicom.UID(), 1, "Other", "Lobe finder", "1", "1"
    highdicom.seg.Segmentation(sources, labels, "BINARY", segments, *identity).save_as(tmp_path / "seg")
    bench.receive([seg := dcmread(tmp_path / "seg")])
    (first,) = bench.stored_files()

    change(seg)
    bench.receive([seg])
    (kept,) = bench.stored_files()
    assert (kept == first) == (change is reencode)


CRASHING_CODECS = """
import os
def crash(*arguments): os.kill(os.getpid(), 9)
jpeg8_decode = jpegls_decode = jpeg2k_decode = dicomrle_decode = crash
"""


@pytest.mark.slow
def test_a_codec_that_crashes_on_a_resend_costs_neither_the_node_nor_the_image(
    bench, uid, tmp_path, monkeypatch
):
    first, second = make_series(uid, slices=2)
    bench.receive([first, second])
    for image in (first, second):
        image.compress(RLELossless, generate_instance_uid=False)
    monkeypatch.setattr(duplicates, "CODECS", duplicates.CodecProcess())
    (tmp_path / "imagecodecs.py").write_text(CRASHING_CODECS)
    monkeypatch.syspath_prepend(tmp_path)  # for the processes that start from now on

    bench.receive([first])
    assert len(bench.stored_files()) == 3

    (tmp_path / "imagecodecs.py").unlink()
    bench.receive([second])
    assert len(bench.stored_files()) == 3
