"""Studies found by what a person types: the beginning of a name, an ID or an accession number, or a UID."""

import re

from sqlalchemy import and_, exists, or_, select, union_all

from node.ledger.database import Transaction
from node.ledger.matching import Clause, Column, WildcardMatch
from node.ledger.tables import PatientRow, StudyRow

FEW = 500
MOST_WORDS = 6


def matching(ledger: Transaction, text: str) -> Clause:
    """A few matches are quickest found by their indexes, and many by reading the latest studies in turn."""
    of_patient = [*_beginning(PatientRow.patient_id, text), *_named(text)]
    of_study = [*_beginning(StudyRow.accession_number, text), StudyRow.uid == text]
    by_index = union_all(
        *(select(PatientRow.study_id).where(clause) for clause in of_patient),
        *(select(StudyRow.id).where(clause) for clause in of_study),
    )
    found = ledger.scalars(by_index.limit(FEW + 1)).all()
    if len(found) <= FEW:
        return StudyRow.id.in_(found)
    return or_(*of_study, exists().where(PatientRow.study_id == StudyRow.id, or_(*of_patient)))


def _beginning(column: Column, text: str) -> list[Clause]:
    return [_fits(column, f"{spelling}*") for spelling in dict.fromkeys([text, text.upper(), text.lower()])]


def _named(text: str) -> list[Clause]:
    """The family name comes first in DICOM, but may be any of the words typed."""
    words = re.findall(r"[^\s,^]+", text.casefold())[:MOST_WORDS]
    holds_all = [_fits(PatientRow.folded_name, f"*{word}*") for word in words]
    return [and_(_fits(PatientRow.folded_name, f"{word}*"), *holds_all) for word in words]


def _fits(column: Column, pattern: str) -> Clause:
    return WildcardMatch((pattern,)).clause(column)
