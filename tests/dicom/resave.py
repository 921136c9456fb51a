"""Helpers that re-encode a series without changing its densities. None modifies its arguments.

save(as_enhanced(reoriented(load(folder), 5)), other_folder, JPEGLSLossless)
"""

import pickle
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from highdicom.legacy import LegacyConvertedEnhancedCTImage
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import pixel_array
from pydicom.valuerep import format_number_as_ds

ORIENTATIONS = range(8)
LOSSLESS_SYNTAXES = (
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.JPEGLosslessSV1,
)


def load(folder):
    """Return the uncompressed slices in a folder."""
    slices = [pydicom.dcmread(path) for path in sorted(Path(folder).rglob("*.dcm"))]
    for image in slices:
        if image.file_meta.TransferSyntaxUID.is_compressed:
            image.decompress(generate_instance_uid=False)
    return slices


def save(slices, folder, syntax=uid.ExplicitVRLittleEndian, suffix=".dcm", **compression):
    """Write the slices in this order and transfer syntax, after any files that are in the folder."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    start = len(list(Path(folder).iterdir()))
    paths = [Path(folder, f"IM{start + n:04}{suffix}") for n in range(len(slices))]
    for image, path in zip(_copy(slices), paths, strict=True):
        _transcode(image, syntax, compression)
        pydicom.dcmwrite(path, image, enforce_file_format=True)
    return paths


def _copy(data_sets):
    return pickle.loads(pickle.dumps(data_sets))  # several times as fast as deepcopy


def _transcode(image, syntax, compression):
    if syntax == uid.JPEGLosslessSV1:  # pydicom has no encoder
        words = np.frombuffer(image.PixelData, "<u2") & (2**image.BitsStored - 1)
        options = {"lossless": True, "predictor": 1, "bitspersample": image.BitsStored}
        frames = words.reshape(-1, image.Rows, image.Columns)
        image.PixelData = encapsulate([bytes(imagecodecs.jpeg8_encode(each, **options)) for each in frames])
        image["PixelData"].VR = "OB"
    elif syntax.is_compressed:
        image.compress(syntax, generate_instance_uid=False, **compression)
    elif syntax == uid.ExplicitVRBigEndian:
        list(image.iterall())  # decodes every value, while its byte order is still known
        image.set_original_encoding(False, False)
        image.PixelData = np.frombuffer(image.PixelData, "<u2").byteswap().tobytes()
    image.file_meta.TransferSyntaxUID = syntax


def decimals(values):
    return [format_number_as_ds(float(value)) for value in values]


def reoriented(slices, orientation):
    """Store the pixels in one of `ORIENTATIONS`: its bits flip rows, flip columns and transpose."""
    slices = _copy(slices)
    for image in slices:
        pixels, position = pixel_array(image), np.array(image.ImagePositionPatient, float)
        axes = np.array(image.ImageOrientationPatient, float).reshape(2, 3)[::-1]  # of the array's axes
        spacing = np.array(image.PixelSpacing, float)
        for axis in (axis for axis in (0, 1) if orientation >> axis & 1):
            position += axes[axis] * spacing[axis] * (pixels.shape[axis] - 1)
            pixels, axes[axis] = np.flip(pixels, axis), -axes[axis]
        if orientation & 4:
            pixels, axes, spacing = pixels.T, axes[::-1], spacing[::-1]
        image.PixelData, (image.Rows, image.Columns) = pixels.tobytes(), pixels.shape
        image.ImagePositionPatient, image.PixelSpacing = decimals(position), decimals(spacing)
        image.ImageOrientationPatient = decimals(axes[::-1].ravel())
    return slices


def rescaled(slices, slope=1.0, intercept=0.0, signed=True, bits_stored=16):
    """Encode the same densities with another rescale, which must represent them exactly."""
    slices = _copy(slices)
    lowest = -(2 ** (bits_stored - 1)) if signed else 0
    for image in slices:
        hu = pixel_array(image) * float(image.RescaleSlope) + float(image.RescaleIntercept)
        stored = (hu - intercept) / slope
        assert np.array_equal(stored, np.rint(stored).clip(lowest, lowest + 2**bits_stored - 1))
        image.PixelData = stored.astype("<i2" if signed else "<u2").tobytes()
        image.RescaleSlope, image.RescaleIntercept, image.PixelRepresentation = slope, intercept, int(signed)
        image.BitsStored, image.HighBit = bits_stored, bits_stored - 1
        image.pop("PixelPaddingValue", None)
    return slices


_GROUPS = {
    "PlanePositionSequence": ["ImagePositionPatient"],
    "PlaneOrientationSequence": ["ImageOrientationPatient"],
    "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept", "RescaleType"],
    "CTReconstructionSequence": ["ConvolutionKernel"],
    "CTXRayDetailsSequence": ["KVP"],
    "CTExposureSequence": ["CTDIvol", "ExposureInmAs"],
}


def as_enhanced(slices):
    """Return one Enhanced CT image, in a list. Groups on which all frames agree are shared."""
    enhanced, shared, frames = _copy(slices[0]), Dataset(), [Dataset() for _ in slices]
    for sequence, keywords in _GROUPS.items():
        items = [_item(**{key: image.get(key) for key in keywords if key in image}) for image in slices]
        is_shared = all(item == items[0] for item in items)
        for holder, item in zip([shared] if is_shared else frames, items, strict=False):
            setattr(holder, sequence, [item])
        for keyword in keywords:
            enhanced.pop(keyword, None)
    for frame, image in zip(frames, slices, strict=True):
        frame.FrameContentSequence = [_item(FrameAcquisitionNumber=image.get("AcquisitionNumber") or 1)]
        frame.CTImageFrameTypeSequence = [_item(FrameType=[*image.ImageType, "NONE"][:4])]
    enhanced.SOPClassUID, enhanced.SOPInstanceUID = uid.EnhancedCTImageStorage, uid.generate_uid()
    enhanced.SharedFunctionalGroupsSequence, enhanced.PerFrameFunctionalGroupsSequence = [shared], frames
    enhanced.NumberOfFrames, enhanced.PixelData = len(slices), b"".join(image.PixelData for image in slices)
    return [enhanced]


def as_legacy_converted(slices):
    """Return highdicom's Legacy Converted Enhanced CT image, in a list."""
    converted = LegacyConvertedEnhancedCTImage(
        _copy(slices),
        series_instance_uid=slices[0].SeriesInstanceUID,
        series_number=slices[0].SeriesNumber,
        sop_instance_uid=uid.generate_uid(),
        instance_number=1,
    )
    return [converted]


def _item(**values):
    item = Dataset()
    item.update(values)
    return item
