"""Frees the files of finished studies, by age or when the disk is short, and deletes a study on request."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice, takewhile
from pathlib import Path

from sqlalchemy import func, select

from analyzers.output import counted
from node.config import Config
from node.config.values import MB
from node.ledger import comparisons, removal, reports
from node.ledger.database import Transaction
from node.ledger.notices import output_of
from node.ledger.tables import InstanceRow, StudyRow
from node.site import Site
from node.storage import AREAS, sync_folder

log = logging.getLogger(__name__)

PAUSE_SECONDS = 2.0
PAUSE_FACTOR = 100  # a search is slow if many studies must be kept, so pause this many times as long
STUDIES_PER_ROUND = 200
HEADROOM_FRACTIONS = (1.0, 0.1)  # if the whole headroom cannot be freed, aim for a tenth of it
HOUR_DEPTH = 3  # of images/DATE/HOUR

ONLY_COPY_WARNINGS = {
    "Its results have no destination, so this is their only copy.": removal.HAS_ONLY_COPY,
    "A research score was held back, so this is its only copy.": removal.HAS_HELD_BACK_SCORE,
}
IF_SENT = (
    "Results that were sent stay at their destinations, and can no longer be retracted from here. "
    "If the study is sent again, it is analysed as new, and they get a second set."
)
ON_POSTGRESQL = "PostgreSQL keeps deleted rows in its own files and log until it reuses their space."
IF_COMPARED = "The comparisons that later studies made with it are withdrawn, and lose their figures here."
IF_UNSENT = "If the study is sent again, it is analysed as new."


def purge(site: Site, study_uid: str, why: str = "", received_by: datetime | None = None) -> bool:
    """Free a study's files, unless it has unfinished work or an image came after `received_by`."""
    with site.ledger.write() as ledger:
        study = ledger.find_study(study_uid)
        if study is None or study.purged_at or (received_by and study.last_received_at > received_by):
            return False
        reasons = removal.reasons_to_keep(ledger, site.config.retention)
        if removal.reasons_that_apply(ledger, study, reasons) or removal.owed_notices(ledger, study):
            return False
        removal.purge(ledger, study, why)
    remove_discards(site)
    return True


def describe_retention(config: Config) -> str:
    retention, triggers = config.retention, []
    if retention.days is not None:
        triggers.append(f"after {retention.days:g} days")
    if retention.headroom_mb:
        triggers.append(
            f"when less than {config.limits.reserve_mb + retention.headroom_mb} MB of disk is free"
        )
    when = ", and ".join(triggers)
    return f"Retention frees the files of finished studies {when}." if when else "Retention frees nothing."


class RetentionWorker:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._has_warned = False

    def free_and_wait(self) -> None:
        started = time.thread_time()
        freed = self.free_studies()
        pause_seconds = 0 if freed else PAUSE_FACTOR * (time.thread_time() - started)
        self._site.stopping.wait(max(PAUSE_SECONDS, pause_seconds))

    def free_studies(self) -> int:
        """Do one round, and return how many studies it freed."""
        self._site.data.sweep_unresolved()
        remove_discards(self._site)
        freed = self._free_by_age() + (self._free_unanalysed() or self._free_for_space())
        if freed:
            with self._site.ledger.read() as ledger:
                now = ledger.now
            remove_empty_folders(self._site.data.root, now)
        return freed

    def _free_by_age(self) -> int:
        retention = self._site.config.retention
        if retention.days is None:
            return 0
        with self._site.ledger.read() as ledger:
            received_by = self._cutoff(ledger, timedelta(days=retention.days))
            old = removal.freeable(ledger, retention, received_by)
            uids = [study.uid for study in islice(old, STUDIES_PER_ROUND)]
        return self._purge(uids, f"It was older than retention.days ({retention.days:g}).", received_by)

    def _free_unanalysed(self) -> int:
        """Objects that no analyzer takes go first. On a nearly full disk, `keep_hours` does not save them."""
        config, freed = self._site.config, 0
        ages = (timedelta(hours=config.retention.keep_hours), timedelta(seconds=config.quiet_seconds))
        for level, age in enumerate(ages if config.retention.headroom_mb else ()):
            if self._shortfalls_bytes()[level] <= 0:
                continue
            with self._site.ledger.read() as ledger:
                received_by = ledger.now - max(age, ages[-1])
                uids = removal.studies_with_unanalysed(ledger, received_by, STUDIES_PER_ROUND)
            for uid in takewhile(lambda _: not self._site.stopping.is_set(), uids):
                with self._site.ledger.write() as ledger:
                    freed += removal.purge_unanalysed(ledger, uid, received_by)
                remove_discards(self._site)
                if self._shortfalls_bytes()[level] <= 0:
                    break
        return freed

    def _free_for_space(self) -> int:
        shortfalls = self._shortfalls_bytes()
        if shortfalls[0] <= 0 or not self._site.config.retention.headroom_mb:
            self._has_warned = False
            return 0
        with self._site.ledger.read() as ledger:
            received_by = self._cutoff(ledger, timedelta(hours=self._site.config.retention.keep_hours))
            totals = self._running_totals(ledger, received_by, shortfalls[0])
        goal = next((short for short in shortfalls if short <= max(totals.values(), default=0)), None)
        if goal is None:
            self._warn_once()
        if goal is None or goal <= 0:
            return 0
        enough = sum(total < goal for total in totals.values()) + 1
        return self._purge(list(totals)[:enough], "The disk was short of space.", received_by)

    def _shortfalls_bytes(self) -> list[float]:
        config, free_bytes = self._site.config, self._site.data.free_bytes()
        reserve_mb, headroom_mb = config.limits.reserve_mb, config.retention.headroom_mb
        return [(reserve_mb + share * headroom_mb) * MB - free_bytes for share in HEADROOM_FRACTIONS]

    def _running_totals(self, ledger: Transaction, received_by: datetime, enough: float) -> dict[str, int]:
        """Return the bytes that freeing each study and all older ones would give, by UID."""
        totals, total = {}, 0
        for study in removal.freeable(ledger, self._site.config.retention, received_by):
            total += study.image_bytes
            for path in study.result_paths:
                with suppress(FileNotFoundError):
                    total += (self._site.data.root / path).stat().st_size
            totals[study.uid] = total
            if total >= enough:
                break
        return totals

    def _cutoff(self, ledger: Transaction, age: timedelta) -> datetime:
        """Whatever the settings, a study that may still be arriving is not freed."""
        return ledger.now - max(age, timedelta(seconds=self._site.config.max_wait_seconds))

    def _purge(self, uids: list[str], why: str, received_by: datetime) -> int:
        stopping = self._site.stopping
        return sum(purge(self._site, uid, why, received_by) for uid in uids if not stopping.is_set())

    def _warn_once(self) -> None:
        if not self._has_warned:
            log.warning(
                "Only %d MB of disk are free, and images are refused below limits.reserve_mb (%d). Freeing "
                "every study that retention may free would not help, so none is freed. Make room on the "
                "disk, clear the studies that are held, parked or failed, or change the retention settings.",
                self._site.data.free_bytes() // MB,
                self._site.config.limits.reserve_mb,
            )
        self._has_warned = True


class UnfinishedStudyError(Exception):
    """The study has an unfinished analysis or delivery."""


@dataclass(frozen=True)
class DeletionPreview:
    uid: str
    consequences: tuple[str, ...]


def preview_deletion(site: Site, uid_or_accession: str, *, force: bool = False) -> DeletionPreview:
    """Say what `delete_study` would do, or raise the error that it would."""
    with site.ledger.read() as ledger:
        study = reports.find(ledger, uid_or_accession)
        images = ledger.scalar(select(func.count(InstanceRow.id)).where(InstanceRow.study_id == study.id))
        output = output_of(ledger, study)
        was_sent = any(row.offered_at for row in output.results) or any(n.offered_at for n in output.notices)
        consequences = (
            f"Study {study.uid} will be deleted: {counted(images or 0, 'image')}, "
            "its results and its patient's details.",
            *(f"It is not finished: {why}." for why in _unfinished_work(ledger, study, force)),
            *removal.reasons_that_apply(ledger, study, ONLY_COPY_WARNINGS),
            *([IF_COMPARED] if comparisons.made_from(ledger, study) else []),
            IF_SENT if was_sent else IF_UNSENT,
            *([ON_POSTGRESQL] if site.config.ledger else []),
        )
        return DeletionPreview(study.uid, consequences)


def delete_study(site: Site, study_uid: str, actor: str, *, force: bool = False) -> None:
    with site.ledger.write() as ledger:
        study, now = reports.find(ledger, study_uid), ledger.now
        unfinished = "; ".join(_unfinished_work(ledger, study, force))
        removal.erase(ledger, study, actor, unfinished and f"Forced, though {unfinished}.")
    remove_discards(site)
    remove_empty_folders(site.data.root, now)
    site.ledger.erase_deleted_rows()


def _unfinished_work(ledger: Transaction, study: StudyRow, force: bool) -> list[str]:
    work = removal.reasons_that_apply(ledger, study, removal.UNFINISHED_WORK) or removal.owed_notices(
        ledger, study
    )
    if work and not force:
        raise UnfinishedStudyError(f"Nothing was deleted: {'; '.join(work)}.")
    return work


def remove_discards(site: Site) -> None:
    """Remove the files that the ledger lists as discarded. After a crash, the next call finishes the work."""
    while True:
        with site.ledger.read() as ledger:
            paths = removal.discards(ledger)
        if not paths:
            return
        _remove(site.data.root, paths)
        with site.ledger.write() as ledger:
            removal.forget_discards(ledger, paths)


def remove_empty_folders(root: Path, now: datetime) -> None:
    """Keep the folders of this hour and the last, in which a writer may be about to open a file."""
    for area in AREAS:
        recent = root / area / f"{now - timedelta(hours=1):%Y-%m-%d/%H}"
        hours = [folder for folder in (root / area).glob("*/*") if folder < recent]
        days = [folder for folder in (root / area).glob("*") if folder < recent.parent]
        _remove_if_empty([*hours, *days])


def _remove(root: Path, paths: list[str]) -> None:
    for path in paths:
        (root / path).unlink(missing_ok=True)
    folders = sorted({folder for path in paths for folder in Path(path).parents}, reverse=True)
    _remove_if_empty(root / folder for folder in folders if len(folder.parts) > HOUR_DEPTH)
    for folder in folders:
        with suppress(FileNotFoundError):
            sync_folder(root / folder)  # or a power cut could restore a file that the ledger no longer lists


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
