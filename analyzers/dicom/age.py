"""The patient's age on the day of an image."""

import re
from datetime import date

from analyzers.dicom.headers import Header

_UNITS_PER_YEAR = {"": 1.0, "Y": 1.0, "M": 12.0, "W": 365.25 / 7, "D": 365.25}
_PLACEHOLDER_YEAR = 1900  # anonymisers set every date to this year, or an earlier one
_ABSURD_YEARS = 120


def read_age_years(header: Header, *, may_be_newborn: bool = True) -> float | None:
    """Take the lesser of the stated and the worked-out age, so that one wrong tag makes no child an adult.

    A birth date equal to the study date is an anonymiser's, unless the patient may be a newborn.
    """
    by_the_dates = _by_the_dates(header)
    ages = (read_stated_age_years(header), None if by_the_dates == 0 and not may_be_newborn else by_the_dates)
    return min((age for age in ages if age is not None and age < _ABSURD_YEARS), default=None)


def read_stated_age_years(header: Header) -> float | None:
    stated = re.fullmatch(r"([0-9]{1,3}) ?([YMWD]?)", header.code("PatientAge").upper())
    if stated is None or (int(stated[1]) == 0 and stated[2] in ("Y", "")):
        return None  # anonymisers write zero years; an infant's age is in days or months
    return int(stated[1]) / _UNITS_PER_YEAR[stated[2]]


def _by_the_dates(header: Header) -> float | None:
    born, taken = (
        _date(header, "PatientBirthDate"),
        _date(header, "StudyDate") or _date(header, "ContentDate"),
    )
    if not (born and taken and born <= taken and taken.year > _PLACEHOLDER_YEAR):
        return None
    # By the calendar, so that the age is whole on a birthday.
    return taken.year - born.year + (taken.month - born.month + (taken.day - born.day) / 31) / 12


def _date(header: Header, keyword: str) -> date | None:
    try:
        return date.fromisoformat(header.code(keyword).replace(".", ""))
    except ValueError:
        return None
