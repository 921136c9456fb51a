import json
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPResponse
from xml.etree import ElementTree

import pytest
from dicomweb_client.web import _load_xml_dataset
from pydicom import Dataset, config
from pydicom.uid import generate_uid

from node.web.dicomweb import stow
from tests.node import tiny
from tests.peers import wait_for
from tests.web.harness import AS_STORED, STOW, body_of, path_of


def parse_response(content):
    """Return the UIDs stored, the reasons for those that failed, and the reasons for other failures."""
    answer = Dataset.from_json(json.loads(content))
    return (
        [item.ReferencedSOPInstanceUID for item in answer.get("ReferencedSOPSequence", [])],
        {item.ReferencedSOPInstanceUID: item.FailureReason for item in answer.get("FailedSOPSequence", [])},
        [item.FailureReason for item in answer.get("OtherFailuresSequence", [])],
    )


def read_response(caller):
    response = HTTPResponse(caller)
    response.begin()
    return response.status, *parse_response(response.read())


def uids(images):
    return [image.SOPInstanceUID for image in images]


def stored_uids(web, study_uid):
    return [found.SOPInstanceUID for found in web.search(f"/studies/{study_uid}/instances")]


def test_requests_at_once_with_overlapping_images_store_each_once(web, uid):
    images = tiny.make_series(uid, slices=10)
    batches = [images[start : start + 4] for start in (0, 2, 4, 6)]
    with ThreadPoolExecutor(len(batches)) as pool:
        acknowledged = [parse_response(each.content)[0] for each in pool.map(web.store, batches)]
    assert acknowledged == [uids(batch) for batch in batches]
    assert sorted(stored_uids(web, uid)) == sorted(uids(images))


def test_what_is_stored_is_acknowledged_with_a_url_that_gives_its_bytes(web, uid):
    images = tiny.make_series(uid, slices=2)

    response = web.store(images, f"/studies/{uid}")

    assert (response.status_code, *parse_response(response.content)) == (200, uids(images), {}, [])
    answer = Dataset.from_json(response.json())
    assert web.parts(answer.RetrieveURL, AS_STORED) == [tiny.as_bytes(image) for image in images]
    assert answer.ReferencedSOPSequence[1].RetrieveURL == web.url + path_of(images[1])
    assert ("admin", uid, f"Series {images[0].SeriesInstanceUID}") in web.audit("sent")


@pytest.mark.parametrize(
    "content_type",
    [
        "multipart/related; type=application/dicom; boundary=cut",
        'Multipart/Related;Boundary="cut";Type="Application/DICOM"',
        "multipart/related; boundary=cut",
    ],
)
def test_a_chunked_body_is_taken_with_quoted_or_bare_parameters(web, uid, content_type):
    body = body_of(tiny.make_series(uid, slices=1))
    chunks = (body[start : start + 100] for start in range(0, len(body), 100))

    assert (
        web.http.post("/studies", content=chunks, headers={"Content-Type": content_type}).status_code == 200
    )


def test_each_refused_object_has_its_reason_and_the_rest_are_stored(web, uid):
    good, cut, last = tiny.make_series(uid, slices=3)
    (other_study,) = tiny.make_series(generate_uid(), slices=1)
    with config.disable_value_validation():
        (path_traversal,) = tiny.make_series(uid, slices=1, SeriesInstanceUID="../../etc")

    response = web.store(
        [good, tiny.as_bytes(cut)[:-9], other_study, path_traversal, b"junk", last], f"/studies/{uid}"
    )

    failed = {
        cut.SOPInstanceUID: 0xC000,
        other_study.SOPInstanceUID: 0xC409,
        path_traversal.SOPInstanceUID: 0x0117,
    }
    assert (response.status_code, *parse_response(response.content)) == (
        202,
        uids([good, last]),
        failed,
        [0xC000],
    )
    assert stored_uids(web, uid) == uids([good, last])


@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        ({"Content-Type": STOW}, body_of([b"junk"]), 409),
        ({"Content-Type": STOW}, b"", 400),
        ({"Content-Type": STOW}, b"--cut--\r\n", 400),
        ({"Content-Type": STOW}, b"--other\r\n\r\nx\r\n--other--", 400),
        ({"Content-Type": "multipart/related; type=application/dicom"}, body_of([b"junk"]), 400),
        ({"Content-Type": "multipart/form-data; boundary=cut"}, b"", 415),
        ({"Content-Type": "multipart/related; type=application/dicom+json; boundary=cut"}, b"", 415),
        ({"Content-Type": STOW, "Content-Encoding": "gzip"}, b"", 415),
        ({}, b"", 415),
        ({"Content-Type": STOW, "Accept": "image/png"}, b"", 406),
    ],
)
def test_a_request_that_stores_nothing_has_the_standards_status(web, headers, body, status):
    assert web.http.post("/studies", content=body, headers=headers).status_code == status


def test_the_answer_is_xml_for_a_client_that_takes_only_that(web, uid):
    (image,) = tiny.make_series(uid, slices=1)

    response = web.store([image], Accept="application/dicom+xml")

    assert response.headers["Content-Type"] == "application/dicom+xml"
    (item,) = _load_xml_dataset(ElementTree.fromstring(response.content)).ReferencedSOPSequence
    assert item.ReferencedSOPInstanceUID == image.SOPInstanceUID


def test_an_object_with_no_boundary_after_it_is_not_acknowledged(web, uid):
    whole, unterminated = tiny.make_series(uid, slices=2)
    body = body_of([whole, unterminated]).removesuffix(b"\r\n--cut--\r\n")

    response = web.http.post("/studies", content=body, headers={"Content-Type": STOW})

    assert (response.status_code, parse_response(response.content)[0]) == (202, uids([whole]))
    assert stored_uids(web, uid) == uids([whole])


def test_a_sender_that_disconnects_leaves_no_file(web, uid):
    files, body = web.stored_files(), body_of(tiny.make_series(uid, slices=1, size=64))

    with web.begin("POST /dicom-web/studies", Content_Type=STOW, Content_Length=len(body)) as caller:
        caller.sendall(body[:-20])
        wait_for(lambda: web.stored_files() != files)

    wait_for(lambda: web.stored_files() == files)
    assert stored_uids(web, uid) == []


@pytest.mark.parametrize("trickles", [False, True])
def test_a_stalled_or_trickling_sender_is_refused(make_web, uid, trickles):
    web, body = make_web(), body_of(tiny.make_series(uid, slices=1, size=64))
    web.reload(limits={"idle_seconds": 0.5})

    with web.begin("POST /dicom-web/studies", Content_Type=STOW, Content_Length=len(body)) as caller:
        caller.sendall(body[:4000])
        caller.settimeout(0.1)
        for byte in body[4000:4600] if trickles else ():
            caller.send(bytes([byte]))
            with suppress(TimeoutError):
                if caller.recv(1, socket.MSG_PEEK):
                    break
        else:
            assert not trickles, "It went on waiting."
        caller.settimeout(60)
        assert read_response(caller)[:2] == (408, [])
    assert web.stored_files() == []


def test_an_oversized_object_is_refused_unread_with_memory_bounded(make_web, uid, monkeypatch):
    monkeypatch.setattr(stow, "SKIP_SECONDS", 0.2)
    web, (image,) = make_web(limits={"object_mb": 16}), tiny.make_series(uid, slices=1)
    web.store([b"so that nothing is imported later"])
    filler = bytes(2**18)

    with web.begin("POST /dicom-web/studies", Content_Type=STOW, Content_Length=2**40) as caller:
        tracemalloc.start()
        caller.sendall(b"--cut\r\n\r\n" + tiny.as_bytes(image))
        for _ in range(80):
            caller.sendall(filler)
        answer, (_, peak_bytes) = read_response(caller), tracemalloc.get_traced_memory()
        tracemalloc.stop()

    assert answer == (409, [], {image.SOPInstanceUID: 0xA700}, [0xA700])
    assert peak_bytes < 4 * 2**20
    assert web.stored_files() == []


def test_objects_after_an_oversized_one_are_stored(make_web, uid, monkeypatch):
    monkeypatch.setattr(stow, "SKIP_SECONDS", 60)
    large, small = (tiny.make_series(uid, slices=1, size=size)[0] for size in (1024, 16))

    response = make_web(limits={"object_mb": 1}).store([large, small])

    assert parse_response(response.content) == (uids([small]), {large.SOPInstanceUID: 0xA700}, [])


def test_stalled_uploads_delay_no_other_request(web):
    callers = [web.begin("POST /dicom-web/studies", Content_Type=STOW, Content_Length=9) for _ in range(50)]

    assert web.http.get("/studies?limit=1", timeout=30).status_code == 200
    for caller in callers:
        caller.close()
