"""What the headers say about a study and how its images were made, for tables and for comparing visits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from analyzers.dicom.age import read_age_years, read_date
from analyzers.dicom.headers import Header, without_pydicom_warnings
from analyzers.dicom.instances import frame_headers
from analyzers.dicom.part10 import UnreadableFileError, parse_file
from analyzers.dicom.studies import Study
from analyzers.geometry import Source
from analyzers.results import Acquisition

DOSE_SAMPLES = 32  # the tube current varies along a scan, and this many slices give its mean


@dataclass(frozen=True)
class StudyFacts:
    """A value that is not known is empty, or None."""

    study_date: str = ""  # as 2024-03-31
    study_time: str = ""  # as 14:05:00
    accession_number: str = ""
    age_years: int | None = None
    sex: str = ""


def read_study_facts(study: Study) -> StudyFacts:
    """Read the first image. A report or a document may have been made elsewhere, with other details."""
    first = min(study.instances, key=lambda each: (not each.slices, not each.pixel_data), default=None)
    header = _header(first.path) if first else Header({})
    day, age = read_date(header, "StudyDate"), read_age_years(header, may_be_newborn=False)
    time = re.match(r"(\d\d):?(\d\d)?:?(\d\d)?", header.code("StudyTime"))
    with without_pydicom_warnings():
        return StudyFacts(
            study_date=study.date or (day.isoformat() if day else ""),
            study_time=":".join(time.groups("00")) if time else "",
            accession_number=header.text("AccessionNumber"),
            age_years=None if age is None else int(age),
            sex=study.patient.sex,
        )


def read_acquisition(source: Source) -> Acquisition:
    """Return the fields that come from headers. A volume file has none."""
    frames = [frame for frame in source.frames if frame]
    sample = frames[:: len(frames) // DOSE_SAMPLES + 1]
    with without_pydicom_warnings():
        files = {path: dict(frame_headers(_header(path))) for path in {frame.path for frame in sample}}
        headers = [files[frame.path].get(frame.number, Header({})) for frame in sample]
        middle = headers[len(headers) // 2] if headers else Header({})
        return Acquisition(
            manufacturer=middle.text("Manufacturer"),
            scanner_model=middle.text("ManufacturerModelName"),
            kernel=middle.text("ConvolutionKernel"),
            kvp=middle.number("KVP") or None,
            exposure_mas=_mean([each.real("ExposureInmAs") or each.number("Exposure") for each in headers]),
            ctdivol_mgy=_mean([each.real("CTDIvol") for each in headers]),
        )


def _header(path: Path) -> Header:
    try:
        return parse_file(path).header
    except UnreadableFileError:  # the analysis reports a file that has gone
        return Header({})


def _mean(values: Sequence[float | None]) -> float | None:
    stated = [value for value in values if value and value > 0]  # a scanner writes 0 for "not known"
    return round(fmean(stated), 2) if stated else None
