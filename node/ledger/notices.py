"""Which notices a study's destinations are owed, worked out from the objects that each may have."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import selectinload

from analyzers.results import Status
from node.ledger import results
from node.ledger.database import Transaction
from node.ledger.tables import JobRow, NoticeRow, ObjectRow, ResultRow, StudyRow
from node.lifecycle import LIVE_JOB_STATES, DeliveryState, Explanation, JobState, Reason, ResultState
from sr_templates.types import Notice, NoticeKind, RejectionReason, SentObject

MAX_DECLINED_PAGES = 3  # for one study and destination, however often its reason changes
ANALYSIS_FAILED = "The new analysis failed."
_WAITING = (DeliveryState.PENDING, DeliveryState.PARKED, DeliveryState.HELD)
_WHY_RETRACTED = {
    RejectionReason.SAFETY: "for the patient's safety",
    RejectionReason.QUALITY: "for its quality",
    RejectionReason.WORKLIST: "because its study was made under the wrong order",
}


def explain_retraction(rejection: RejectionReason) -> Explanation:
    return Reason.RETRACTED.explain(why=_WHY_RETRACTED[rejection])


@dataclass(frozen=True)
class OwedNotice:
    notice: Notice
    destinations: tuple[str, ...]
    is_held: bool = False


@dataclass(frozen=True)
class StudyOutput:
    """All that the node has made for one study, oldest first, with the objects and deliveries loaded."""

    study: StudyRow
    job: JobRow | None  # the unfinished job, or else the latest
    results: Sequence[ResultRow]
    notices: Sequence[NoticeRow]

    @property
    def has_stable_results(self) -> bool:
        """The images agree on the patient and no job is to come, so no result is about to change."""
        return not self.study.conflict and not (self.job and self.job.state in LIVE_JOB_STATES)

    @property
    def latest_analysis(self) -> JobRow | None:
        """The job that analysed the study as it is now, if there is one."""
        return self.job if self.job and self.job.revision == self.study.revision else None

    @property
    def current(self) -> list[ResultRow | NoticeRow]:
        """The results and notices whose objects are meant to reach their destinations."""
        return [*(row for row in self.results if row.state is ResultState.CURRENT), *self.notices]

    def owed(self) -> list[OwedNotice]:
        """Return the notices still to be made. Destinations that are owed the same one share an object."""
        shared: defaultdict[tuple[Notice, bool], list[str]] = defaultdict(list)
        for destination in self._destinations() if self.has_stable_results else ():
            if withdrawal := self._withdrawal(destination):
                shared[withdrawal, False].append(destination)
            elif declined := self._declined_page(destination):  # a withdrawal gives the same reasons
                shared[declined, any(row.is_held for row in self._declines())].append(destination)
            for rejection in self._rejection_notes(destination):
                shared[rejection, False].append(destination)
        return [OwedNotice(notice, tuple(to), is_held) for (notice, is_held), to in shared.items()]

    def _destinations(self) -> list[str]:
        addressed = {d.destination for row in self._all() for d in row.deliveries}
        return sorted(addressed.union(*(row.notify or () for row in self.results)))

    def _all(self) -> list[ResultRow | NoticeRow]:
        return [*self.results, *self.notices]

    def _withdrawal(self, destination: str) -> Notice | None:
        """Withdraw each outdated object at the destination that is neither withdrawn nor replaced there."""
        withdrawn = self._already_named(NoticeKind.WITHDRAWAL, destination)
        outdated = [
            (row, obj)
            for row in self.results
            if row.state is not ResultState.CURRENT
            for obj in row.objects_offered_to(destination)
            if obj.sop_instance_uid not in withdrawn and not self._is_replaced(row, obj.task, destination)
        ]
        reasons = dict.fromkeys(why for row in dict(outdated) for why in self._why_withdrawn(row))
        subjects = tuple(_as_sent(obj) for _, obj in outdated)
        return Notice(NoticeKind.WITHDRAWAL, tuple(reasons), subjects) if subjects else None

    def _is_replaced(self, row: ResultRow, task: str | None, destination: str) -> bool:
        """Measurements are replaced only by measurements, and a score only by a score of the same task."""
        newest = self._newest_version(row)
        return newest.state is ResultState.CURRENT and any(
            obj.task == task and self._is_sent_or_on_its_way(obj, destination, [DeliveryState.PENDING])
            for obj in newest.objects
        )

    def _newest_version(self, row: ResultRow) -> ResultRow:
        later = [r for r in self.results if r.replaces_id == row.id and r.state is not ResultState.CANCELLED]
        return self._newest_version(later[-1]) if later else row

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

    def _rejection_notes(self, destination: str) -> Iterator[Notice]:
        rejected = self._already_named(NoticeKind.REJECTION, destination)
        for rejection in RejectionReason:
            rows = (row for row in self._all() if row.rejection == rejection)
            offered = (obj for row in rows for obj in row.objects_offered_to(destination))
            if subjects := tuple(_as_sent(obj) for obj in offered if obj.sop_instance_uid not in rejected):
                yield Notice(
                    NoticeKind.REJECTION, (explain_retraction(rejection).sentence,), subjects, rejection
                )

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
        pages = self._already_issued(NoticeKind.DECLINED, destination) + self._already_issued(
            NoticeKind.WITHDRAWAL, destination
        )
        is_repeat = set(reasons) <= {reason for page in pages for reason in page.reasons}
        return None if is_repeat or len(pages) >= MAX_DECLINED_PAGES else Notice(NoticeKind.DECLINED, reasons)

    def _already_named(self, kind: NoticeKind, destination: str) -> set[str]:
        return {uid for notice in self._already_issued(kind, destination) for uid in notice.subjects}

    def _already_issued(self, kind: NoticeKind, destination: str) -> list[NoticeRow]:
        """Return the notices that were sent to a destination, or are on their way."""
        # A "Not analysed" page that the peer's `objects` setting excluded would only be cancelled again.
        states = (*_WAITING, DeliveryState.CANCELLED) if kind is NoticeKind.DECLINED else _WAITING
        return [
            n
            for n in self.notices
            if n.kind is kind and self._is_sent_or_on_its_way(n.objects[0], destination, states)
        ]

    def _is_sent_or_on_its_way(
        self, obj: ObjectRow, destination: str, on_its_way: Sequence[DeliveryState]
    ) -> bool:
        states = (DeliveryState.SENT, *(on_its_way if obj.owner.revision == self.study.revision else ()))
        return any(d.destination == destination and d.state in states for d in obj.deliveries)


def last_job(ledger: Transaction, study: StudyRow) -> JobRow | None:
    """Return the newest unfinished job, or else the newest job."""
    newest_first = (JobRow.state.in_(LIVE_JOB_STATES).desc(), JobRow.id.desc())
    return ledger.scalar(select(JobRow).filter_by(study_id=study.id).order_by(*newest_first).limit(1))


def output_of(ledger: Transaction, study: StudyRow) -> StudyOutput:
    notices = select(NoticeRow).filter_by(study_id=study.id).order_by(NoticeRow.id)
    notices = notices.options(selectinload(NoticeRow.objects).selectinload(ObjectRow.deliveries))
    rows = results.of_study(ledger, study)
    return StudyOutput(study, last_job(ledger, study), rows, ledger.scalars(notices).all())


def _as_sent(obj: ObjectRow) -> SentObject:
    made_by = obj.result.analyzer if obj.result else ""
    description = obj.description or f"{made_by} {obj.task or ''} {obj.kind}"
    uids = obj.sop_class_uid, obj.sop_instance_uid, obj.series_uid
    return SentObject(*uids, obj.series_number, description, obj.owner.created_at)
