"""A labelled case's radiograph, for training and evaluation."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from analyzers.dicom.decoding import PixelWords
from analyzers.dicom.paths import file_message
from analyzers.dicom.studies import search_paths
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.geometry import Floats
from analyzers.models.card import InputSpec
from analyzers.radiograph.greys import stretched
from analyzers.radiograph.samples import check_size, to_grey
from analyzers.radiograph.selection import choose_chests

_FORMATS_BY_SUFFIX = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".bmp": "BMP",
}


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in _FORMATS_BY_SUFFIX and not path.is_dir()


def load_radiograph(path: Path, spec: InputSpec) -> Floats:
    """Return the upright picture from 0 to 1. DICOM is judged as in service; a picture file is trusted."""
    if is_picture(path):
        return read_picture(path)
    found = search_paths([path])
    if len(found.studies) > 1:
        raise UnfitInputError(f"The folder holds {len(found.studies)} studies, and a case is one.")
    if not found.studies:
        raise UnfitInputError(next(iter(found.unreadable.values()), "The folder holds no radiograph."))
    [study] = found.studies
    if study.conflict:
        raise UnfitInputError(study.conflict)
    try:
        chests = choose_chests(study, spec.accepted_views).chests
    except NotApplicableError as error:
        raise UnfitInputError(str(error)) from error
    if len(chests) > 1:
        raise UnfitInputError(f"The study has {len(chests)} frontal chests: name the file of one.")
    return chests[0].picture


def read_picture(path: Path) -> Floats:
    try:
        with Image.open(path, formats=list(_FORMATS_BY_SUFFIX.values())) as image:
            check_size(path, image.height, image.width)
            words = _grey_words(path, ImageOps.exif_transpose(image))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, too large or not a picture"
        raise UnfitInputError(file_message(path, f"cannot be read: {cause}")) from error
    if words.min() == words.max():
        raise UnfitInputError(file_message(path, "is blank"))
    return stretched(words)


def _grey_words(path: Path, image: Image.Image) -> PixelWords:
    if image.mode in ("I", "F"):
        raise UnfitInputError(file_message(path, "has 32-bit pixels: save it with 8 or 16 bits"))
    if image.mode == "L" or image.mode.startswith("I;16"):
        return np.asarray(image).astype(np.uint16)
    return to_grey(path, np.asarray(image.convert("RGB")))
