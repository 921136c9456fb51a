"""Which notices a study's destinations are owed, worked out from the objects that each may have."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sqlalchemy import select
from sqlalchemy.orm import selectinload

from analyzers.results import Status
from node.ledger import identity, results
from node.ledger.database import Transaction
from node.ledger.tables import DeliveryRow, JobRow, NoticeRow, ObjectRow, ResultRow, StudyRow
from node.lifecycle import (
    LIVE_JOB_STATES,
    NOT_TO_BE_REPEATED,
    VALID_OR_FLAGGED,
    DeliveryState,
    Event,
    Explanation,
    JobState,
    Reason,
    ResultState,
    allows,
)
from node.patients import is_same_record, patient_in
from sr_templates.types import Notice, NoticeKind, RejectionReason, SentObject

MAX_DECLINED_PAGES = 3  # for one study and destination, however often its reason changes
ANALYSIS_FAILED = "The new analysis failed."
_WAITING = (DeliveryState.PENDING, DeliveryState.PARKED, DeliveryState.HELD)
_WHY_RETRACTED = {
    RejectionReason.SAFETY: "for the patient's safety",
    RejectionReason.QUALITY: "for its quality",
    RejectionReason.WORKLIST: "because its study was made under the wrong order",
}


def explain_retraction(rejection: RejectionReason, reason: Reason = Reason.RETRACTED) -> Explanation:
    return reason.explain(why=_WHY_RETRACTED[rejection])


@dataclass(frozen=True)
class OwedNotice:
    notice: Notice
    header: bytes  # the patient and study to file it under
    destinations: tuple[str, ...] = ()
    is_held: bool = False
    former_patient_id: str | None = None  # that of `header`, if the study has since been given another


@dataclass(frozen=True)
class StudyOutput:
    """All that the node has made for one study, oldest first, with the objects and deliveries loaded."""

    ledger: Transaction
    study: StudyRow
    job: JobRow | None  # the unfinished job, or else the latest
    results: Sequence[ResultRow]
    notices: Sequence[NoticeRow]

    @property
    def has_stable_results(self) -> bool:
        """The patient is not in doubt and no job is to come, so no result is about to change."""
        return not self.study.conflict and not (self.job and self.job.state in LIVE_JOB_STATES)

    @property
    def latest_analysis(self) -> JobRow | None:
        """The job that analysed the study as it is now, if there is one."""
        return self.job if self.job and self.job.revision == self.study.revision else None

    @property
    def current(self) -> list[ResultRow | NoticeRow]:
        """The results and notices whose objects are meant to reach their destinations."""
        return [*(row for row in self.results if row.state is ResultState.CURRENT), *self.notices]

    @property
    def sendable(self) -> list[ResultRow | NoticeRow]:
        """Those of `current` that may be sent now, as `outbox.SENDABLE` says in SQL."""
        revision = None if self.study.conflict else self.study.revision
        return [
            r for r in self.current if r.revision == revision or (isinstance(r, NoticeRow) and r.is_urgent)
        ]

    def owed(self) -> list[OwedNotice]:
        """Return the notices still to be made. Destinations that are owed the same one share an object."""
        shared: defaultdict[OwedNotice, list[str]] = defaultdict(list)
        for destination in self._destinations():
            for owed in self._owed_to(destination):
                shared[owed].append(destination)
        return [replace(owed, destinations=tuple(destinations)) for owed, destinations in shared.items()]

    def cancel_obsolete(self) -> None:
        """Cancel the deliveries that must never be sent. A notice that is still owed is then made again."""
        if not self.has_stable_results:
            return
        for row in self.results:
            if row.state is ResultState.FLAGGED and not any(
                delivery.offered_at for delivery in row.deliveries
            ):
                results.demote(
                    self.ledger, row, Event.OUTDATED_BEFORE_OFFER, "No destination accepted any of it."
                )
            elif row.state is ResultState.FLAGGED and not any(map(self._can_be_withdrawn, row.deliveries)):
                results.demote(self.ledger, row, Event.NOBODY_LEFT_TO_TELL)
            elif row.state not in VALID_OR_FLAGGED:
                results.cancel_unsent(self.ledger, row)
        sendable = self.sendable
        for notice in self.notices:
            for delivery in (d for d in notice.deliveries if allows(d.state, Event.DELIVERY_CANCELLED)):
                if notice not in sendable or self._is_overtaken_by_replacement(notice, delivery):
                    self.ledger.apply(delivery, Event.DELIVERY_CANCELLED)

    @cached_property
    def _header(self) -> bytes:
        return identity.current_header(self.ledger, self.study)

    def _destinations(self) -> list[str]:
        addressed = {d.destination for row in self._all() for d in row.deliveries}
        return sorted(addressed.union(*(row.notify or () for row in self.results)))

    def _all(self) -> list[ResultRow | NoticeRow]:
        return [*self.results, *self.notices]

    def _owed_to(self, destination: str) -> Iterator[OwedNotice]:
        yield from self._withdrawals_as_sent(destination)
        if self.has_stable_results:
            if withdrawal := self._withdrawal(destination):
                yield OwedNotice(withdrawal, self._header)
            elif declined := self._declined_page(destination):  # a withdrawal gives the same reasons
                yield OwedNotice(declined, self._header, is_held=any(row.is_held for row in self._declines()))
        yield from self._rejection_notes(destination)

    def _withdrawal(self, destination: str) -> Notice | None:
        """Withdraw each outdated object at the destination that is neither withdrawn nor replaced there."""
        outdated = [
            (row, obj)
            for row in self.results
            if row.state is not ResultState.CURRENT and not self._has_unrelated_patient(row)
            for obj in self._not_withdrawn(row, destination, self._header)
            if not self._is_replaced(row, obj.task, destination)
        ]
        reasons = dict.fromkeys(why for row in dict(outdated) for why in self._why_withdrawn(row))
        subjects = tuple(_as_sent(obj) for _, obj in outdated)
        return Notice(NoticeKind.WITHDRAWAL, tuple(reasons), subjects) if subjects else None

    def _withdrawals_as_sent(self, destination: str) -> Iterator[OwedNotice]:
        """Withdraw results under the patient that they were sent with, where that is not the study's patient.

        After a merge, a PACS may keep a copy under the former patient, which no replacement reaches.
        A retraction also goes that way while the study's patient is in doubt, or its images are arriving.
        """
        for row in (row for row in self.results if row.state is not ResultState.CURRENT):
            header, is_elsewhere = row.header or self._header, self._is_filed_elsewhere(row)
            if not (is_elsewhere if self.has_stable_results else row.rejection):
                continue
            is_merged = self.has_stable_results and not self._has_unrelated_patient(row)
            if row.rejection:
                why = explain_retraction(RejectionReason(row.rejection)).sentence
            else:
                why = (None if is_merged else row.note) or Reason.PATIENT_CHANGED.explain().sentence
            if subjects := tuple(map(_as_sent, self._not_withdrawn(row, destination, header))):
                notice = Notice(NoticeKind.WITHDRAWAL, (why,), subjects)
                yield OwedNotice(
                    notice, header, former_patient_id=patient_in(header).id if is_merged else None
                )

    def _is_filed_elsewhere(self, row: ResultRow) -> bool:
        return not _is_same_record(row.header or self._header, self._header)

    def _has_unrelated_patient(self, row: ResultRow) -> bool:
        """Say whether the study's patient differs from the result's, although no correction changed it."""
        return self._is_filed_elsewhere(row) and not any(
            is_same_record(patient_in(row.header), each) for each in identity.former_patients(self.study)
        )

    def _not_withdrawn(self, row: ResultRow, destination: str, header: bytes) -> list[ObjectRow]:
        """Return a result's objects at a destination that no page under this header's patient names."""
        pages = self._already_issued(NoticeKind.WITHDRAWAL, destination)
        named = {
            uid for page in pages if _is_same_record(page.header or header, header) for uid in page.subjects
        }
        return [obj for obj in row.objects_at(destination) if obj.sop_instance_uid not in named]

    def _can_be_withdrawn(self, delivery: DeliveryRow) -> bool:
        """Say whether the destination may show the object, and no page that names it has been given up."""
        uid = delivery.object.sop_instance_uid
        pages = (n for n in self.notices if n.kind is NoticeKind.WITHDRAWAL and n.former_patient_id is None)
        is_given_up = any(uid in page.subjects and _is_given_up(page, delivery.destination) for page in pages)
        return delivery.may_be_shown and not is_given_up

    def _is_replaced(self, row: ResultRow, task: str | None, destination: str) -> bool:
        """Measurements are replaced only by measurements, and a score only by a score of the same task."""
        newest = self._newest_version(row)
        # After a rerun the earlier version is not wrong, so it is not withdrawn while the new one is parked.
        on_its_way = [
            DeliveryState.PENDING,
            *[DeliveryState.PARKED] * (newest.fingerprint == row.fingerprint),
        ]
        return newest.state is ResultState.CURRENT and any(
            obj.task == task and self._is_sent_or_on_its_way(obj, destination, on_its_way)
            for obj in newest.objects
        )

    def _is_overtaken_by_replacement(self, notice: NoticeRow, delivery: DeliveryRow) -> bool:
        """Say whether an unsent page withdraws objects that are valid again, or are replaced after all."""
        if (
            notice.kind is not NoticeKind.WITHDRAWAL
            or notice.former_patient_id is not None
            or delivery.offered_at
        ):
            return False
        subjects = (
            (row, obj)
            for row in self.results
            for obj in row.objects
            if obj.sop_instance_uid in notice.subjects
        )
        return any(
            row.state is ResultState.CURRENT or self._is_replaced(row, obj.task, delivery.destination)
            for row, obj in subjects
        )

    def _newest_version(self, row: ResultRow) -> ResultRow:
        later = (self._newest_version(other) for other in self.results if other.replaces_id == row.id)
        return [row, *(newest for newest in later if newest.state is not ResultState.CANCELLED)][-1]

    def _why_withdrawn(self, row: ResultRow) -> Iterator[str]:
        newest = self._newest_version(row)
        if newest.state is ResultState.CURRENT:
            yield f"Version {newest.version} of the result does not include these series."
            return
        yield from filter(None, [newest.note])
        if not newest.rejection:
            yield from self._why_no_new_version(newest)

    def _why_no_new_version(self, withdrawn: ResultRow) -> Iterator[str]:
        latest = [row for row in self.results if row.revision == self.study.revision]
        yield from results.decline_reasons(self.results, self.study.revision, [withdrawn])
        yield from (row.note for row in latest if row.note and row.reason_code is Reason.VERSION_LIMIT)
        yield from (ANALYSIS_FAILED for row in latest if row.status is Status.FAILED)
        if job := self.latest_analysis:  # the reason of a failed job is for administrators, not for a page
            yield from filter(None, [ANALYSIS_FAILED if job.state is JobState.FAILED else job.reason])

    def _rejection_notes(self, destination: str) -> Iterator[OwedNotice]:
        named = {
            uid for note in self._already_issued(NoticeKind.REJECTION, destination) for uid in note.subjects
        }
        subjects: defaultdict[tuple[RejectionReason, bytes], list[SentObject]] = defaultdict(list)
        for row in self._all():
            for obj in row.objects_at(destination) if row.rejection else ():
                if row.rejection and obj.sop_instance_uid not in named:
                    header = self._header if self.has_stable_results else row.header or self._header
                    subjects[RejectionReason(row.rejection), header].append(_as_sent(obj))
        for (rejection, header), objects in subjects.items():
            reasons = (explain_retraction(rejection).sentence,)
            yield OwedNotice(Notice(NoticeKind.REJECTION, reasons, tuple(objects), rejection), header)

    def _declines(self) -> list[ResultRow]:
        """Return the latest job's declines, unless the study also has a valid result or a failure."""
        valid = (ResultState.CURRENT, ResultState.WITHHELD)
        if any(row.status is not Status.DECLINED and row.state in valid for row in self.results):
            return []
        return [r for r in self.results if r.status is Status.DECLINED and r.revision == self.study.revision]

    def _declined_page(self, destination: str) -> Notice | None:
        declines = self._declines()
        if not any(destination in (row.notify or ()) for row in declines):
            return None
        reasons = tuple(results.decline_reasons(declines, self.study.revision))
        kinds = (NoticeKind.DECLINED, NoticeKind.WITHDRAWAL)
        pages = [page for kind in kinds for page in self._already_issued(kind, destination)]
        is_repeat = set(reasons) <= {reason for page in pages for reason in page.reasons}
        return None if is_repeat or len(pages) >= MAX_DECLINED_PAGES else Notice(NoticeKind.DECLINED, reasons)

    def _already_issued(self, kind: NoticeKind, destination: str) -> list[NoticeRow]:
        """Return the notices that were sent to a destination, are on their way, or were given up for good."""
        # A "Not analysed" page that the peer's `objects` setting excluded would only be cancelled again.
        states = (*_WAITING, DeliveryState.CANCELLED) if kind is NoticeKind.DECLINED else _WAITING
        return [
            notice
            for notice in self.notices
            if notice.kind is kind
            and (
                self._is_sent_or_on_its_way(notice.objects[0], destination, states)
                or _is_given_up(notice, destination)
            )
        ]

    def _is_sent_or_on_its_way(
        self, obj: ObjectRow, destination: str, on_its_way: Sequence[DeliveryState]
    ) -> bool:
        states = (
            DeliveryState.SENT,
            DeliveryState.REJECTED,
            *(on_its_way if obj.owner in self.sendable else ()),
        )
        return any(d.destination == destination and d.state in states for d in obj.deliveries)


def last_job(ledger: Transaction, study: StudyRow) -> JobRow | None:
    """Return the newest unfinished job, or else the newest job."""
    newest_first = (JobRow.state.in_(LIVE_JOB_STATES).desc(), JobRow.id.desc())
    return ledger.scalar(select(JobRow).filter_by(study_id=study.id).order_by(*newest_first).limit(1))


def output_of(ledger: Transaction, study: StudyRow) -> StudyOutput:
    notices = select(NoticeRow).filter_by(study_id=study.id).order_by(NoticeRow.id)
    notices = notices.options(selectinload(NoticeRow.objects).selectinload(ObjectRow.deliveries))
    rows = results.of_study(ledger, study)
    return StudyOutput(ledger, study, last_job(ledger, study), rows, ledger.scalars(notices).all())


def _is_given_up(notice: NoticeRow, destination: str) -> bool:
    return any(
        d.destination == destination and d.reason_code in NOT_TO_BE_REPEATED for d in notice.deliveries
    )


def _is_same_record(header: bytes, other: bytes) -> bool:
    return header == other or is_same_record(patient_in(header), patient_in(other))


def _as_sent(obj: ObjectRow) -> SentObject:
    made_by = obj.result.analyzer if obj.result else ""
    description = obj.description or f"{made_by} {obj.task or ''} {obj.kind}"
    uids = obj.sop_class_uid, obj.sop_instance_uid, obj.series_uid
    return SentObject(*uids, obj.series_number, description, obj.owner.created_at)
