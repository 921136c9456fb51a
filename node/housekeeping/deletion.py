"""Removing a study for good, at an administrator's word."""

from dataclasses import dataclass

from sqlalchemy import exists, func, select

from node.housekeeping.discards import remove_discards, remove_empty_folders
from node.ledger import outstanding, removal, reports
from node.ledger.database import Transaction
from node.ledger.tables import InstanceRow, ResultRow, StudyRow
from node.site import Site
from node.wording.counts import counted

UNSENT = {
    "Its results have no destination, so this is their only copy.": outstanding.ONLY_COPY,
    "A research score was held back, so this is its only copy.": outstanding.HELD_BACK,
}
IF_SENT = (
    "Results that were sent stay at their destinations, and can no longer be retracted from here. "
    "If the study is sent again, it is analysed as new, and they get a second set."
)
ON_POSTGRESQL = "PostgreSQL keeps deleted rows in its own files and log until it reuses their space."
IF_UNSENT = "If the study is sent again, it is analysed as new."


class OutstandingError(Exception):
    """The study has work or delivery outstanding."""


@dataclass(frozen=True)
class Preview:
    uid: str
    consequences: tuple[str, ...]


def preview(site: Site, uid_or_accession: str, *, force: bool = False) -> Preview:
    """Say what `delete` would do, or raise as it would."""
    with site.ledger.read() as ledger:
        study = reports.find(ledger, uid_or_accession)
        images = ledger.scalar(select(func.count(InstanceRow.id)).where(InstanceRow.study_id == study.id))
        was_sent = exists().where(ResultRow.study_id == study.id, ResultRow.offered_at.is_not(None))
        consequences = (
            f"Study {study.uid} will be deleted: {counted(images or 0, 'image')}, "
            "its results and its patient's details.",
            *(f"It is not finished: {why}." for why in _overruled(ledger, study, force)),
            *outstanding.that_apply(ledger, study, UNSENT),
            IF_SENT if ledger.scalar(select(was_sent)) else IF_UNSENT,
            *([ON_POSTGRESQL] if site.config.ledger else []),
        )
        return Preview(study.uid, consequences)


def delete(site: Site, study_uid: str, actor: str, *, force: bool = False) -> None:
    with site.ledger.write() as ledger:
        study, now = ledger.touch_study(reports.find(ledger, study_uid).id), ledger.now
        overruled = "; ".join(_overruled(ledger, study, force))
        removal.erase(ledger, study, actor, overruled and f"Forced, though {overruled}.")
    remove_discards(site)
    remove_empty_folders(site.data.root, now)
    site.ledger.erase_deleted_rows()


def _overruled(ledger: Transaction, study: StudyRow, force: bool) -> list[str]:
    work = outstanding.that_apply(ledger, study, outstanding.WORK) or outstanding.owed_notices(ledger, study)
    if work and not force:
        raise OutstandingError(f"Nothing was deleted: {'; '.join(work)}.")
    return work
