"""What the DICOM tags say about a radiograph. Any tag may be absent or wrong.

The listening process imports this module, so it must not import torch.
"""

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
_RADIOGRAPHY_MODALITIES = ("CR", "DX", "DR", "RG")
_GENERIC_MODALITIES = ("", "OT", "SC")  # written by film scanners and import tools

_VIEWS_BY_PATTERN = {
    "LLD|RLD|DECUB[A-Z]*": "decubitus",
    "LL|RL|LAT|LATERAL": "lateral",
    "RLO|LLO|LAO|RAO|LPO|RPO|OBL|OBLIQUE": "oblique",
    "PA|P A|POSTERO ?ANTERIOR": "PA",
    "AP|A P|ANTERO ?POSTERIOR": "AP",
}
_CHEST = "CHEST[A-Z]*|THORAX|TORAX|LUNGS?|CXR"
# Sites name the chest in many languages, so an unknown body part is not taken to be another one.
_OTHER_BODY_PARTS = (
    "ABDOMEN(PELVIS)?|KUB|PELVIS|HIP|FEMUR|THIGH|KNEE|PATELLA|LEG|TIBIA|ANKLE|CALCANEUS|FOOT|TOE|EXTREMITY|"
    "SHOULDER|CLAVICLE|SCAPULA|HUMERUS|ARM|ELBOW|FOREARM|WRIST|HAND|FINGER|THUMB|SKULL|HEAD|JAW|NECK|"
    "[CTLS]{0,2}SPINE|COCCYX|BREAST"
)
_SUBTRACTED = "SUBTRACT(ION|ED)|BONES?|SOFT TISSUE"
_ADULT_FIELD_MM = 280  # each side; a newborn's chest is about 100 mm wide, on a plate of up to 240 × 300 mm


@dataclass(frozen=True)
class RadiographTags:
    view: str | None  # "PA", "AP", "lateral", "oblique" or "decubitus"
    is_chest: bool
    other_body_part: str | None  # set if the tags name a body part that is not the chest
    age_years: float | None
    is_for_processing: bool
    is_subtracted: bool  # a dual-energy or bone-suppressed image


def is_labelled_radiograph(instance: Instance) -> bool:
    is_captured = instance.sop_class_uid in _CAPTURE_CLASSES and instance.modality in _RADIOGRAPHY_MODALITIES
    return is_captured or instance.sop_class_uid in _RADIOGRAPH_CLASSES


def may_be_radiograph(instance: Instance) -> bool:
    is_generic = instance.sop_class_uid in _CAPTURE_CLASSES and instance.modality in _GENERIC_MODALITIES
    return not instance.is_own_result and (is_generic or is_labelled_radiograph(instance))


def names_other_body_part(text: str) -> bool:
    return bool(find_word(_OTHER_BODY_PARTS, text)) and not find_word(_CHEST, text)


def read_radiograph_tags(header: Header) -> RadiographTags:
    description = header.text("SeriesDescription")
    body_part = f"{header.code('BodyPartExamined')} {_code_meaning(header, 'AnatomicRegionSequence')}"
    other_body_part = None if find_word(_CHEST, body_part) else find_word(_OTHER_BODY_PARTS, body_part)
    return RadiographTags(
        view=_read_view(header, description),
        is_chest=not other_body_part and bool(find_word(_CHEST, f"{body_part} {description}")),
        other_body_part=other_body_part,
        age_years=read_age_years(header, may_be_newborn=_may_be_newborn(header)),
        is_for_processing=header.code("PresentationIntentType").upper() == "FOR PROCESSING"
        or header.code("SOPClassUID") == uid.DigitalXRayImageStorageForProcessing,
        is_subtracted=bool(find_word(_SUBTRACTED, f"{header.code('ImageType')} {description}")),
    )


def _may_be_newborn(header: Header) -> bool:
    """A newborn is ruled out only if the header states an age and the field of view is adult-sized."""
    spacing_mm = header.numbers("PixelSpacing") or header.numbers("ImagerPixelSpacing")
    if len(spacing_mm) != 2 or read_stated_age_years(header) is None:
        return True
    rows, columns = header.binary("Rows") or 0, header.binary("Columns") or 0
    return min(rows * spacing_mm[0], columns * spacing_mm[1]) < _ADULT_FIELD_MM


def _read_view(header: Header, description: str) -> str | None:
    for text in (header.code("ViewPosition"), _code_meaning(header, "ViewCodeSequence")):
        if views := _views_in(text):
            return views[0]
    # A description that names several views, like "Chest PA and lateral", describes the whole examination.
    views = _views_in(description)
    return views[0] if len(views) == 1 else None


def _views_in(text: str) -> list[str]:
    return [view for pattern, view in _VIEWS_BY_PATTERN.items() if find_word(pattern, text)]


def _code_meaning(header: Header, sequence: str) -> str:
    return " ".join(item.code("CodeMeaning") for item in header.items(sequence)[:1])
