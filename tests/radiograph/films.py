"""Radiographs saved in the many forms that sites send."""

import imagecodecs
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from analyzers.dicom.studies import find_studies
from analyzers.phantom.files import RADIOGRAPH_WHITE, radiograph_dataset
from analyzers.radiograph.selection import choose_chests

NO_WINDOW = {"WindowCenter": None, "WindowWidth": None}
MONOCHROME1 = {"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}
CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage, "PresentationIntentType": None}


def film(picture, **attributes):
    """An adult's PA chest by its tags. An attribute of None is left out."""
    image = radiograph_dataset(picture, **{"StudyInstanceUID": "2.25.1"} | attributes)
    for keyword in (keyword for keyword, value in attributes.items() if value is None):
        delattr(image, keyword)
    return image


def film_with_values(values, **attributes):
    """A film with exactly these stored values: (rows, columns) or (rows, columns, 3)."""
    bits = 8 * values.itemsize
    layout = {"BitsAllocated": bits, "BitsStored": bits, "HighBit": bits - 1, "PixelData": values.tobytes()}
    layout["PixelRepresentation"] = int(values.dtype.kind == "i")
    if values.ndim == 3:
        layout |= {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB", "PlanarConfiguration": 0}
    return film(np.zeros(values.shape[:2]), **NO_WINDOW | layout | attributes)


def twelve_bit(picture):
    return np.rint(RADIOGRAPH_WHITE * picture).astype(np.uint16)


def eight_bit(picture):
    return np.rint(255 * picture).astype(np.uint8)


def as_jpeg(image, values, syntax, **options):
    image.PixelData = encapsulate([bytes(imagecodecs.jpeg8_encode(values, **options))])
    image["PixelData"].VR, image.file_meta.TransferSyntaxUID = "OB", syntax
    return image


def lut(entries, first, bits):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    item.add_new("LUTData", "OW", entries.tobytes())
    return item


def write(folder, *images):
    folder.mkdir(exist_ok=True)
    start = len(list(folder.iterdir()))
    paths = [folder / f"{start + n}.dcm" for n in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        pydicom.dcmwrite(path, image, enforce_file_format=True)
    return paths


def study_of(folder, *images):
    write(folder, *images)
    [study] = find_studies([folder])
    return study


def chest_of(folder, *images, force=False):
    [chest] = choose_chests(study_of(folder, *images), ["PA"], force=force).chests
    return chest
