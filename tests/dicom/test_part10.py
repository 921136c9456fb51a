"""The quick parser of plain elements gives what pydicom gives."""

from pathlib import Path

import pytest
from pydicom.data import get_testdata_file

from analyzers.dicom import part10

FILES = ["CT_small.dcm", "MR_small_implicit.dcm", "JPEG2000.dcm", "rtplan.dcm"]


def parse(data):
    parser = part10._HeaderParser(data, is_little_endian=True)
    return parser.elements, parser.pixels, parser.is_finished


@pytest.mark.parametrize("name", FILES)
def test_a_header_reads_as_with_pydicom_alone_whether_whole_cut_or_damaged(name, monkeypatch):
    with Path(get_testdata_file(name)).open("rb") as file:
        file.seek(part10.Part10File(file)._start)
        data = file.read(8000)
    places = range(100, 2000, 97)
    cases = [data, *(data[:at] for at in places), *(data[:at] + bytes(9) + data[at + 9 :] for at in places)]
    quick = [parse(case) for case in cases]
    monkeypatch.setattr(part10, "_parse_plain_elements", lambda *_: None)
    assert quick == [parse(case) for case in cases]
