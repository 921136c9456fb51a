"""A compact record of one DICOM file and its CT slices. A cohort can have half a million files.

The node's ledger stores digests of `repr(Instance.slices)` and of the fields of `Patient`. Renaming these
classes, or changing their fields, would make every stored image look like a corrected one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path

from pydicom import uid
from pydicom.datadict import dictionary_description

from analyzers.dicom.age import read_age_years
from analyzers.dicom.headers import Header, interned, without_pydicom_warnings
from analyzers.dicom.part10 import CUT_SHORT, ParsedFile, PixelLocation, UnreadableFileError, parse_file
from analyzers.dicom.paths import file_message
from analyzers.geometry import Frame, Triple
from analyzers.product import MANUFACTURER, MODEL_NAME

CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
MAX_LONE_SLICES = 10  # HRCT may store up to this many expiratory slices, each as a series of its own

# A later group overrides an earlier one, so a converted file's unassigned attributes come first.
_FUNCTIONAL_GROUPS = (
    "UnassignedSharedConvertedAttributesSequence",
    "UnassignedPerFrameConvertedAttributesSequence",
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "CTImageFrameTypeSequence",
    "CTReconstructionSequence",
    "CTXRayDetailsSequence",
    "CTExposureSequence",
    "MultienergyCTCharacteristicsSequence",
)
_VALUE_COUNTS = {
    "ImagePositionPatient": 3,
    "ImageOrientationPatient": 6,
    "PixelSpacing": 2,
    "RescaleSlope": 1,
    "RescaleIntercept": 1,
}


@dataclass(frozen=True, slots=True)
class Plane:
    rows: int
    columns: int
    pixel_spacing_mm: tuple[float, ...]  # between rows, then between columns
    orientation: tuple[float, ...]  # ImageOrientationPatient


@dataclass(frozen=True, slots=True)
class Encoding:
    """How stored pixel values map to densities."""

    samples: int
    bits_allocated: int
    bits_stored: int
    high_bit: int
    is_signed: bool
    slope: float | None
    intercept: float | None
    unit: str  # RescaleType
    padding: tuple[int, ...]  # PixelPaddingValue and PixelPaddingRangeLimit, as 16-bit words


@dataclass(frozen=True, slots=True)
class Technique:
    """The acquisition and reconstruction settings of a slice, with the patient's position and age."""

    series_number: int | None
    description: str
    image_type: tuple[str, ...]
    kernel: str
    thickness_mm: float | None
    energy_kev: int | None  # of a virtual monoenergetic image
    was_lossy: bool
    patient_position: str
    age_years: float | None
    frame_of_reference_uid: str

    @property
    def is_original(self) -> bool:
        return self.image_type[0] != "DERIVED"


@dataclass(frozen=True, slots=True)
class Slice:
    """A classic CT image, or one frame of a multi-frame one."""

    number: int | None  # from 1, in a multi-frame file
    position_lps_mm: Triple | None
    plane: Plane
    encoding: Encoding
    technique: Technique
    acquisition: tuple[int, int, str]  # acquisition number, temporal position and stack ID
    acquired_at: str
    instance_number: int
    # The keyword and text of each malformed required number. Stored digests of the repr do not include it.
    unreadable: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def unreadable_value(self, *keywords: str) -> str | None:
        """Quote the first of these attributes that is present but malformed."""
        for keyword, text in self.unreadable:
            if keyword in keywords:
                return f'an unreadable {dictionary_description(keyword)}, "{text}"'
        return None


@dataclass(frozen=True, slots=True)
class Patient:
    id: str = ""
    issuer: str = ""
    name: str = ""
    birth_date: str = ""
    sex: str = ""


@dataclass(frozen=True, slots=True)
class Instance:
    path: Path
    sop_class_uid: str
    sop_instance_uid: str
    study_uid: str
    series_uid: str
    modality: str
    patient: Patient
    is_own_result: bool = False
    damage: str | None = None  # a sentence that names the file
    pixel_data: PixelLocation | None = None
    slices: tuple[Slice, ...] = ()  # empty unless it is a CT image

    def as_frame(self) -> Frame:
        """Return a reference to the whole file, for an image that is not a slice and so has no position."""
        return Frame(self.path, self.sop_class_uid, self.sop_instance_uid, None, (0, 0, 0))


def read_instance(path: Path | str) -> Instance:
    """Read a file's header. A file that is damaged after its series UID is returned with `damage` set."""
    path = path if isinstance(path, Path) else Path(path)  # an unpacked file must keep its class
    with without_pydicom_warnings():
        return make_instance(path, parse_file(path))


def make_instance(path: Path, parsed: ParsedFile) -> Instance:
    header = parsed.header
    sop_class_uid, sop_instance_uid, study_uid, series_uid = _read_uids(path, parsed)
    slices = tuple(starmap(_read_slice, frame_headers(header))) if sop_class_uid in CT_CLASSES else ()
    return Instance(
        path=path,
        sop_class_uid=interned(sop_class_uid),
        sop_instance_uid=sop_instance_uid,
        study_uid=interned(study_uid),
        series_uid=interned(series_uid),
        modality=interned(header.code("Modality").upper()),
        patient=interned(_read_patient(header)),
        is_own_result=_is_own_result(header),
        damage=_find_damage(path, parsed, slices if sop_class_uid in CT_CLASSES else None),
        pixel_data=parsed.pixel_data and interned(parsed.pixel_data),
        slices=slices,
    )


def _read_uids(path: Path, parsed: ParsedFile) -> tuple[str, ...]:
    header, meta = parsed.header, parsed.meta
    uids = {
        "SOP class": header.code("SOPClassUID") or meta.code("MediaStorageSOPClassUID"),
        "SOP instance": header.code("SOPInstanceUID") or meta.code("MediaStorageSOPInstanceUID"),
        "study": header.code("StudyInstanceUID"),
        "series": header.code("SeriesInstanceUID"),
    }
    if uids["SOP class"] == uid.MediaStorageDirectoryStorage:
        raise UnreadableFileError(file_message(path, "is the index of a disc, not an image"))
    if missing := next((name for name, value in uids.items() if not value), None):
        problem = f"{parsed.problem or CUT_SHORT}: it has no {missing} UID"
        raise UnreadableFileError(file_message(path, problem), is_damaged=not _is_own_result(header))
    return tuple(uids.values())


def _read_patient(header: Header) -> Patient:
    return Patient(
        id=header.text("PatientID"),
        issuer=header.text("IssuerOfPatientID"),
        name=header.text("PatientName"),
        birth_date=header.code("PatientBirthDate"),
        sex=header.code("PatientSex"),
    )


def _is_own_result(header: Header) -> bool:
    return (header.code("Manufacturer"), header.code("ManufacturerModelName")) == (MANUFACTURER, MODEL_NAME)


def _find_damage(path: Path, parsed: ParsedFile, ct_slices: tuple[Slice, ...] | None) -> str | None:
    if parsed.problem or (ct_slices is not None and parsed.pixel_data is None):
        return file_message(path, parsed.problem or CUT_SHORT)
    frames = parsed.header.integer("NumberOfFrames") or 1
    if ct_slices is not None and len(ct_slices) != frames:
        return file_message(path, f"is damaged: it has {frames} frames but describes {len(ct_slices)}")
    return None


def frame_headers(header: Header) -> Iterator[tuple[int | None, Header]]:
    """Yield the number and the attributes of each frame. A classic image is one frame with no number."""
    if "PerFrameFunctionalGroupsSequence" not in header:
        yield None, header
        return
    for shared in header.items("SharedFunctionalGroupsSequence"):
        header = header.with_groups(shared, _FUNCTIONAL_GROUPS)
    for number, frame in enumerate(header.items("PerFrameFunctionalGroupsSequence"), 1):
        yield number, header.with_groups(frame, _FUNCTIONAL_GROUPS)


def _read_slice(number: int | None, header: Header) -> Slice:
    position = header.numbers("ImagePositionPatient")
    plane, encoding = interned(_read_plane(header)), interned(_read_encoding(header))
    counts = (len(position), len(plane.orientation), len(plane.pixel_spacing_mm))
    is_complete = counts == (3, 6, 2) and None not in (encoding.slope, encoding.intercept)
    return Slice(
        number=number,
        position_lps_mm=position if len(position) == 3 else None,
        plane=plane,
        encoding=encoding,
        technique=interned(_read_technique(header)),
        acquisition=interned(_read_acquisition(header)),
        acquired_at=interned(_read_time(header)),
        instance_number=header.integer("InstanceNumber") or 0,
        unreadable=() if is_complete else _find_unreadable(header),
    )


def _find_unreadable(header: Header) -> tuple[tuple[str, str], ...]:
    return tuple(
        (keyword, text[:120])
        for keyword, count in _VALUE_COUNTS.items()
        if (text := header.code(keyword)) and len(header.numbers(keyword)) != count
    )


def _read_plane(header: Header) -> Plane:
    return Plane(
        rows=header.binary("Rows") or 0,
        columns=header.binary("Columns") or 0,
        pixel_spacing_mm=header.numbers("PixelSpacing"),
        orientation=header.numbers("ImageOrientationPatient"),
    )


def _read_encoding(header: Header) -> Encoding:
    bits_allocated = header.binary("BitsAllocated") or 0
    bits_stored = header.binary("BitsStored") or bits_allocated
    # Scanners mix up US and SS here, so keep the bits and let PixelRepresentation give the sign.
    padding = (header.binary("PixelPaddingValue"), header.binary("PixelPaddingRangeLimit"))
    return Encoding(
        samples=header.binary("SamplesPerPixel") or 1,
        bits_allocated=bits_allocated,
        bits_stored=bits_stored,
        high_bit=max(header.binary("HighBit") or 0, bits_stored - 1),
        is_signed=header.binary("PixelRepresentation") == 1,
        slope=header.number("RescaleSlope"),
        intercept=header.number("RescaleIntercept"),
        unit=header.code("RescaleType"),
        padding=tuple(word for word in padding if word is not None),
    )


def _read_technique(header: Header) -> Technique:
    image_type = header.code("FrameType") or header.code("ImageType")
    thickness_mm = header.number("SliceThickness")
    return Technique(
        series_number=header.integer("SeriesNumber"),
        description=header.text("SeriesDescription"),
        image_type=tuple(value.strip() for value in image_type.upper().split("\\")),
        kernel=header.text("ConvolutionKernel"),
        thickness_mm=thickness_mm if thickness_mm and thickness_mm > 0 else None,
        energy_kev=_read_energy_kev(header),
        was_lossy=header.integer("LossyImageCompression") == 1,
        patient_position=header.code("PatientPosition").upper(),
        # A real newborn is still declined later, because its lungs are too small.
        age_years=read_age_years(header, may_be_newborn=False),
        frame_of_reference_uid=header.code("FrameOfReferenceUID"),
    )


def _read_acquisition(header: Header) -> tuple[int, int, str]:
    number = header.binary("FrameAcquisitionNumber") or header.integer("AcquisitionNumber")
    return number or 0, header.binary("TemporalPositionIndex", "L") or 0, header.code("StackID")


def _read_time(header: Header) -> str:
    return (
        header.code("FrameAcquisitionDateTime")
        or header.code("AcquisitionDateTime")
        or header.code("AcquisitionDate") + header.code("AcquisitionTime")
    )


def _read_energy_kev(header: Header) -> int | None:
    item = next(iter(header.items("MultienergyCTCharacteristicsSequence")), header)
    return item.binary("MonoenergeticEnergyEquivalent", "d")
