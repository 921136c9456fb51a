"""However a radiograph is stored, the picture is the same; what cannot be read is declined by name."""

import numpy as np
import pytest
from pydicom import uid
from pydicom.pixels.processing import convert_color_space

from analyzers.errors import UnfitInputError
from tests.dicom.resave import LOSSLESS_SYNTAXES, save
from tests.radiograph.films import (
    CAPTURE,
    MONOCHROME1,
    NO_WINDOW,
    as_jpeg,
    chest_of,
    eight_bit,
    film,
    film_with_values,
    lut,
    twelve_bit,
    write,
)


def assert_shows(chest, picture, within=0.004):
    assert chest.picture.dtype == np.float32
    np.testing.assert_allclose(chest.picture, picture, atol=within)


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_each_lossless_transfer_syntax_gives_the_same_picture(tmp_path, picture, syntax):
    save([film(picture)], tmp_path, syntax)
    assert_shows(chest_of(tmp_path), picture, 0.0002)


def test_lossy_jpeg_of_twelve_bits_is_read(tmp_path, picture):
    image = as_jpeg(film(picture), twelve_bit(picture), uid.JPEGExtended12Bit, level=95, bitspersample=12)
    assert_shows(chest_of(tmp_path, image), picture, 0.02)


@pytest.mark.parametrize("shape", ["INVERSE", None])
def test_monochrome1_is_inverted_once_after_its_window(tmp_path, picture, shape):
    tags = MONOCHROME1 | {"PresentationLUTShape": shape, "WindowCenter": 1500.5, "WindowWidth": 2001}
    chest = chest_of(tmp_path, film_with_values(np.rint(2500 - 2000 * picture).astype(np.uint16), **tags))
    assert_shows(chest, picture)
    assert not chest.warnings


@pytest.mark.parametrize("tags", [("MONOCHROME1", "IDENTITY"), ("MONOCHROME2", "INVERSE")])
@pytest.mark.parametrize("is_negative", [False, True])
def test_polarity_is_judged_from_the_image_if_the_tags_disagree(tmp_path, picture, tags, is_negative):
    values = 1 - picture if is_negative else picture
    chest = chest_of(tmp_path, film(values, PhotometricInterpretation=tags[0], PresentationLUTShape=tags[1]))
    assert_shows(chest, picture)
    assert "judged from the image" in chest.warnings[0]


def test_the_first_window_applies_to_rescaled_signed_values(tmp_path, picture):
    values = np.rint(2000 * picture - 1000).astype(np.int16)
    tags = {
        "RescaleSlope": 2,
        "RescaleIntercept": 100,
        "WindowCenter": [100, 900],
        "WindowWidth": [8000, 3000],
    }
    assert_shows(chest_of(tmp_path, film_with_values(values, **tags)), 0.25 + picture / 2)


def test_the_sigmoid_voi_lut_function_is_applied(tmp_path, picture):
    chest = chest_of(tmp_path, film(picture, VOILUTFunction="SIGMOID"))
    assert_shows(chest, 1 / (1 + np.exp(2 - 4 * picture)))


@pytest.mark.parametrize(("kind", "bits"), [("<u2", 12), ("<u2", 8), ("u1", 8)])
def test_the_first_voi_lut_takes_precedence_over_a_window(tmp_path, picture, kind, bits):
    ramp = np.linspace(0, 2**bits - 1, 3000)
    luts = [lut(np.rint(ramp**2 / ramp[-1]).astype(kind), 500, bits), lut(ramp.astype(kind), 0, bits)]
    chest = chest_of(tmp_path, film(picture, VOILUTSequence=luts))
    assert_shows(chest, ((4095 * picture - 500) / 2999).clip(0, 1) ** 2)


def test_a_modality_lut_is_applied_before_the_window(tmp_path, picture):
    reversal = lut(np.arange(4096, dtype="<u2")[::-1], 0, 16)
    assert_shows(chest_of(tmp_path, film(1 - picture, ModalityLUTSequence=[reversal])), picture)


@pytest.mark.parametrize("window", [(None, None), (100, 0), (30000, 65536), (9000, 100)])
def test_without_a_usable_window_the_range_of_the_values_is_shown(tmp_path, picture, window):
    chest = chest_of(tmp_path, film(0.2 + picture / 2, WindowCenter=window[0], WindowWidth=window[1]))
    assert_shows(chest, picture)
    assert any("window hides" in warning for warning in chest.warnings) == (window[0] is not None)


def test_contrast_stretching_ignores_padding_and_unused_bits(tmp_path, picture):
    values = twelve_bit(0.5 + picture / 4)
    values[:, :6] = 0
    values[::2] |= 0x8000
    image = film_with_values(values, BitsStored=12, HighBit=11, **NO_WINDOW)
    image.add_new("PixelPaddingValue", "US", 0)
    np.testing.assert_allclose(chest_of(tmp_path, image).picture[:, 6:], picture[:, 6:], atol=0.004)


def in_colour(rgb, form):
    ybr = convert_color_space(rgb, "RGB", "YBR_FULL")
    if form == "planes":
        return film_with_values(
            rgb, PlanarConfiguration=1, PixelData=rgb.transpose(2, 0, 1).tobytes(), **CAPTURE
        )
    if form == "YBR_FULL_422":
        pairs = ybr.reshape(-1, 6)[:, [0, 3, 1, 2]]
        return film_with_values(ybr, PhotometricInterpretation=form, PixelData=pairs.tobytes(), **CAPTURE)
    if form == "JPEG":
        image = film_with_values(rgb, PhotometricInterpretation="YBR_FULL_422", **CAPTURE)
        return as_jpeg(image, rgb, uid.JPEGBaseline8Bit, level=100)
    if form == "palette":
        colours, indices = np.unique(rgb.reshape(-1, 3) @ [65536, 256, 1], return_inverse=True)
        image = film_with_values(
            indices.astype("<u2").reshape(rgb.shape[:2]), PhotometricInterpretation="PALETTE COLOR"
        )
        for name, shift in (("Red", 16), ("Green", 8), ("Blue", 0)):
            image.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [len(colours), 0, 16])
            table = (257 * (colours >> shift & 255)).astype("<u2")
            image.add_new(f"{name}PaletteColorLookupTableData", "OW", table.tobytes())
        return image
    image = (
        film_with_values(ybr, PhotometricInterpretation=form, **CAPTURE)
        if form == "YBR_FULL"
        else film_with_values(rgb, **CAPTURE)
    )
    if isinstance(form, uid.UID):
        image.compress(form)
    return image


FORMS = ["RGB", "planes", "YBR_FULL", "YBR_FULL_422", "JPEG", "palette"]


@pytest.mark.parametrize("form", [*FORMS, uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_grey_stored_as_colour_is_read_and_an_overlay_is_declined(tmp_path, picture, form):
    rgb = np.repeat(eight_bit(picture)[..., None], 3, 2)
    assert_shows(chest_of(tmp_path / "plain", in_colour(rgb, form)), picture, 0.01)
    rgb[100:108, 60:68] = (255, 40, 40)
    with pytest.raises(UnfitInputError, match="colour overlay"):
        chest_of(tmp_path / "marked", in_colour(rgb, form))


@pytest.mark.parametrize("orientation", ["LF", "RF", "LH", "RH", "FL", "FR", "HL", "HR"])
def test_patient_orientation_sets_the_chest_upright(tmp_path, picture, orientation):
    values = picture[:: -1 if "H" in orientation else 1, :: -1 if "R" in orientation else 1]
    values = values.T if orientation[0] in "FH" else values
    chest = chest_of(tmp_path, film(values, PatientOrientation=list(orientation)))
    assert_shows(chest, picture)
    assert not chest.warnings


def test_oblong_pixels_are_made_square(tmp_path, picture):
    chest = chest_of(tmp_path, film(picture.repeat(2, 1), ImagerPixelSpacing=[0.4, 0.2]))
    assert chest.picture.shape == picture.shape


@pytest.mark.parametrize(
    ("spacing", "words"), [(None, "0.4 mm pixels at the detector"), ([0.36] * 2, "0.36 mm pixels")]
)
def test_an_uncalibrated_length_is_labelled_as_at_the_detector(tmp_path, picture, spacing, words):
    assert chest_of(tmp_path, film(picture, PixelSpacing=spacing)).source.acquisition == f"PA, {words}"


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"Rows": 65535, "Columns": 65535}, "over the limit of 8192"),
        ({"Rows": 100}, "do not match its matrix"),
        ({"Rows": 0}, "pixel format that is not supported"),
        ({"BitsAllocated": 32}, "pixel format that is not supported"),
        ({"NumberOfFrames": 2, "Rows": 108}, "has 2 frames"),
        ({"PixelData": None}, "cut short"),
    ],
)
def test_an_unsupported_or_inconsistent_pixel_format_is_declined(tmp_path, picture, tags, cause):
    with pytest.raises(UnfitInputError, match=cause):
        chest_of(tmp_path, film(picture, **tags))


def test_a_frame_larger_than_its_header_says_is_not_decoded(tmp_path, picture):
    image = as_jpeg(film_with_values(eight_bit(picture)[:130]), eight_bit(picture), uid.JPEGBaseline8Bit)
    with pytest.raises(UnfitInputError, match="cannot be decoded"):
        chest_of(tmp_path, image)


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES[1:], ids=lambda syntax: syntax.keyword)
def test_a_truncated_file_is_declined_by_name(tmp_path, picture, syntax):
    [path] = save([film(picture)], tmp_path, syntax)
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(UnfitInputError, match=f'"{path.name}" is cut short'):
        chest_of(tmp_path)


def test_an_image_sent_twice_counts_once_unless_its_pixels_differ(tmp_path, picture):
    image = film(picture)
    save([image], tmp_path, uid.JPEGLSLossless)
    assert_shows(chest_of(tmp_path, image), picture)
    write(tmp_path, film(picture**2, SOPInstanceUID=image.SOPInstanceUID))
    with pytest.raises(UnfitInputError, match="UID of another image"):
        chest_of(tmp_path)
