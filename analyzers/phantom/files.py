"""Write volumes as a scanner would: one CT Image instance a slice (PS3.3 A.3)."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid
from pydicom.valuerep import format_number_as_ds

from analyzers.volumes import PADDING_HU, Volume

if TYPE_CHECKING:
    from analyzers.phantom.pair import PhantomPair

# The manufacturer is not the product's, or a node would take the images for its own results.
PATIENT: dict[str, object] = {
    "SpecificCharacterSet": "ISO_IR 192",
    "PatientName": "PHANTOM^CHEST",
    "PatientID": "PHANTOM-001",
    "PatientBirthDate": "19600101",
    "PatientSex": "O",
    "StudyID": "1",
    "ReferringPhysicianName": "",
    "Manufacturer": "Synthetic",
    "ManufacturerModelName": "Chest phantom",
}
FIXED_ATTRIBUTES = PATIENT | {
    "SOPClassUID": CTImageStorage,
    "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
    "StudyDescription": "CT chest, inspiration and expiration",
    "AccessionNumber": "PHANTOM001",
    "Modality": "CT",
    "SeriesNumber": 2,
    "SeriesDescription": "Chest",
    "BodyPartExamined": "CHEST",
    "PatientPosition": "HFS",
    "PositionReferenceIndicator": "",
    "AcquisitionNumber": 1,
    "KVP": 120,
    "ConvolutionKernel": "STANDARD",
    "SamplesPerPixel": 1,
    "PhotometricInterpretation": "MONOCHROME2",
    "BitsAllocated": 16,
    "BitsStored": 16,
    "HighBit": 15,
    "PixelRepresentation": 1,
    "RescaleIntercept": 0,
    "RescaleSlope": 1,
    "RescaleType": "HU",
    "WindowCenter": -600,
    "WindowWidth": 1500,
}


def write_study(pair: "PhantomPair", folder: Path | str, **dicom_attributes: object) -> list[Path]:
    """Write one study, with its series in `inspiration/` and `expiration/`. Attributes apply to both."""
    study, paths = new_study() | {"FrameOfReferenceUID": generate_uid(None)}, []
    for number, (phase, volume) in enumerate(
        {"inspiration": pair.inspiration, "expiration": pair.expiration}.items(), 2
    ):
        series = {"SeriesNumber": number, "SeriesDescription": f"Chest {phase}"}
        paths += write_series(volume, Path(folder, phase), **(study | series | dicom_attributes))
    return paths


def write_series(volume: Volume, folder: Path | str, **dicom_attributes: object) -> list[Path]:
    """Write a series, lowest slice first. Attributes, by DICOM keyword, override any element."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    set_attributes(image, FIXED_ATTRIBUTES | new_study() | _new_series(volume))
    if (volume.hu == PADDING_HU).any():
        image.add_new("PixelPaddingValue", "SS", PADDING_HU)
    paths = [Path(folder, f"{index + 1:04}.dcm") for index in range(len(volume.hu))]
    for index, path in enumerate(paths):
        set_attributes(image, _new_slice(volume, index) | dicom_attributes)
        image.save_as(path, enforce_file_format=True)
    return paths


def set_attributes(image: Dataset, attributes: dict[str, object]) -> None:
    for keyword, value in attributes.items():
        setattr(image, keyword, value)


def new_study() -> dict[str, object]:
    now = datetime.now()
    return {
        "StudyInstanceUID": generate_uid(None),
        "StudyDate": f"{now:%Y%m%d}",
        "StudyTime": f"{now:%H%M%S}",
    }


def _new_series(volume: Volume) -> dict[str, object]:
    _, along_column, along_row = volume.grid.axes_lps
    return {
        "SeriesInstanceUID": generate_uid(None),
        "FrameOfReferenceUID": generate_uid(None),
        "Rows": volume.hu.shape[1],
        "Columns": volume.hu.shape[2],
        "SliceThickness": _decimals(volume.grid.spacing_zyx_mm[0]),
        "PixelSpacing": _decimals(*volume.grid.spacing_zyx_mm[1:]),
        "ImageOrientationPatient": _decimals(*along_row, *along_column),
    }


def _new_slice(volume: Volume, index: int) -> dict[str, object]:
    return {
        "SOPInstanceUID": generate_uid(None),
        "InstanceNumber": index + 1,
        "ImagePositionPatient": _decimals(*volume.grid.to_lps_mm((index, 0, 0))),
        "PixelData": volume.hu[index].astype("<i2").tobytes(),
    }


def _decimals(*values: float) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]
