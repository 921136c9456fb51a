"""A standing PA radiograph of the phantom, as a DX Image instance (PS3.3 A.26)."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import DigitalXRayImageStorageForPresentation, ExplicitVRLittleEndian, generate_uid
from scipy import ndimage

from analyzers.geometry import Floats
from analyzers.phantom.files import PATIENT, new_study, set_attributes

if TYPE_CHECKING:
    from analyzers.phantom.pair import PhantomPair

PIXEL_MM = 0.4
WHITE = 4095
_TABLE_Y_MM = 127.0  # nothing behind this is the patient
_BONE_HU, _BONE_GAIN = 110, 1.5  # calcium stops more of a radiograph's beam than of a CT's
_DENSITY_CURVE = ((0, 25, 70, 110, 160, 215, 290, 400), (0.02, 0.06, 0.14, 0.3, 0.56, 0.76, 0.9, 1))

_ATTRIBUTES: dict[str, object] = {
    "SOPClassUID": DigitalXRayImageStorageForPresentation,
    "ImageType": ["ORIGINAL", "PRIMARY"],
    "StudyDescription": "Chest radiograph",
    "AccessionNumber": "PHANTOM002",
    "Modality": "DX",
    "PresentationIntentType": "FOR PRESENTATION",
    "SeriesNumber": 1,
    "SeriesDescription": "Chest",
    "InstanceNumber": 1,
    "BodyPartExamined": "CHEST",
    "ViewPosition": "PA",
    "ImageLaterality": "U",
    "PatientOrientation": ["L", "F"],
    "PositionerType": "",
    "DetectorType": "",
    "AcquisitionContextSequence": [],
    "ImagerPixelSpacing": [PIXEL_MM, PIXEL_MM],
    "SamplesPerPixel": 1,
    "PhotometricInterpretation": "MONOCHROME2",
    "BitsAllocated": 16,
    "BitsStored": 12,
    "HighBit": 11,
    "PixelRepresentation": 0,
    "PixelIntensityRelationship": "LOG",
    "PixelIntensityRelationshipSign": -1,
    "RescaleIntercept": 0,
    "RescaleSlope": 1,
    "RescaleType": "US",
    "WindowCenter": (WHITE + 1) // 2,
    "WindowWidth": WHITE + 1,
    "PresentationLUTShape": "IDENTITY",
    "LossyImageCompression": "00",
    "BurnedInAnnotation": "NO",
}


def write_radiograph(pair: "PhantomPair", folder: Path | str, **dicom_attributes: object) -> Path:
    """Write a study of one image. Attributes, by DICOM keyword, override any element."""
    image = as_dataset(project(pair), **dicom_attributes)
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, f"{image.SOPInstanceUID}.dcm")
    image.save_as(path, enforce_file_format=True)
    return path


def as_dataset(picture: Floats, **dicom_attributes: object) -> Dataset:
    """Return a picture from 0 to 1 as an adult's PA chest."""
    image, chest = Dataset(), Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    chest.CodeValue, chest.CodingSchemeDesignator, chest.CodeMeaning = "816094009", "SCT", "Chest"
    image.AnatomicRegionSequence = [chest]
    image.SeriesInstanceUID, image.SOPInstanceUID = generate_uid(None), generate_uid(None)
    image.Rows, image.Columns = picture.shape
    image.PixelData = np.rint(WHITE * picture).astype("<u2").tobytes()
    set_attributes(image, PATIENT | new_study() | _ATTRIBUTES | dicom_attributes)
    return image


def project(pair: "PhantomPair") -> Floats:
    """Return the inspiration as a processed radiograph, from 0 for black to 1 for white."""
    hu, grid = pair.inspiration.hu, pair.inspiration.grid
    z_mm, y_mm, x_mm = grid.spacing_zyx_mm
    patient = hu[::-1, : int((_TABLE_Y_MM - grid.to_lps_mm((0, 0, 0))[1]) / y_mm)].astype(np.float32)
    water_mm = (patient + 1000 + _BONE_GAIN * (patient - _BONE_HU).clip(min=0)).sum(1) * y_mm / 1000
    # Radiographs are shown with their broad shadows flattened, so that detail shows in all of them.
    water_mm += 0.7 * (water_mm - ndimage.gaussian_filter(water_mm, (12 / z_mm, 12 / x_mm)))
    size = round(hu.shape[2] * x_mm / PIXEL_MM), round(hu.shape[0] * z_mm / PIXEL_MM)
    enlarged = np.asarray(Image.fromarray(water_mm).resize(size, Image.Resampling.BICUBIC))
    mottle = np.random.default_rng(0).normal(0, 0.006, enlarged.shape)
    return np.asarray((np.interp(enlarged, *_DENSITY_CURVE) + mottle).clip(0, 1), np.float32)
