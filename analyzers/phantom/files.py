"""Writing the phantom as DICOM: CT Image instances (PS3.3 A.3), and a PA radiograph as DX (A.26)."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.valuerep import format_number_as_ds
from scipy import ndimage

from analyzers.geometry import PADDING_HU, Floats, Volume

if TYPE_CHECKING:
    from analyzers.phantom.pair import PhantomPair

PIXEL_MM = 0.4
RADIOGRAPH_WHITE = 4095
_TABLE_Y_MM = 127.0  # everything behind this is the scanner's table
_BONE_HU, _BONE_GAIN = 110, 1.5  # bone attenuates more at a radiograph's beam energy than at a CT's
_DENSITY_CURVE = ((0, 25, 70, 110, 160, 215, 290, 400), (0.02, 0.06, 0.14, 0.3, 0.56, 0.76, 0.9, 1))

# The manufacturer must differ from the product's, or a node would mistake the images for its own results.
_COMMON_ATTRIBUTES: dict[str, object] = {
    "SpecificCharacterSet": "ISO_IR 192",
    "PatientName": "PHANTOM^CHEST",
    "PatientID": "PHANTOM-001",
    "PatientBirthDate": "19600101",
    "PatientSex": "O",
    "StudyID": "1",
    "ReferringPhysicianName": "",
    "Manufacturer": "Synthetic",
    "ManufacturerModelName": "Chest phantom",
    "SeriesDescription": "Chest",
    "BodyPartExamined": "CHEST",
    "SamplesPerPixel": 1,
    "PhotometricInterpretation": "MONOCHROME2",
    "BitsAllocated": 16,
    "RescaleIntercept": 0,
    "RescaleSlope": 1,
}
CT_ATTRIBUTES = _COMMON_ATTRIBUTES | {
    "SOPClassUID": uid.CTImageStorage,
    "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
    "StudyDescription": "CT chest, inspiration and expiration",
    "AccessionNumber": "PHANTOM001",
    "Modality": "CT",
    "SeriesNumber": 2,
    "PatientPosition": "HFS",
    "PositionReferenceIndicator": "",
    "AcquisitionNumber": 1,
    "KVP": 120,
    "ConvolutionKernel": "STANDARD",
    "BitsStored": 16,
    "HighBit": 15,
    "PixelRepresentation": 1,
    "RescaleType": "HU",
    "WindowCenter": -600,
    "WindowWidth": 1500,
}
_DX_ATTRIBUTES = _COMMON_ATTRIBUTES | {
    "SOPClassUID": uid.DigitalXRayImageStorageForPresentation,
    "ImageType": ["ORIGINAL", "PRIMARY"],
    "StudyDescription": "Chest radiograph",
    "AccessionNumber": "PHANTOM002",
    "Modality": "DX",
    "PresentationIntentType": "FOR PRESENTATION",
    "SeriesNumber": 1,
    "InstanceNumber": 1,
    "ViewPosition": "PA",
    "ImageLaterality": "U",
    "PatientOrientation": ["L", "F"],
    "PositionerType": "",
    "DetectorType": "",
    "AcquisitionContextSequence": [],
    "ImagerPixelSpacing": [PIXEL_MM, PIXEL_MM],
    "BitsStored": 12,
    "HighBit": 11,
    "PixelRepresentation": 0,
    "PixelIntensityRelationship": "LOG",
    "PixelIntensityRelationshipSign": -1,
    "RescaleType": "US",
    "WindowCenter": (RADIOGRAPH_WHITE + 1) // 2,
    "WindowWidth": RADIOGRAPH_WHITE + 1,
    "PresentationLUTShape": "IDENTITY",
    "LossyImageCompression": "00",
    "BurnedInAnnotation": "NO",
}


def write_study(pair: "PhantomPair", folder: Path | str, **dicom_attributes: object) -> list[Path]:
    """Write one study, with its series in `inspiration/` and `expiration/`. Attributes apply to both."""
    study, paths = _new_study() | {"FrameOfReferenceUID": uid.generate_uid(None)}, []
    for number, phase, volume in ((2, "inspiration", pair.inspiration), (3, "expiration", pair.expiration)):
        series = {"SeriesNumber": number, "SeriesDescription": f"Chest {phase}"}
        paths += write_series(volume, Path(folder, phase), **(study | series | dicom_attributes))
    return paths


def write_series(volume: Volume, folder: Path | str, **dicom_attributes: object) -> list[Path]:
    """Write a series, lowest slice first. Attributes, by DICOM keyword, override any element."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    image = _new_image(CT_ATTRIBUTES | _new_series(volume))
    if (volume.hu == PADDING_HU).any():
        image.add_new("PixelPaddingValue", "SS", PADDING_HU)
    paths = [Path(folder, f"{index + 1:04}.dcm") for index in range(len(volume.hu))]
    for index, path in enumerate(paths):
        _set_attributes(image, _new_slice(volume, index) | dicom_attributes)
        image.save_as(path, enforce_file_format=True)
    return paths


def write_radiograph(pair: "PhantomPair", folder: Path | str, **dicom_attributes: object) -> Path:
    """Write a study of one image. Attributes, by DICOM keyword, override any element."""
    image = radiograph_dataset(project_radiograph(pair), **dicom_attributes)
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, f"{image.SOPInstanceUID}.dcm")
    image.save_as(path, enforce_file_format=True)
    return path


def radiograph_dataset(picture: Floats, **dicom_attributes: object) -> Dataset:
    """Return a DX image of an adult's PA chest, from a picture with values from 0 to 1."""
    image, chest = _new_image(_DX_ATTRIBUTES), Dataset()
    chest.CodeValue, chest.CodingSchemeDesignator, chest.CodeMeaning = "816094009", "SCT", "Chest"
    image.AnatomicRegionSequence = [chest]
    image.SeriesInstanceUID, image.SOPInstanceUID = uid.generate_uid(None), uid.generate_uid(None)
    image.Rows, image.Columns = picture.shape
    image.PixelData = np.rint(RADIOGRAPH_WHITE * picture).astype("<u2").tobytes()
    _set_attributes(image, dicom_attributes)
    return image


def project_radiograph(pair: "PhantomPair") -> Floats:
    """Project the inspiratory scan to a processed radiograph, from 0 for black to 1 for white."""
    hu, grid = pair.inspiration.hu, pair.inspiration.grid
    z_mm, y_mm, x_mm = grid.spacing_zyx_mm
    patient = hu[::-1, : int((_TABLE_Y_MM - grid.to_lps_mm((0, 0, 0))[1]) / y_mm)].astype(np.float32)
    water_mm = (patient + 1000 + _BONE_GAIN * (patient - _BONE_HU).clip(min=0)).sum(1) * y_mm / 1000
    # Unsharp masking, as in a processed radiograph, which shows detail in both dense and clear areas.
    water_mm += 0.7 * (water_mm - ndimage.gaussian_filter(water_mm, (12 / z_mm, 12 / x_mm)))
    size = round(hu.shape[2] * x_mm / PIXEL_MM), round(hu.shape[0] * z_mm / PIXEL_MM)
    enlarged = np.asarray(Image.fromarray(water_mm).resize(size, Image.Resampling.BICUBIC))
    noise = np.random.default_rng(0).normal(0, 0.006, enlarged.shape)
    return np.asarray((np.interp(enlarged, *_DENSITY_CURVE) + noise).clip(0, 1), np.float32)


def _new_image(attributes: dict[str, object]) -> Dataset:
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    _set_attributes(image, attributes | _new_study())
    return image


def _set_attributes(image: Dataset, attributes: dict[str, object]) -> None:
    for keyword, value in attributes.items():
        setattr(image, keyword, value)


def _new_study() -> dict[str, object]:
    now = datetime.now()
    date, time = f"{now:%Y%m%d}", f"{now:%H%M%S}"
    return {"StudyInstanceUID": uid.generate_uid(None), "StudyDate": date, "StudyTime": time}


def _new_series(volume: Volume) -> dict[str, object]:
    _, along_column, along_row = volume.grid.axes_lps
    return {
        "SeriesInstanceUID": uid.generate_uid(None),
        "FrameOfReferenceUID": uid.generate_uid(None),
        "Rows": volume.hu.shape[1],
        "Columns": volume.hu.shape[2],
        "SliceThickness": _decimals(volume.grid.spacing_zyx_mm[0]),
        "PixelSpacing": _decimals(*volume.grid.spacing_zyx_mm[1:]),
        "ImageOrientationPatient": _decimals(*along_row, *along_column),
    }


def _new_slice(volume: Volume, index: int) -> dict[str, object]:
    return {
        "SOPInstanceUID": uid.generate_uid(None),
        "InstanceNumber": index + 1,
        "ImagePositionPatient": _decimals(*volume.grid.to_lps_mm((index, 0, 0))),
        "PixelData": volume.hu[index].astype("<i2").tobytes(),
    }


def _decimals(*values: float) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]
