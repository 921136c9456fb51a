"""Letting go of a study. Its files are listed as discards in the same transaction, and removed after it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import ColumnElement, Select, delete, func, insert, select, update

from node.config.sections import Retention
from node.ledger import outstanding
from node.ledger.database import Transaction
from node.ledger.row_states import DeliveryState
from node.ledger.tables import DeliveryRow, DiscardRow, FetchRow, InstanceRow, ObjectRow, ResultRow, StudyRow

BATCH = 500


@dataclass(frozen=True)
class Finished:
    uid: str
    image_bytes: int
    object_paths: Sequence[str]


def finished(ledger: Transaction, retention: Retention, received_by: datetime) -> Iterator[Finished]:
    """Yield the studies that may be freed, oldest first. An index passes over those that have been."""
    is_free = [~condition for condition in outstanding.reasons_to_keep(ledger, retention).values()]
    studies = (
        select(StudyRow.id, StudyRow.uid)
        .where(StudyRow.purged_at.is_(None), StudyRow.last_received_at <= received_by, *is_free)
        .order_by(StudyRow.last_received_at)
    )
    with ledger.execute(studies.execution_options(yield_per=20)) as rows:
        for study_id, uid in rows:
            size = ledger.scalar(select(func.sum(InstanceRow.size_bytes)).filter_by(study_id=study_id))
            yield Finished(uid, int(size or 0), ledger.scalars(_object_paths(study_id)).all())


def purge(ledger: Transaction, study: StudyRow, why: str) -> None:
    """Keep all but the files, so that a resend is known and a result can still be retracted."""
    _discard_files(ledger, study)
    _cancel_held_back(ledger, study)
    ledger.execute(update(ObjectRow).where(_is_of(study.id)).values(is_purged=True))
    study.purged_at = study.changed_at = ledger.now
    ledger.note(study, f"Retention freed its images and result objects. {why}".strip())
    ledger.audit("node", "purged", study.uid, why)


def erase(ledger: Transaction, study: StudyRow, actor: str, detail: str) -> None:
    """Keep nothing but the audit trail. A running job loses its lease."""
    _discard_files(ledger, study)
    ledger.audit(actor, "deleted", study.uid, detail)
    ledger.execute(delete(FetchRow).filter_by(study_uid=study.uid))
    ledger.execute(delete(StudyRow).filter_by(id=study.id))  # the other rows follow by cascade


def discards(ledger: Transaction) -> list[str]:
    return list(ledger.scalars(select(DiscardRow.path).order_by(DiscardRow.id).limit(BATCH)))


def forget_discards(ledger: Transaction, paths: Sequence[str]) -> None:
    ledger.execute(delete(DiscardRow).where(DiscardRow.path.in_(paths)))


def _discard_files(ledger: Transaction, study: StudyRow) -> None:
    for paths in (select(InstanceRow.path).filter_by(study_id=study.id), _object_paths(study.id)):
        ledger.execute(insert(DiscardRow).from_select(["path"], paths))
    ledger.execute(delete(InstanceRow).filter_by(study_id=study.id))


def _cancel_held_back(ledger: Transaction, study: StudyRow) -> None:
    deliveries = select(DeliveryRow).join(DeliveryRow.object).where(_is_of(study.id))
    held_back = [d for d in ledger.scalars(deliveries) if d.state is DeliveryState.HELD_BACK]
    for delivery in held_back:
        delivery.state, delivery.note = DeliveryState.CANCELLED, "It was held back until retention freed it."
    for model in dict.fromkeys(delivery.object.research_model for delivery in held_back):
        ledger.note(
            study,
            f"The research score of {model} was never released, and its objects are freed. The score stays "
            "here. To make them anew, send the study again and run `parenchyma studies retry --rerun`.",
        )


def _object_paths(study_id: int) -> Select[str]:
    return select(ObjectRow.path).where(_is_of(study_id), ~ObjectRow.is_purged)


def _is_of(study_id: int) -> ColumnElement[bool]:
    return ObjectRow.result_id.in_(select(ResultRow.id).filter_by(study_id=study_id))
