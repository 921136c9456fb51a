"""The patient's age when an image was taken."""

import re
from datetime import date

from analyzers.dicom.headers import Header

_UNITS_PER_YEAR = {"": 1.0, "Y": 1.0, "M": 12.0, "W": 365.25 / 7, "D": 365.25}
_PLACEHOLDER_YEAR = 1900  # anonymisers set every date to this year, or an earlier one
_MAX_AGE_YEARS = 120


def read_age_years(header: Header, *, may_be_newborn: bool = True) -> float | None:
    """Return the lower of PatientAge and the age from the dates, so one bad tag cannot age a child.

    Anonymisers may set the birth date to the study date. Unless `may_be_newborn`, such dates are ignored.
    """
    from_dates = _age_from_dates(header)
    ages = (read_stated_age_years(header), None if from_dates == 0 and not may_be_newborn else from_dates)
    return min((age for age in ages if age is not None and age < _MAX_AGE_YEARS), default=None)


def read_stated_age_years(header: Header) -> float | None:
    stated = re.fullmatch(r"([0-9]{1,3}) ?([YMWD]?)", header.code("PatientAge").upper())
    if stated is None or (int(stated[1]) == 0 and stated[2] in ("Y", "")):
        return None  # anonymisers write zero years; an infant's age is in days or months
    return int(stated[1]) / _UNITS_PER_YEAR[stated[2]]


def _age_from_dates(header: Header) -> float | None:
    born = read_date(header, "PatientBirthDate")
    taken = read_date(header, "StudyDate") or read_date(header, "ContentDate")
    if not (born and taken and born <= taken and taken.year > _PLACEHOLDER_YEAR):
        return None
    # Count calendar years and months, so that the age is a whole number on a birthday.
    return taken.year - born.year + (taken.month - born.month + (taken.day - born.day) / 31) / 12


def read_date(header: Header, keyword: str) -> date | None:
    try:
        return date.fromisoformat(header.code(keyword).replace(".", ""))
    except ValueError:
        return None
