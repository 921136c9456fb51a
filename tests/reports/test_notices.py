"""The withdrawal page, the "not analysed" page and the rejection note, as objects and as pictures."""

from dataclasses import replace
from datetime import datetime
from io import BytesIO

import highdicom
import pytest
from pydicom import dcmread
from pydicom.uid import ComprehensiveSRStorage, SecondaryCaptureImageStorage, SegmentationStorage

from sr_templates.header import read_header
from sr_templates.render import render, render_notice
from sr_templates.types import Notice, NoticeKind, Policy, Predecessor, RejectionReason, SentObject
from tests.node import tiny
from tests.reports.reading import as_file, overlapping_texts, page_text
from tests.validators import dcentvfy, dciodvfy, dsrdump

MADE = datetime(2026, 3, 4, 9, 30)
CLASSES = (SecondaryCaptureImageStorage, ComprehensiveSRStorage, SegmentationStorage)
SENT = tuple(
    SentObject(c, f"2.25.1{n}", f"2.25.2{n}", 9001 + n, f"Series {n}", MADE) for n, c in enumerate(CLASSES)
)
WITHDRAWAL = Notice(NoticeKind.WITHDRAWAL, ("Its images were moved.",), SENT)
DECLINED = Notice(NoticeKind.DECLINED, ("The slices are too thick.",))
REJECTION = Notice(NoticeKind.REJECTION, ("It was retracted.",), SENT, RejectionReason.QUALITY)


def notice_file(notice, **attributes):
    """Render a notice from a header that was saved as bytes, as the ledger saves it."""
    (image,) = tiny.make_series("2.25.7", slices=1, **attributes)
    kept = read_header(BytesIO(tiny.as_bytes(image))).as_bytes()
    return as_file(render_notice(notice, read_header(BytesIO(kept)), MADE))


@pytest.mark.filterwarnings("ignore:Invalid value for VR TM")
def test_the_validators_find_no_error(tmp_path):
    paths = [tmp_path / f"{name}.dcm" for name in ("withdrawal", "declined", "rejection")]
    for notice, path in zip((WITHDRAWAL, DECLINED, REJECTION), paths, strict=True):
        path.write_bytes(notice_file(notice, AccessionNumber="A1", StudyTime="not a time").read())
    assert [error for path in paths for error in dciodvfy(path)] + dcentvfy(paths) + dsrdump(paths[2]) == []


def test_highdicom_reads_each_reference_of_the_rejection_note():
    note = highdicom.ko.KeyObjectSelectionDocument.from_dataset(dcmread(notice_file(REJECTION)))
    assert [reference.ValueType for reference in note.content.get_references()] == [
        "IMAGE",
        "COMPOSITE",
        "IMAGE",
    ]
    for sent in SENT:
        assert note.resolve_reference(sent.sop_instance_uid) == (
            "2.25.7",
            sent.series_uid,
            sent.sop_instance_uid,
        )


@pytest.mark.parametrize("notice", [DECLINED, REJECTION], ids=lambda notice: notice.kind)
@pytest.mark.parametrize(
    ("reason", "character_set"), [("Plain.", "ISO_IR 100"), ("Series “肺”.", "ISO_IR 192")]
)
def test_a_notice_copies_the_patient_and_study_in_either_character_set(notice, reason, character_set):
    identity = {"IssuerOfPatientID": "HÔPITAL", "AccessionNumber": "A1", "PatientSex": "X", **tiny.PATIENT}
    dataset = dcmread(
        notice_file(replace(notice, reasons=(reason,)), SpecificCharacterSet="ISO_IR 100", **identity)
    )
    assert {keyword: dataset[keyword].value for keyword in identity} == identity
    assert (dataset.SpecificCharacterSet, dataset.StudyInstanceUID) == (character_set, "2.25.7")
    assert reason in str(dataset.get("ImageComments") or dataset.ContentSequence[4].TextValue)
    assert "ReferringPhysicianName" in dataset


def test_the_withdrawal_page_shows_patient_series_and_reasons_and_grows_to_fit(drawn):
    more = tuple(replace(SENT[0], series_uid=f"2.25.3{n}", description="Long " * 30) for n in range(12))
    page = dcmread(notice_file(replace(WITHDRAWAL, subjects=SENT + more, reasons=("Moved.", "Word " * 150))))

    text = page_text(drawn)
    assert all(part in text for part in ("Result withdrawn", "Müller, Zoë", "9002", "Series 1", "Moved."))
    assert overlapping_texts(drawn) == []
    assert all(right <= page.Columns - 60 and bottom <= page.Rows for _, (_, _, right, bottom) in drawn)


def test_the_longest_replacement_text_fits_on_page_one(result, drawn):
    earlier = Predecessor("2.25.1", "2.25.2", MADE)
    policy = Policy(dicom=False, version=3, replaces=earlier, follows_withdrawal=True, declined_at=MADE)
    render(replace(result, warnings=("Thick.",), lifted_limits=("Contrast.",)), policy)

    assert any("which was withdrawn" in text and '"Not analysed" page' in text for text, _ in drawn)
    assert overlapping_texts(drawn) == []
    assert all(right <= 1860 for _, (_, _, right, _) in drawn)
