"""Catching up with a study that has changed: the notices that it owes, and its state."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from io import BytesIO

from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from analyzers.product import VERSION
from analyzers.results import Status
from node.assignments import WrittenObject, write_object
from node.config import Config
from node.ledger import results, study_state
from node.ledger.database import Transaction
from node.ledger.notices import OwedNotice, deliveries_of
from node.ledger.results import delivery_to
from node.ledger.tables import ObjectRow, PatientRow, ResultRow, StudyRow
from node.lifecycle import ENDED_DELIVERY_STATES, DeliveryState, JobState, ResultState
from node.site import Site
from node.storage import new_name
from sr_templates.encoding import UTF_8, item
from sr_templates.header import SourceHeader, read_header
from sr_templates.render import render_notice


@dataclass(frozen=True)
class PendingNotice:
    """The next notice to make."""

    owed: OwedNotice
    header: SourceHeader
    number: int  # among the study's notices
    revision: int


def changed(ledger: Transaction, limit: int) -> Sequence[str]:
    """The newest come first, so that an upgraded ledger's backlog delays no notice."""
    uids = select(StudyRow.uid).where(StudyRow.changed_at <= ledger.now)
    return ledger.scalars(uids.order_by(StudyRow.changed_at.desc()).limit(limit)).all()


def review(ledger: Transaction, study: StudyRow, quiet_seconds: float) -> PendingNotice | None:
    """Return a notice that is due. If the study owes none, record its state."""
    if holdings := study_state.at_rest(ledger, study):
        _tidy(ledger, study, holdings.rows)
        if owed := holdings.owed():
            if _may_come_back(ledger, study, holdings.rows, quiet_seconds):
                return None
            number = 1 + sum(bool(row.notice) for row in holdings.rows)
            return PendingNotice(owed[0], _header(ledger, study), number, study.revision)
    study.state, study.changed_at = study_state.state_of(ledger, study)[0], None
    return None


def record(
    ledger: Transaction,
    study: StudyRow,
    owed: OwedNotice,
    written: WrittenObject,
    config: Config,
    made_at: datetime,
) -> None:
    state = DeliveryState.HELD if owed.is_held else DeliveryState.PENDING
    row = _as_row(study, owed, made_at)
    deliveries = [delivery_to(ledger, destination, state, config) for destination in owed.destinations]
    row.objects = [ObjectRow(**asdict(written), deliveries=deliveries)]
    ledger.add(row)
    study.purged_at = None  # retention comes back for the new file
    ledger.note(study, f'Made "{written.description}" for {", ".join(owed.destinations)}. {row.reason}')


def _tidy(ledger: Transaction, study: StudyRow, rows: Sequence[ResultRow]) -> None:
    """Cancel what can never leave. A notice that a change overtook is made anew if it is still owed."""
    for row in rows:
        deliveries = deliveries_of(row)
        if row.standing is ResultState.FLAGGED and not any(delivery.offered_at for delivery in deliveries):
            results.demote(ledger, row, ResultState.CANCELLED, "No destination took any of it.")
        is_overtaken = bool(row.notice) and row.revision != study.revision
        is_past = row.standing not in (ResultState.CURRENT, ResultState.FLAGGED)
        if (is_overtaken or is_past) and any(d.state not in ENDED_DELIVERY_STATES for d in deliveries):
            results.cancel_unsent(ledger, row)


def _may_come_back(
    ledger: Transaction, study: StudyRow, rows: Sequence[ResultRow], quiet_seconds: float
) -> bool:
    """A study that has lost its images gets no job, and so settles here."""
    job = study_state.last_job(ledger, study)
    was_analysed = job and job.state is not JobState.CANCELLED and job.revision == study.revision
    is_quiet = not study.changed_at or study.changed_at + timedelta(seconds=quiet_seconds) <= ledger.now
    return any(row.standing is ResultState.FLAGGED for row in rows) and not (was_analysed or is_quiet)


def _header(ledger: Transaction, study: StudyRow) -> SourceHeader:
    """The last job's header outlasts another patient's stray images, but not a change of patient."""
    return read_header(BytesIO(study.header or _as_received(ledger, study)))


def _as_received(ledger: Transaction, study: StudyRow) -> bytes:
    patients = ledger.scalars(select(PatientRow).filter_by(study_id=study.id).order_by(PatientRow.id))
    patient = max(patients, key=lambda p: len(p.patient_id + p.issuer + p.name + p.birth_date + p.sex))
    texts = {
        "PatientName": patient.name,
        "PatientID": patient.patient_id,
        "IssuerOfPatientID": patient.issuer,
        "PatientBirthDate": patient.birth_date,
        "PatientSex": patient.sex,
        "StudyInstanceUID": study.uid,
        "StudyDate": study.date,
        "StudyTime": study.time,
        "StudyID": study.dicom_study_id,
        "StudyDescription": study.description,
        "AccessionNumber": study.accession_number,
        "ReferringPhysicianName": study.referring_physician,
    }
    return item(SpecificCharacterSet=UTF_8, **{keyword: text.encode() for keyword, text in texts.items()})


def _as_row(study: StudyRow, owed: OwedNotice, made_at: datetime) -> ResultRow:
    notice = owed.notice
    return ResultRow(
        study_id=study.id,
        notice=notice.kind,
        subjects=[subject.sop_instance_uid for subject in notice.subjects],
        reason=" ".join(notice.reasons),
        status=Status.DONE,
        standing=ResultState.CURRENT,
        revision=study.revision,
        is_held=owed.is_held,
        created_at=made_at,
        analyzer_version=VERSION,
        **dict.fromkeys(("analyzer", "family", "identity", "fingerprint"), ""),
        **{column: [] for column in ("warnings", "scores", "images")},
        **{column: {} for column in ("inputs", "passed_over", "measurements")},
    )


# MERGED: Follows up each study that has changed. It needs the ledger alone, so it outlasts the images.


log = logging.getLogger(__name__)

REVIEW_SECONDS = 0.5
STUDIES_A_ROUND = 50
PAUSE_AFTER_ERROR_SECONDS = 60.0


class NoticeWorker:
    def __init__(self, site: Site) -> None:
        self._site, self._ledger = site, site.ledger

    def review_or_wait(self) -> None:
        self.review()
        self._site.stopping.wait(REVIEW_SECONDS)

    def review(self) -> None:
        """Put the notices that are due in the outbox, and bring each study's state up to date."""
        with self._ledger.read() as ledger:
            study_uids = changed(ledger, STUDIES_A_ROUND)
        for study_uid in study_uids:
            try:
                while not self._site.stopping.is_set() and self._issue_next(study_uid):
                    pass
            except OperationalError:
                raise  # the ledger cannot be written, which no study is to blame for
            except Exception:  # one study must not keep the others waiting
                log.exception("Study %s: a notice could not be made, and will be tried again", study_uid)
                self._put_off(study_uid)

    def _issue_next(self, study_uid: str) -> bool:
        """Draw outside the transaction, and keep the object only if the study has stayed as it was."""
        with self._ledger.write() as ledger:
            commission, now = self._commission(ledger, study_uid), ledger.now
        if commission is None:
            return False
        rendered = render_notice(commission.owed.notice, commission.header, now, commission.number)
        path = new_name("results", ".dcm")
        with self._site.data.tentative(path, self._site.is_recorded):
            written = write_object(rendered, self._site.data, path)
            with self._ledger.write() as ledger:
                study = ledger.find_study(study_uid)
                if study is None or self._commission(ledger, study_uid) != commission:
                    return False
                record(ledger, study, commission.owed, written, self._site.config, now)
        return True

    def _commission(self, ledger: Transaction, study_uid: str) -> PendingNotice | None:
        study = ledger.find_study(study_uid)
        return review(ledger, study, self._site.config.quiet_seconds) if study else None

    def _put_off(self, study_uid: str) -> None:
        with self._ledger.write() as ledger:
            if study := ledger.find_study(study_uid):
                study.changed_at = ledger.after(PAUSE_AFTER_ERROR_SECONDS)
