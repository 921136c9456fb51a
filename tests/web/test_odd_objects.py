import numpy as np
from pydicom import uid as uids

from tests.node import tiny
from tests.web.harness import path_of


def test_pixels_of_a_private_syntax_are_not_passed_off_as_little_endian(make_web, uid):
    web, image = make_web(), tiny.make_series(uid, slices=1)[0]
    image.PixelData = np.frombuffer(image.PixelData, "<i2").byteswap().tobytes()
    image.file_meta.TransferSyntaxUID = uids.ImplicitVRLittleEndian
    file = tiny.as_bytes(image).replace(b"1.2.840.10008.1.2\0", b"1.2.840.113619.5.2")  # GE's
    assert web.store([file]).status_code == 200
    answer = web.http.get(path_of(image) + "/frames/1", headers={"Accept": "application/octet-stream"})
    assert answer.status_code == 406


def test_a_cut_copy_of_a_radiograph_does_not_displace_the_whole_one(make_web, uid):
    kind = {"SOPClassUID": uids.DigitalXRayImageStorageForPresentation, "Modality": "DX"}
    web, image = make_web(), tiny.make_series(uid, slices=1, **kind)[0]
    whole = tiny.as_bytes(image)
    assert web.store([whole]).status_code == 200
    status = web.store([whole[: whole.index(b"\x20\x00\x32\x00DS") + 10]]).status_code
    got = web.http.get(path_of(image), headers={"Accept": "application/dicom"}).content
    assert (status, len(got)) == (409, len(whole))
