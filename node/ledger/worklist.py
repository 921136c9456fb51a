"""The latest studies in some states, at a cost that does not grow with the ledger."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple, Self, TypeVar

from sqlalchemy import and_, exists, or_, select, union_all

from node.ledger import study_state
from node.ledger.database import Transaction
from node.ledger.matching import Clause, Column, WildcardMatch
from node.ledger.results import IS_UP_TO_DATE
from node.ledger.tables import PatientRow, ResultRow, SeriesRow, StudyRow
from node.lifecycle import StudyState

_MOMENT = "%Y%m%d%H%M%S%f"
_NEWEST_FIRST = select(StudyRow).order_by(StudyRow.last_received_at.desc(), StudyRow.id.desc())
# As a range, since SQLite would not use the index for IS NOT NULL.
_HAS_CHANGED = StudyRow.changed_at > datetime.fromtimestamp(0, UTC)


class PageCursor(NamedTuple):
    """Where a page ends. Studies that come meanwhile do not move it."""

    received_at: datetime
    study_id: int

    @classmethod
    def of(cls, study: StudyRow) -> Self:
        return cls(study.last_received_at, study.id)

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (parts := re.fullmatch(r"([0-9]{20})-([0-9]{1,18})", text)):
            raise ValueError("That is no place in the worklist.")
        return cls(datetime.strptime(parts[1], _MOMENT).replace(tzinfo=UTC), int(parts[2]))

    def __str__(self) -> str:
        return f"{self.received_at:{_MOMENT}}-{self.study_id}"

    def older(self) -> Clause:
        at = StudyRow.last_received_at
        return (at <= self.received_at) & ((at < self.received_at) | (StudyRow.id < self.study_id))


def latest_studies(
    ledger: Transaction,
    limit: int,
    patient_id: str | None = None,
    wanted: Collection[StudyState] = (),
    where: Sequence[Clause] = (),
) -> Sequence[StudyRow]:
    """The state column answers, but for the few studies that have changed since it was written."""
    studies = _NEWEST_FIRST.where(*where)
    if patient_id is not None:
        of_patient = StudyRow.id.in_(select(PatientRow.study_id).filter_by(patient_id=patient_id))
        return list(islice(_now_in(ledger, wanted, ledger.scalars(studies.where(of_patient)).all()), limit))
    if not wanted:
        return ledger.scalars(studies.limit(limit)).all()
    changed = _newest_first(ledger.scalars(select(StudyRow).where(_HAS_CHANGED, *where)))
    settled = studies.where(_HAS_CHANGED.is_not(True)).limit(limit)
    unchanged = (study for state in wanted for study in ledger.scalars(settled.filter_by(state=state)))
    return _newest_first({*islice(_now_in(ledger, wanted, changed), limit), *unchanged})[:limit]


def _now_in(
    ledger: Transaction, wanted: Collection[StudyState], studies: Iterable[StudyRow]
) -> Iterator[StudyRow]:
    return (study for study in studies if not wanted or study_state.state_of(ledger, study)[0] in wanted)


def _newest_first(studies: Iterable[StudyRow]) -> list[StudyRow]:
    return sorted(studies, key=lambda study: (study.last_received_at, study.id), reverse=True)


# MERGED: Studies found by what a person types: the beginning of a name, an ID or an accession number, or a UID.  # noqa: E501


MAX_INDEXED_MATCHES = 500
MOST_WORDS = 6


def search_clause(ledger: Transaction, text: str) -> Clause:
    """A few matches are quickest found by their indexes, and many by reading the latest studies in turn."""
    of_patient = [*_beginning(PatientRow.patient_id, text), *_named(text)]
    of_study = [*_beginning(StudyRow.accession_number, text), StudyRow.uid == text]
    by_index = union_all(
        *(select(PatientRow.study_id).where(clause) for clause in of_patient),
        *(select(StudyRow.id).where(clause) for clause in of_study),
    )
    found = ledger.scalars(by_index.limit(MAX_INDEXED_MATCHES + 1)).all()
    if len(found) <= MAX_INDEXED_MATCHES:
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


# MERGED: Studies as a list shows them: whose they are, their state, and the results that stand.


IS_VALID_RESULT = ResultRow.study.has(
    IS_UP_TO_DATE & ResultRow.notice.is_(None) & StudyRow.conflict.is_(None)
)
_PLAIN = (StudyState.DONE, StudyState.HELD)

Member = TypeVar("Member", PatientRow, ResultRow, SeriesRow)


@dataclass(frozen=True)
class WorklistEntry:
    study: StudyRow
    patients: Sequence[PatientRow]  # more than one only while its images disagree
    modalities: Sequence[str]
    state: StudyState
    reason: str | None
    results: Sequence[ResultRow]  # that stand, oldest first


def worklist_entries(ledger: Transaction, studies: Sequence[StudyRow]) -> list[WorklistEntry]:
    patients, series = _by_study(ledger, PatientRow, studies), _by_study(ledger, SeriesRow, studies)
    results = _by_study(ledger, ResultRow, studies, IS_VALID_RESULT)
    return [
        WorklistEntry(
            study,
            patients[study.id] if study.conflict else sorted(patients[study.id], key=_fullness)[-1:],
            list(dict.fromkeys(each.modality for each in series[study.id] if each.modality)),
            *_state(ledger, study),
            results[study.id],
        )
        for study in studies
    ]


def _by_study(
    ledger: Transaction, table: type[Member], studies: Sequence[StudyRow], *where: Clause
) -> dict[int, list[Member]]:
    rows = select(table).where(table.study_id.in_([study.id for study in studies]), *where)
    found: dict[int, list[Member]] = defaultdict(list)
    for row in ledger.scalars(rows.order_by(table.study_id, table.id)):
        found[row.study_id].append(row)
    return found


def _fullness(patient: PatientRow) -> int:
    return len(patient.patient_id + patient.name + patient.birth_date + patient.sex)


def _state(ledger: Transaction, study: StudyRow) -> study_state.Explained:
    """Most studies are done or held, and their results say all that a list needs."""
    if study.state and not study.changed_at and study.state in _PLAIN:
        return StudyState(study.state), None
    state, reason = study_state.state_of(ledger, study)
    return state, None if state in _PLAIN else reason
