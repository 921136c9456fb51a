"""The notices that a study's destinations are owed, worked out from what each may hold.

A notice rides the outbox as a result does, so it too leaves only while the study is as it was.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from analyzers.results import Status
from node.ledger import results as declines
from node.ledger.tables import DeliveryRow, ObjectRow, ResultRow
from node.lifecycle import DeliveryState, ResultState
from node.workers.versions import LIMIT_REACHED
from sr_templates.types import Notice, NoticeKind, RejectionReason, SentObject

MOST_DECLINED_PAGES = 3  # for one study and destination, however often its reason changes
ANALYSIS_FAILED = "The new analysis failed."
_WAITING = (DeliveryState.PENDING, DeliveryState.PARKED, DeliveryState.HELD)


@dataclass(frozen=True)
class OwedNotice:
    notice: Notice
    destinations: tuple[str, ...]
    is_held: bool = False


@dataclass(frozen=True)
class Holdings:
    """A study at rest: its images agree on the patient, and no job is to come."""

    rows: Sequence[ResultRow]  # its results and notices, oldest first
    revision: int
    job_reason: str | None  # why the last job gave no result, in words for a page

    def owed(self) -> list[OwedNotice]:
        """Destinations that are owed the same notice share one object."""
        shared: defaultdict[tuple[Notice, bool], list[str]] = defaultdict(list)
        for destination in self._destinations():
            if withdrawal := self._withdrawal(destination):
                shared[withdrawal, False].append(destination)
            elif declined := self._declined_page(destination):  # a withdrawal gives the same reasons
                shared[declined, any(row.is_held for row in self._declined())].append(destination)
            for rejection in self._rejections(destination):
                shared[rejection, False].append(destination)
        return [OwedNotice(notice, tuple(to), is_held) for (notice, is_held), to in shared.items()]

    def _destinations(self) -> list[str]:
        holders = {delivery.destination for row in self.rows for delivery in deliveries_of(row)}
        return sorted(holders.union(*(row.notify or () for row in self.rows)))

    def _withdrawal(self, destination: str) -> Notice | None:
        told = self._told(NoticeKind.WITHDRAWAL, destination)
        fallen = [row for row in self.rows if not row.notice and row.standing is not ResultState.CURRENT]
        unmarked = [
            held
            for row in fallen
            for held in held_by(row, destination)
            if held.sop_instance_uid not in told and not self._is_replaced(held, destination)
        ]
        if not unmarked:
            return None
        reasons = (why for row in dict.fromkeys(held.result for held in unmarked) for why in self._why(row))
        return Notice(NoticeKind.WITHDRAWAL, tuple(dict.fromkeys(reasons)), tuple(map(_as_sent, unmarked)))

    def _is_replaced(self, held: ObjectRow, destination: str) -> bool:
        """Measurements replace measurements, and a score the score of its task."""
        latest = self._latest(held.result)
        return latest.standing is ResultState.CURRENT and any(
            successor.task == held.task and self._reaches(successor, destination, [DeliveryState.PENDING])
            for successor in latest.objects
        )

    def _latest(self, row: ResultRow) -> ResultRow:
        successors = [
            s for s in self.rows if s.replaces_id == row.id and s.standing is not ResultState.CANCELLED
        ]
        return self._latest(successors[-1]) if successors else row

    def _why(self, row: ResultRow) -> Iterator[str]:
        latest = self._latest(row)
        if latest.standing is ResultState.CURRENT:
            yield f"There is a version {latest.version} of the result, and it brings nothing in their place."
            return
        yield from filter(None, [latest.note])
        if not latest.rejection:
            yield from self._why_no_result(latest)

    def _why_no_result(self, withdrawn: ResultRow) -> Iterator[str]:
        latest = [row for row in self.rows if row.revision == self.revision and not row.notice]
        yield from declines.decline_reasons(self.rows, self.revision, [withdrawn])
        yield from (LIMIT_REACHED for row in latest if row.note == LIMIT_REACHED)
        yield from (ANALYSIS_FAILED for row in latest if row.status is Status.FAILED)
        yield from filter(None, [self.job_reason])

    def _rejections(self, destination: str) -> Iterator[Notice]:
        told = self._told(NoticeKind.REJECTION, destination)
        for rejection in RejectionReason:
            rejected = (
                h for row in self.rows if row.rejection == rejection for h in held_by(row, destination)
            )
            if subjects := tuple(_as_sent(held) for held in rejected if held.sop_instance_uid not in told):
                yield Notice(NoticeKind.REJECTION, (RETRACTED[rejection],), subjects, rejection)

    def _declined(self) -> list[ResultRow]:
        """Return the last job's refusals, unless the study has a result or a failure."""
        results = [row for row in self.rows if not row.notice]
        stands = (ResultState.CURRENT, ResultState.WITHHELD)
        if any(row.status is not Status.DECLINED and row.standing in stands for row in results):
            return []
        return [row for row in results if row.status is Status.DECLINED and row.revision == self.revision]

    def _declined_page(self, destination: str) -> Notice | None:
        declined = self._declined()
        if not any(destination in (row.notify or ()) for row in declined):
            return None
        reasons = tuple(declines.decline_reasons(declined, self.revision))
        pages = self._notices(NoticeKind.DECLINED, destination) + self._notices(
            NoticeKind.WITHDRAWAL, destination
        )
        said = " ".join(page.reason or "" for page in pages)
        if all(reason in said for reason in reasons) or len(pages) >= MOST_DECLINED_PAGES:
            return None
        return Notice(NoticeKind.DECLINED, reasons)

    def _told(self, kind: NoticeKind, destination: str) -> set[str]:
        return {uid for notice in self._notices(kind, destination) for uid in notice.subjects or ()}

    def _notices(self, kind: NoticeKind, destination: str) -> list[ResultRow]:
        notices = (row for row in self.rows if row.notice == kind)
        # A page that the peer's `objects` turned away would be turned away again.
        states = (*_WAITING, DeliveryState.CANCELLED) if kind is NoticeKind.DECLINED else _WAITING
        return [row for row in notices if self._reaches(row.objects[0], destination, states)]

    def _reaches(self, obj: ObjectRow, destination: str, on_its_way: Sequence[DeliveryState]) -> bool:
        states = (DeliveryState.SENT, *(on_its_way if obj.result.revision == self.revision else ()))
        return any(d.destination == destination and d.state in states for d in obj.deliveries)


RETRACTED = {
    RejectionReason.SAFETY: "An administrator retracted the result for the patient's safety.",
    RejectionReason.QUALITY: "An administrator retracted the result for its quality.",
    RejectionReason.WORKLIST: "An administrator retracted the result: the study has the wrong order.",
}


def deliveries_of(row: ResultRow) -> list[DeliveryRow]:
    return [delivery for obj in row.objects for delivery in obj.deliveries]


def is_held_with_no_destination(row: ResultRow) -> bool:
    """No delivery shows such a hold, which only keeps the objects from being retrieved."""
    return row.is_held and bool(row.objects) and not deliveries_of(row)


def held_by(row: ResultRow, destination: str) -> list[ObjectRow]:
    """An object may be held from the moment it is offered, whatever answer comes or is lost."""
    return [
        o for o in row.objects if any(d.destination == destination and d.offered_at for d in o.deliveries)
    ]


def _as_sent(obj: ObjectRow) -> SentObject:
    description = obj.description or f"{obj.result.analyzer} {obj.task or ''} {obj.kind}"
    uids = obj.sop_class_uid, obj.sop_instance_uid, obj.series_uid
    return SentObject(*uids, obj.series_number, description, obj.result.created_at)
