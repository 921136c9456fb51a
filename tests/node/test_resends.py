import pytest

from analyzers.dicom.instances import read_instance
from node.intake.duplicates import is_same_image
from tests.dicom import resave


@pytest.fixture(scope="module")
def image(phantom_folder):
    return resave.load(phantom_folder / "inspiration")[70]


@pytest.mark.parametrize("syntax", resave.LOSSLESS_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_an_image_is_itself_in_any_lossless_syntax_and_not_once_a_pixel_changes(image, tmp_path, syntax):
    (changed,) = resave.rescaled([image])
    changed.PixelData = b"\x01\x01" + changed.PixelData[2:]
    paths = [*resave.save([image], tmp_path), *resave.save([image, changed], tmp_path, syntax)]
    first, same, other = map(read_instance, paths)
    assert (is_same_image(first, same), is_same_image(first, other)) == (True, False)
