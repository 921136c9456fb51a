"""Uploaded archives, and uploaded images that are sent with their results."""

import io
import zipfile

import pytest
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, RLELossless, generate_uid

from node import retention
from node.ledger import removal
from tests.node import tiny
from tests.peers import Receiver

OTHER = {"PatientID": "OTHER", "PatientName": "Other^Otto"}
pytestmark = pytest.mark.slow


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def post_archive(console, content, **query):
    headers = {"Content-Type": "application/zip"}
    return console.user.post("/upload", content=content, headers=headers, params=query).json()


def upload(console, images, send_images=True):
    files = {str(number): tiny.as_bytes(image) for number, image in enumerate(images)}
    assert all("url" in each for each in post_archive(console, zipped(files), send_images=send_images))


def analysed_upload(console, **options):
    uid = generate_uid()
    upload(console, images := [*tiny.make_pair(uid), tiny.dose_screen(uid)], **options)
    console.analyse()
    console.review()
    return uid, images


def images_among(objects, images):
    """Return the patient ID of each of `images` that was delivered, by UID."""
    uids = {image.SOPInstanceUID for image in images}
    found = [each for each in objects if each.SOPInstanceUID in uids]
    assert len({each.SOPInstanceUID for each in found}) == len(found)
    return {each.SOPInstanceUID: each.PatientID for each in found}


def test_an_archive_is_stored_file_by_file_and_a_bad_one_is_refused_whole(make_console):
    console, uid = make_console(), generate_uid()
    content = zipped({"../a/one": tiny.as_bytes(tiny.dose_screen(uid)), "b.txt": b"Hello", "DICOMDIR": b""})

    assert post_archive(console, content[:-30]) == [
        {"refusal": "The archive is cut short, damaged, or not a ZIP file."}
    ]
    assert post_archive(console, zipped({})) == [{"refusal": "The archive has no files."}]
    assert console.stored_files() == []
    image, text = post_archive(console, content)

    assert (image["url"], text["member"]) == (f"/studies/{uid}", "b.txt")
    assert "not DICOM" in text["refusal"]
    assert [path.suffix for path in console.stored_files()] == [".dcm"]


@pytest.mark.parametrize("send_images", [False, True])
def test_images_go_only_if_asked_for_and_only_once_the_results_are_released(make_console, send_images):
    console = make_console()
    uid, images = analysed_upload(console, send_images=send_images)
    assert console.deliver() == []
    assert ("are sent with them" in console.page(f"/studies/{uid}/release")) == send_images

    console.press(uid, "release")
    sent = console.deliver()
    console.review()

    assert images_among(sent, images) == images_among(images if send_images else [], images)
    assert (console.report(uid).state, console.deliver()) == ("done", [])


def test_unsent_images_are_kept_from_retention_and_can_be_cancelled_and_sent_again(make_console):
    console = make_console(retention={"keep_hours": 0})
    uid, images = analysed_upload(console)
    console.press(uid, "release")
    sent = console.deliver(most=len(console.due()))
    console.pass_time(days=400)

    assert (images_among(sent, images), console.report(uid).state) == ({}, "sending")
    assert not retention.purge(console.site, uid)
    assert not console.do(removal.purge_unanalysed, uid, console.now)

    console.press(uid, "cancel", choice="pacs")
    console.review()
    assert console.deliver() == []
    console.press(uid, "send", choice="pacs")
    assert len(images_among(console.deliver(), images)) == len(images)

    console.pass_time(days=1)
    assert retention.purge(console.site, uid)
    assert console.stored_files() == []


def test_no_image_goes_while_the_study_is_blocked_or_under_a_patient_that_nobody_checked(make_console):
    console = make_console()
    uid, images = analysed_upload(console)
    console.press(uid, "release")

    upload(console, (corrected := tiny.changed(images, **OTHER))[:1])
    console.review()
    assert (console.report(uid).state, console.deliver()) == ("blocked", [])

    upload(console, corrected[1:])
    console.analyse()
    console.review()
    assert (console.report(uid).state, console.deliver()) == ("held", [])

    console.press(uid, "release")
    assert list(images_among(console.deliver(), images).values()) == ["OTHER"] * len(images)


def test_a_retraction_stops_the_images_and_rejects_none_and_a_rerun_sends_the_rest(make_console):
    console = make_console()
    uid, images = analysed_upload(console)
    console.press(uid, "release")
    first = console.deliver(most=len(console.due()) + 2)

    console.press(uid, "retract")
    assert console.due() == []
    console.review()
    notices = console.deliver()
    assert (len(notices), console.report(uid).state) == (2, "retracted")
    assert not any(each in str(notices) for each in images_among(first, images))

    console.press(uid, "rerun")
    console.analyse()
    console.review()
    console.press(uid, "release")
    assert len(images_among([*first, *console.deliver()], images)) == len(images)


def test_the_pacs_can_still_correct_images_that_the_node_sent_it(make_console):
    console = make_console()
    uid, images = analysed_upload(console)
    console.press(uid, "release")
    console.deliver()

    console.analyse(tiny.changed(images, **OTHER))

    assert console.report(uid).patient_ids == ("OTHER",)


@pytest.mark.parametrize("takes_rle", [True, False])
def test_a_compressed_image_goes_as_it_is_or_is_parked_with_the_reason(make_console, takes_rle):
    with Receiver(syntaxes=[ExplicitVRLittleEndian, *[RLELossless] * takes_rle]) as pacs:
        console, uid = make_console(pacs_port=pacs.port), generate_uid()
        images = tiny.make_pair(uid)
        images[0].compress(RLELossless, generate_instance_uid=False)
        upload(console, images)
        console.analyse()
        console.press(uid, "release")
        while console.delivery_worker.deliver_next():
            pass

    stored = {
        each.SOPInstanceUID: each.PixelData for each in pacs.stored if each.SOPClassUID == CTImageStorage
    }
    assert stored == {image.SOPInstanceUID: image.PixelData for image in images[0 if takes_rle else 1 :]}
    refusal = "pacs: The peer does not accept CT Image Storage in RLE Lossless."
    assert console.report(uid).reason == (None if takes_rle else refusal)
