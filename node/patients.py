"""When two sets of patient details mean the same patient."""

from functools import lru_cache
from io import BytesIO

from analyzers.dicom.instances import Patient
from analyzers.dicom.studies import find_conflict
from sr_templates.header import read_header

_KEYWORDS = ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex")


def disagree(first: Patient, second: Patient) -> bool:
    """Say whether the details contradict each other. A field that one of them lacks contradicts nothing."""
    return find_conflict([first, second]) is not None


def is_clerical_change(first: Patient, second: Patient) -> bool:
    """Say whether the details differ at most by an added issuer, or in the name's case and padding."""
    facts = {(each.id, each.birth_date, each.sex, bool(each.name)) for each in (first, second)}
    return len(facts) == 1 and not disagree(first, second)


def is_same_record(first: Patient, second: Patient) -> bool:
    """Say whether a PACS files the two under one patient. It goes by the ID and its issuer alone."""
    return first.id == second.id and len({first.issuer, second.issuer} - {""}) < 2


@lru_cache(maxsize=64)
def patient_in(header: bytes) -> Patient:
    """Read the patient from the header that the ledger keeps with a result or a notice."""
    return Patient(*map(read_header(BytesIO(header)).text, _KEYWORDS))
