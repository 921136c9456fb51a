"""Radiographs for training."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from analyzers.errors import UnfitInputError
from analyzers.models.card import InputSpec
from parenchyma.training.preprocessing import load_radiograph
from tests.radiograph.films import eight_bit, film, twelve_bit, write

SPEC = InputSpec(kind="radiograph", shape=(64, 64), accepted_views=("PA",))


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "L"), ("a.PNG", "RGBA"), ("a.png", "P"), ("a.jpg", "RGB"), ("a.png", None), ("a.tif", None)],
)
def test_a_picture_file_of_8_or_16_bits_gives_the_picture(tmp_path, picture, name, mode):
    image = (
        Image.fromarray(eight_bit(picture)).convert(mode) if mode else Image.fromarray(twelve_bit(picture))
    )
    image.save(tmp_path / name, **{"quality": 100} if name == "a.jpg" else {})
    np.testing.assert_allclose(load_radiograph(tmp_path / name, SPEC), picture, atol=0.01)


def test_a_picture_is_turned_as_its_exif_says(tmp_path, picture):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Image.fromarray(eight_bit(picture)[::-1, ::-1]).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_allclose(load_radiograph(tmp_path / "a.png", SPEC), picture, atol=0.01)


def test_a_truncated_missing_blank_or_huge_picture_is_declined_by_name(tmp_path, picture):
    Image.fromarray(eight_bit(picture)).save(cut := tmp_path / "cut.png")
    cut.write_bytes(cut.read_bytes()[:-2000])
    Image.new("L", (9000, 2)).save(tmp_path / "huge.png")
    Image.new("L", (200, 200)).save(tmp_path / "blank.png")
    for name, cause in {
        "cut": "damaged",
        "missing": "No such file",
        "blank": "is blank",
        "huge": "limit",
    }.items():
        with pytest.raises(UnfitInputError, match=f'"{name}.png".*{cause}'):
            load_radiograph(tmp_path / f"{name}.png", SPEC)


def test_a_study_folder_gives_its_one_frontal_chest(tmp_path, picture, lateral):
    pa, side = write(tmp_path, film(picture), film(lateral))
    for path in (pa, tmp_path):
        np.testing.assert_allclose(load_radiograph(path, SPEC), picture, atol=0.001)
    with pytest.raises(UnfitInputError, match="lateral"):
        load_radiograph(side, SPEC)
    write(tmp_path, film(picture))
    with pytest.raises(UnfitInputError, match="2 frontal chests"):
        load_radiograph(tmp_path, SPEC)
