"""A slim record of one DICOM file: a cohort may have half a million."""

from dataclasses import dataclass
from pathlib import Path

from pydicom import uid

from analyzers.dicom.files import CUT_SHORT, Contents, PixelData, UnreadableFileError, about, read_contents
from analyzers.dicom.headers import Header, interned, without_pydicom_warnings
from analyzers.dicom.slices import Slice, read_slices
from analyzers.product import MANUFACTURER, MODEL_NAME
from analyzers.volumes import Frame

CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)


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
    pixel_data: PixelData | None = None
    slices: tuple[Slice, ...] = ()  # of a CT image only

    def as_frame(self) -> Frame:
        """Refer to the whole file, where it is no slice and so has no position."""
        return Frame(self.path, self.sop_class_uid, self.sop_instance_uid, None, (0, 0, 0))


def read_instance(path: Path | str) -> Instance:
    """Read a file's header. One that breaks after its series UID is returned, with its `damage`."""
    path = path if isinstance(path, Path) else Path(path)  # an unpacked file must keep its class
    with without_pydicom_warnings():
        return instance_of(path, read_contents(path))


def instance_of(path: Path, contents: Contents) -> Instance:
    header = contents.header
    sop_class_uid, sop_instance_uid, study_uid, series_uid = _identify(path, contents)
    slices = read_slices(header) if sop_class_uid in CT_CLASSES else ()
    return Instance(
        path=path,
        sop_class_uid=interned(sop_class_uid),
        sop_instance_uid=sop_instance_uid,
        study_uid=interned(study_uid),
        series_uid=interned(series_uid),
        modality=interned(header.code("Modality").upper()),
        patient=interned(_read_patient(header)),
        is_own_result=_is_own_result(header),
        damage=_find_damage(path, contents, slices if sop_class_uid in CT_CLASSES else None),
        pixel_data=contents.pixel_data and interned(contents.pixel_data),
        slices=slices,
    )


def _identify(path: Path, contents: Contents) -> tuple[str, ...]:
    header, meta = contents.header, contents.meta
    uids = {
        "SOP class": header.code("SOPClassUID") or meta.code("MediaStorageSOPClassUID"),
        "SOP instance": header.code("SOPInstanceUID") or meta.code("MediaStorageSOPInstanceUID"),
        "study": header.code("StudyInstanceUID"),
        "series": header.code("SeriesInstanceUID"),
    }
    if uids["SOP class"] == uid.MediaStorageDirectoryStorage:
        raise UnreadableFileError(about(path, "is the index of a disc, not an image"))
    if missing := next((name for name, value in uids.items() if not value), None):
        fault = f"{contents.fault or CUT_SHORT}: it has no {missing} UID"
        raise UnreadableFileError(about(path, fault), is_damaged=not _is_own_result(header))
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


def _find_damage(path: Path, contents: Contents, ct_slices: tuple[Slice, ...] | None) -> str | None:
    if contents.fault or (ct_slices is not None and contents.pixel_data is None):
        return about(path, contents.fault or CUT_SHORT)
    frames = contents.header.integer("NumberOfFrames") or 1
    if ct_slices is not None and len(ct_slices) != frames:
        return about(path, f"is damaged: it has {frames} frames but describes {len(ct_slices)}")
    return None
