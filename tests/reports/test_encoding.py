import pytest
from pydicom import DataElement, config
from pydicom.datadict import dictionary_VR
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element

from sr_templates.encoding import UTF_8, item


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("PatientName", "Müller^Jürgen=山田^太郎"),
        ("TextValue", "Odd"),
        ("ImageType", ("DERIVED", "PRIMARY")),
        ("PatientOrientation", None),
        ("ReferencedSOPInstanceUID", "1.2.é"),
        ("PixelSpacing", (0.75, 2.0)),
        ("NumericValue", 5),
        ("NumberOfFrames", 120),
        ("Rows", 512),
        ("DimensionIndexValues", (3, 70_000)),
        ("GraphicData", (0.5, 255.5)),
        ("FloatingPointValue", 1 / 3),
        ("DimensionIndexPointer", (0x0062, 0x000B)),
    ],
)
def test_an_element_has_the_bytes_that_pydicom_gives_it(keyword, value):
    expected, vr = DicomBytesIO(), dictionary_VR(keyword)
    expected.is_little_endian, expected.is_implicit_VR = True, False
    values = list(value) if isinstance(value, tuple) and vr != "AT" else value
    write_data_element(expected, DataElement(keyword, vr, values, validation_mode=config.IGNORE), [UTF_8])

    assert item(**{keyword: value}) == expected.getvalue()
