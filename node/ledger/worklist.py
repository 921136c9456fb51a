"""The worklist's queries: paging, counting and filtering by state, at a cost independent of ledger size."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple, Self, TypeVar

from sqlalchemy import func, select

from node.ledger import study_state
from node.ledger.database import Transaction
from node.ledger.matching import Clause
from node.ledger.results import IS_VALID
from node.ledger.tables import DeliveryRow, ObjectRow, PatientRow, ResultRow, SeriesRow, StudyRow
from node.lifecycle import DeliveryState, StudyState

_CURSOR_TIME_FORMAT = "%Y%m%d%H%M%S%f"
# Written as a range, because SQLite would not use the index for IS NOT NULL.
_HAS_CHANGED = StudyRow.changed_at > datetime.fromtimestamp(0, UTC)
MAX_RECOUNTED = 100  # more studies await a review only briefly, as after an upgrade

_StudyChild = TypeVar("_StudyChild", PatientRow, ResultRow, SeriesRow)


class PageCursor(NamedTuple):
    """The last study of a page. Unlike an offset, it does not shift when new studies arrive."""

    received_at: datetime
    study_id: int

    @classmethod
    def of(cls, study: StudyRow) -> Self:
        return cls(study.last_received_at, study.id)

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (parts := re.fullmatch(r"([0-9]{20})-([0-9]{1,18})", text)):
            raise ValueError("The worklist cursor is malformed.")
        return cls(datetime.strptime(parts[1], _CURSOR_TIME_FORMAT).replace(tzinfo=UTC), int(parts[2]))

    def __str__(self) -> str:
        return f"{self.received_at:{_CURSOR_TIME_FORMAT}}-{self.study_id}"

    def older(self) -> Clause:
        at = StudyRow.last_received_at
        return (at <= self.received_at) & ((at < self.received_at) | (StudyRow.id < self.study_id))

    def not_older(self) -> Clause:
        return (StudyRow.last_received_at >= self.received_at) & ~self.older()


def latest_studies(
    ledger: Transaction,
    limit: int,
    patient_id: str | None = None,
    wanted: Collection[StudyState] = (),
    where: Sequence[Clause] = (),
    *,
    oldest_first: bool = False,
) -> Sequence[StudyRow]:
    """Return the newest studies in any `wanted` state, or in all states if none is given.

    The stored state is used, except for the few studies that have changed since it was written.
    """
    order = (column if oldest_first else column.desc() for column in (StudyRow.last_received_at, StudyRow.id))
    studies = select(StudyRow).where(*where).order_by(*order)
    if patient_id is not None:
        of_patient = StudyRow.id.in_(select(PatientRow.study_id).filter_by(patient_id=patient_id))
        return list(
            islice(_currently_in(ledger, wanted, ledger.scalars(studies.where(of_patient)).all()), limit)
        )
    if not wanted:
        return ledger.scalars(studies.limit(limit)).all()

    def in_order(found: Iterable[StudyRow]) -> list[StudyRow]:
        return sorted(found, key=PageCursor.of, reverse=not oldest_first)

    changed = in_order(ledger.scalars(select(StudyRow).where(_HAS_CHANGED, *where)))
    reviewed = studies.where(_HAS_CHANGED.is_not(True)).limit(limit)
    unchanged = (study for state in wanted for study in ledger.scalars(reviewed.filter_by(state=state)))
    return in_order({*islice(_currently_in(ledger, wanted, changed), limit), *unchanged})[:limit]


def count_studies(ledger: Transaction, groups: Iterable[Collection[StudyState]], most: int) -> Iterator[int]:
    """Count each group of states up to `most`. As in the list, a changed study has its present state."""
    changed = ledger.scalars(select(StudyRow).where(_HAS_CHANGED).limit(MAX_RECOUNTED)).all()
    present = [study_state.state_of(ledger, study)[0] for study in changed]
    for states in groups:
        others = select(StudyRow.id).where(
            StudyRow.state.in_(states), StudyRow.id.not_in([s.id for s in changed])
        )
        stored = ledger.scalar(select(func.count()).select_from(others.limit(most).subquery())) or 0
        yield min(most, stored + sum(state in states for state in present))


def _currently_in(
    ledger: Transaction, wanted: Collection[StudyState], studies: Iterable[StudyRow]
) -> Iterator[StudyRow]:
    return (study for study in studies if not wanted or study_state.state_of(ledger, study)[0] in wanted)


@dataclass(frozen=True)
class WorklistEntry:
    study: StudyRow
    patients: Sequence[PatientRow]  # more than one only while the images disagree on the patient
    modalities: Sequence[str]
    state: StudyState
    reason: str | None
    results: Sequence[ResultRow]  # the valid ones, oldest first
    has_held_back_score: bool


def worklist_entries(ledger: Transaction, studies: Sequence[StudyRow]) -> list[WorklistEntry]:
    patients, series = _by_study(ledger, PatientRow, studies), _by_study(ledger, SeriesRow, studies)
    results = _by_study(ledger, ResultRow, studies, ResultRow.study.has(IS_VALID))
    objects = select(ObjectRow.study_id, DeliveryRow.state).join(DeliveryRow).distinct()
    delivered = set(ledger.execute(objects.where(ObjectRow.study_id.in_([study.id for study in studies]))))
    return [
        WorklistEntry(
            study,
            patients[study.id] if study.conflict else sorted(patients[study.id], key=_identity_length)[-1:],
            list(dict.fromkeys(each.modality for each in series[study.id] if each.modality)),
            *_listed_state(ledger, study),
            results[study.id],
            (study.id, DeliveryState.HELD_BACK) in delivered,
        )
        for study in studies
    ]


def _by_study(
    ledger: Transaction, table: type[_StudyChild], studies: Sequence[StudyRow], *where: Clause
) -> dict[int, list[_StudyChild]]:
    rows = select(table).where(table.study_id.in_([study.id for study in studies]), *where)
    found: dict[int, list[_StudyChild]] = defaultdict(list)
    for row in ledger.scalars(rows.order_by(table.study_id, table.id)):
        found[row.study_id].append(row)
    return found


def _identity_length(patient: PatientRow) -> int:
    return len(patient.patient_id + patient.name + patient.birth_date + patient.sex)


def _listed_state(ledger: Transaction, study: StudyRow) -> study_state.Explained:
    """Use the stored state of a study that is done. Most are, and computing a state takes several queries."""
    if study.state == StudyState.DONE and not study.changed_at:
        return StudyState.DONE, None
    return study_state.state_of(ledger, study)
