"""Reviews each study that has changed: makes its comparison and its notices, and stores its state.

It needs only the ledger, so it still works after retention has freed a study's images.
"""

import logging
from dataclasses import dataclass
from datetime import datetime, timedelta
from io import BytesIO

from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from node.assignments import WrittenObject, write_object
from node.delivery.comparing import make_comparison
from node.ledger import comparisons, forwarding, recording
from node.ledger.comparisons import PendingComparison
from node.ledger.database import Transaction
from node.ledger.notices import OwedNotice, StudyOutput, output_of
from node.ledger.study_state import state_of
from node.ledger.tables import NoticeRow, StudyRow
from node.lifecycle import DeliveryState, JobState, ResultState
from node.site import Site
from node.storage import new_name
from sr_templates.header import read_header
from sr_templates.render import render_notice

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
STUDIES_PER_ROUND = 50
PAUSE_AFTER_ERROR_SECONDS = 60.0


@dataclass(frozen=True)
class PendingNotice:
    owed: OwedNotice
    number: int  # among the study's notices
    revision: int
    is_urgent: bool  # the study is blocked or changing, so only a retraction can be owed


class NoticeWorker:
    def __init__(self, site: Site) -> None:
        self._site, self._ledger = site, site.ledger

    def review_or_wait(self) -> None:
        self.review()
        self._site.stopping.wait(POLL_SECONDS)

    def review(self) -> None:
        with self._ledger.read() as ledger:
            # Newest first, so that the backlog after an upgrade of the ledger delays no new notice.
            changed = select(StudyRow.uid).where(StudyRow.changed_at <= ledger.now)
            uids = ledger.scalars(changed.order_by(StudyRow.changed_at.desc()).limit(STUDIES_PER_ROUND)).all()
        for study_uid in uids:
            try:
                while not self._site.stopping.is_set() and self._make_next(study_uid):
                    pass
            except OperationalError:
                raise  # the ledger cannot be written, which is not this study's fault
            except Exception:  # one study must not keep the others waiting
                log.exception("Study %s: a notice could not be made, and will be tried again", study_uid)
                with self._ledger.write() as ledger:
                    if study := ledger.find_study(study_uid):
                        ledger.touch_study(study.id, review_after_seconds=PAUSE_AFTER_ERROR_SECONDS)

    def _make_next(self, study_uid: str) -> bool:
        """Render outside the transaction, and keep the object only if the same notice is still owed."""
        with self._ledger.write() as ledger:
            pending, now = self._review(ledger, study_uid), ledger.now
        if pending is None:
            return False
        if isinstance(pending, PendingComparison):
            return self._compare(study_uid, pending)
        rendered = render_notice(
            pending.owed.notice, read_header(BytesIO(pending.owed.header)), now, pending.number
        )
        path = new_name("results", ".dcm")
        with self._site.data.tentative(path, self._site.is_recorded):
            written = write_object(rendered, self._site.data, path)
            with self._ledger.write() as ledger:
                study = ledger.find_study(study_uid)
                if study is None or self._review(ledger, study_uid) != pending:
                    return False
                self._record(ledger, study, pending, written, now)
        return True

    def _compare(self, study_uid: str, pending: PendingComparison) -> bool:
        with self._site.data.tentative(folder := new_name("results"), self._site.is_recorded):
            made = make_comparison(pending, self._site, folder)
            with self._ledger.write() as ledger:
                study = ledger.find_study(study_uid)
                if study is None or self._review(ledger, study_uid) != pending:
                    return False
                comparisons.record(ledger, study, pending, made, self._site.config)
                output_of(
                    ledger, study
                ).cancel_obsolete()  # a page may wait that withdraws what is valid again
        return True

    def _review(self, ledger: Transaction, study_uid: str) -> PendingComparison | PendingNotice | None:
        """Return what is due, or else store the state. A new comparison may make a withdrawal needless."""
        if (study := ledger.find_study(study_uid)) is None:
            return None
        forwarding.follow_results(ledger, study)
        output = output_of(ledger, study)
        if comparison := comparisons.review(ledger, study, output.results):
            return comparison
        output.cancel_obsolete()
        is_urgent = not output.has_stable_results
        if not (owed := output.owed()):
            ledger.mark_reviewed(study, state_of(ledger, study)[0])
        elif is_urgent or not self._awaits_images(ledger, output):
            return PendingNotice(owed[0], len(output.notices) + 1, study.revision, is_urgent)
        return None

    def _awaits_images(self, ledger: Transaction, output: StudyOutput) -> bool:
        """A study whose images have moved away gets no job, so its quiet time is waited out here."""
        job, changed_at = output.latest_analysis, output.study.changed_at
        was_analysed = job and job.state is not JobState.CANCELLED
        quiet_time = timedelta(seconds=self._site.config.quiet_seconds)
        has_waited = any(notice.revision == output.study.revision for notice in output.notices)
        is_quiet = has_waited or not changed_at or changed_at + quiet_time <= ledger.now
        return any(r.state is ResultState.FLAGGED for r in output.results) and not (was_analysed or is_quiet)

    def _record(
        self,
        ledger: Transaction,
        study: StudyRow,
        pending: PendingNotice,
        written: WrittenObject,
        now: datetime,
    ) -> None:
        owed, notice = pending.owed, pending.owed.notice
        states = dict.fromkeys(
            owed.destinations, DeliveryState.HELD if owed.is_held else DeliveryState.PENDING
        )
        row = NoticeRow(study_id=study.id, revision=study.revision, created_at=now, is_held=owed.is_held)
        row.kind, row.reasons = notice.kind, list(notice.reasons)
        row.header, row.former_patient_id, row.is_urgent = (
            owed.header,
            owed.former_patient_id,
            pending.is_urgent,
        )
        row.subjects = [subject.sop_instance_uid for subject in notice.subjects]
        row.objects = [recording.object_row(ledger, study, written, states, self._site.config)]
        ledger.add(row)
        study.purged_at = None  # so that retention frees the new file too
        made = f'Made "{written.description}" for {", ".join(owed.destinations)}.'
        ledger.note(study, " ".join([made, *notice.reasons]))
