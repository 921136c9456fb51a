"""Stored values are converted to HU, and padding is never mistaken for air."""

import numpy as np
import pytest

from analyzers.dicom.decoding import to_hounsfield
from analyzers.dicom.instances import Encoding
from analyzers.errors import UnfitInputError
from analyzers.geometry import PADDING_HU
from tests.dicom.resave import as_enhanced, rescaled, save
from tests.dicom.scans import assert_is_the_clean_scan, densities, series, stack_in, volume_in

pytestmark = pytest.mark.filterwarnings("error")
CORNER, BULLA = np.s_[:, :6, :5], np.s_[:, 15:20, 15:20]


@pytest.mark.parametrize("convert", [list, as_enhanced])
def test_each_slice_has_its_own_rescale(tmp_path, convert):
    slices = [rescaled([image], 1 / (1 + n % 2), -100 * n)[0] for n, image in enumerate(series())]
    save(convert(slices), tmp_path)
    assert_is_the_clean_scan(volume_in(tmp_path))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"RescaleIntercept": None}, "no rescale"),
        ({"RescaleSlope": 0}, "no rescale"),
        ({"RescaleType": "MGML"}, 'not in HU (rescale type "MGML")'),
        ({"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7}, "16-bit"),
    ],
)
def test_one_slice_that_is_not_in_hu_is_a_defect(tmp_path, change, reason):
    slices = series(RescaleType="HU")
    slices[5].update(change)
    save(slices, tmp_path)
    assert reason in stack_in(tmp_path).defect


@pytest.mark.parametrize(("origin", "is_hu"), [("ORIGINAL", True), ("DERIVED", False)])
def test_an_unspecified_unit_is_hu_only_in_an_original_image(tmp_path, origin, is_hu):
    save(series(RescaleType="US", ImageType=[origin, "PRIMARY", "AXIAL"]), tmp_path)
    assert (stack_in(tmp_path).defect is None) == is_hu


@pytest.mark.parametrize(("signed", "intercept"), [(True, 0), (False, -1024)])
@pytest.mark.parametrize("high_bit", [11, 15])
def test_unused_bits_are_masked_and_the_sign_extended(tmp_path, signed, intercept, high_bit):
    slices = rescaled(series(), 1, intercept, signed, bits_stored=12)
    for image in slices:
        bits = np.frombuffer(image.PixelData, "<u2") & 0x0FFF
        image.PixelData = (bits | 0x5000 if high_bit == 11 else bits << 4 | 0x5).tobytes()
        image.HighBit = high_bit
    save(slices, tmp_path)
    assert_is_the_clean_scan(volume_in(tmp_path))


def test_densities_beyond_16_bits_saturate(tmp_path):
    hu = densities()
    hu[BULLA] = -1025  # all bits set
    save(series(hu, PixelRepresentation=0), tmp_path)
    assert (volume_in(tmp_path).hu[BULLA] == 32767).all()


@pytest.mark.parametrize(
    "mistake", [{"RescaleIntercept": 0}, {"RescaleIntercept": -2048}, {"PixelRepresentation": 0}]
)
def test_a_scan_whose_air_is_far_from_minus_1000_is_declined(tmp_path, mistake):
    hu = np.full_like(densities(), -1000)
    hu[:, 5:25, 5:30] = 40
    slices = rescaled(series(hu)) if "PixelRepresentation" in mistake else series(hu)
    for image in slices:
        image.update(mistake)
    save(slices, tmp_path)
    with pytest.raises(UnfitInputError, match="air is far from −1000"):
        volume_in(tmp_path)


def test_a_small_field_with_no_air_is_read(tmp_path):
    save(series(hu := densities() // 10 + 60), tmp_path)
    np.testing.assert_array_equal(volume_in(tmp_path).hu, hu)


def assert_only_the_corner_is_padding(folder, hu):
    hu[CORNER] = PADDING_HU
    np.testing.assert_array_equal(volume_in(folder).hu, hu)


@pytest.mark.parametrize("padding_hu", [-1500, -2000, -3024, -32768])
def test_undeclared_values_far_below_air_are_padding(tmp_path, padding_hu):
    hu = densities()
    hu[CORNER], hu[BULLA] = padding_hu, -1100
    save(series(hu), tmp_path)
    assert_only_the_corner_is_padding(tmp_path, hu)


@pytest.mark.parametrize(
    ("padding_hu", "vr", "declared"),
    [(-1024, "SS", 0), (-1124, "SS", -100), (-1124, "US", 65436), (3071, "SS", 4095)],
)
def test_a_declared_value_is_padding_only_where_it_reaches_the_edge(tmp_path, padding_hu, vr, declared):
    hu = densities()
    hu[CORNER] = hu[BULLA] = padding_hu
    for image in (slices := series(hu)):
        image.add_new("PixelPaddingValue", vr, declared)
    save(slices, tmp_path)
    assert_only_the_corner_is_padding(tmp_path, hu)


def test_a_declared_range_is_padding(tmp_path):
    hu = densities()
    hu[CORNER] = [-1074, -1060, -1050, -1040, -1034]
    for image in (slices := series(hu)):
        image.add_new("PixelPaddingValue", "SS", -10)
        image.add_new("PixelPaddingRangeLimit", "SS", -50)
    save(slices, tmp_path)
    assert_only_the_corner_is_padding(tmp_path, hu)


@pytest.mark.parametrize("intercept", [0, -1024, -8192, -32767, 1000, -40_000, -1024.25])
@pytest.mark.parametrize(("bits", "signed"), [(12, False), (12, True), (16, False), (16, True)])
def test_every_stored_value_becomes_its_density(bits, signed, intercept):
    encoding = Encoding(1, 16, bits, bits - 1, signed, 1.0, intercept, "HU", ())
    for stored in np.split(np.arange(2**bits) - signed * 2 ** (bits - 1), 16):
        hu = np.rint(stored + intercept).clip(max=32767)
        expected = np.where(hu <= -1400, PADDING_HU, hu)
        assert np.array_equal(to_hounsfield(stored.astype(np.uint16), encoding), expected)
