"""Which files may be radiographs, from what the listener knows of them."""

from dataclasses import dataclass

from pydicom import uid

from analyzers.dicom.age import read_age_years, read_stated_age_years
from analyzers.dicom.headers import Header, find_word
from analyzers.dicom.instances import Instance

_RADIOGRAPH_CLASSES = (
    uid.ComputedRadiographyImageStorage,
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
)
_CAPTURE_CLASSES = (
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
)
_RADIOGRAPHY = ("CR", "DX", "DR", "RG")
_UNSTATED = ("", "OT", "SC")  # as film scanners and importers write


def says_radiograph(instance: Instance) -> bool:
    is_captured = instance.sop_class_uid in _CAPTURE_CLASSES and instance.modality in _RADIOGRAPHY
    return is_captured or instance.sop_class_uid in _RADIOGRAPH_CLASSES


def may_be_radiograph(instance: Instance) -> bool:
    is_unstated = instance.sop_class_uid in _CAPTURE_CLASSES and instance.modality in _UNSTATED
    return not instance.is_own_result and (is_unstated or says_radiograph(instance))


# MERGED: What a radiograph's header claims. Any of it may be absent or wrong.


LATERAL, OBLIQUE, DECUBITUS = "lateral", "oblique", "decubitus"

_VIEWS_BY_WORDS = {
    "LLD|RLD|DECUB[A-Z]*": DECUBITUS,
    "LL|RL|LAT|LATERAL": LATERAL,
    "RLO|LLO|LAO|RAO|LPO|RPO|OBL|OBLIQUE": OBLIQUE,
    "PA|P A|POSTERO ?ANTERIOR": "PA",
    "AP|A P|ANTERO ?POSTERIOR": "AP",
}
_CHEST = "CHEST[A-Z]*|THORAX|TORAX|LUNGS?|CXR"
# Sites write the chest in many languages, so only a part that is known to be another counts as one.
_OTHER_PARTS = (
    "ABDOMEN(PELVIS)?|KUB|PELVIS|HIP|FEMUR|THIGH|KNEE|PATELLA|LEG|TIBIA|ANKLE|CALCANEUS|FOOT|TOE|EXTREMITY|"
    "SHOULDER|CLAVICLE|SCAPULA|HUMERUS|ARM|ELBOW|FOREARM|WRIST|HAND|FINGER|THUMB|SKULL|HEAD|JAW|NECK|"
    "[CTLS]{0,2}SPINE|COCCYX|BREAST"
)
_SUBTRACTED = "SUBTRACT(ION|ED)|BONES?|SOFT TISSUE"
_ADULT_FIELD_MM = 280  # each side; a newborn's chest is about 100 mm wide, on a plate of up to 240 × 300 mm


@dataclass(frozen=True)
class RadiographTags:
    view: str | None  # PA, AP, or one of the words above
    is_chest: bool
    other_part: str | None
    age_years: float | None
    is_for_processing: bool
    is_subtracted: bool  # a dual-energy or bone-suppressed image


def read_radiograph_tags(header: Header) -> RadiographTags:
    description = header.text("SeriesDescription")
    part = f"{header.code('BodyPartExamined')} {_meaning(header, 'AnatomicRegionSequence')}"
    other_part = None if find_word(_CHEST, part) else find_word(_OTHER_PARTS, part)
    return RadiographTags(
        view=_view(header, description),
        is_chest=not other_part and bool(find_word(_CHEST, f"{part} {description}")),
        other_part=other_part,
        age_years=read_age_years(header, may_be_newborn=_may_be_newborn(header)),
        is_for_processing=header.code("PresentationIntentType").upper() == "FOR PROCESSING"
        or header.code("SOPClassUID") == uid.DigitalXRayImageStorageForProcessing,
        is_subtracted=bool(find_word(_SUBTRACTED, f"{header.code('ImageType')} {description}")),
    )


def _may_be_newborn(header: Header) -> bool:
    """Only a stated age and an image of an adult's size, together, rule it out."""
    spacing_mm = header.numbers("PixelSpacing") or header.numbers("ImagerPixelSpacing")
    if len(spacing_mm) != 2 or read_stated_age_years(header) is None:
        return True
    rows, columns = header.binary("Rows") or 0, header.binary("Columns") or 0
    return min(rows * spacing_mm[0], columns * spacing_mm[1]) < _ADULT_FIELD_MM


def _view(header: Header, description: str) -> str | None:
    for text in (header.code("ViewPosition"), _meaning(header, "ViewCodeSequence")):
        if views := _views_in(text):
            return views[0]
    # A description may name the whole examination: "Chest PA and lateral", or "Chest PA and side".
    views = _views_in(description)
    return views[0] if len(views) == 1 else None


def _views_in(text: str) -> list[str]:
    return [view for words, view in _VIEWS_BY_WORDS.items() if find_word(words, text)]


def _meaning(header: Header, sequence: str) -> str:
    return " ".join(item.code("CodeMeaning") for item in header.items(sequence)[:1])
