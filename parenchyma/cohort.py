"""Runs a cohort into an output folder, which it may share with other shards.

The studies' records are the truth, and the tables follow them. A run writes the tables from the records as it
starts and as it ends, and appends to them in between. So a restart repairs whatever a killed run left.
Follow-ups are made from the records too, by the run that finds every study finished.
"""

import zlib
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import FileLock

from analyzers.dicom.studies import FoundStudies
from analyzers.visits import MAX_STUDIES_PER_ID
from node.tuning import prepare_memory, release_memory
from parenchyma.display import print_line, show_record, show_unreadable, spinner
from parenchyma.output_folder import StudyFolder, StudyRecord
from parenchyma.tables import Tables, append_rows

MAX_STUDIES_SHOWN_IN_FULL = 3
_STAGES = {
    "read": "reading",
    "segment": "finding the lungs",
    "lobes": "finding the lobes",
    "register": "registering",
    "measure": "measuring",
    "score": "scoring",
    "write": "writing",
}


@dataclass
class Cohort:
    folders: Sequence[StudyFolder]  # of every shard, in the order of the tables
    found: FoundStudies
    out: Path
    shard: tuple[int, int] = (1, 1)  # K of N
    verbose: bool = False
    _records: dict[Path, StudyRecord] = field(default_factory=dict)

    def run(self, workers: int | None) -> Tables:
        """Analyse each of this shard's studies that has no reusable record. Return the shard's results."""
        number, shards = self.shard
        # By name and not by position, so that adding a study moves no other study to another shard.
        own = [each for each in self.folders if zlib.crc32(each.path.name.encode()) % shards == number - 1]
        self._read_records()  # the slow first reading, while other shards can still write
        with self._lock():
            for folder in own:
                if folder.path in self._records and self._records[folder.path].needs_retry:
                    folder.clear()
                    del self._records[folder.path]
            self._write_tables()
        # A study that was begun and never finished may be what crashed the last run, so it goes last.
        pending = sorted((f for f in own if f.path not in self._records), key=lambda f: f.path.exists())
        self._show_start(own, len(own) - len(pending))
        try:
            with closing(self._analyze(pending, len(own), workers)) as finished:
                for folder, record in finished:
                    self._add(folder, record)
                    self._show(folder, len(own))
        finally:
            with self._lock():
                tables = self._write_tables()
        names = {folder.path.name for folder in own}
        return replace(tables, records=[record for record in tables.records if record.folder in names])

    def _analyze(
        self, pending: Sequence[StudyFolder], total: int, workers: int | None
    ) -> Generator[tuple[StudyFolder, StudyRecord]]:
        if workers:
            from parenchyma.workers import analyze_in_workers  # slow to import

            yield from analyze_in_workers(pending, workers)
            return
        for number, folder in enumerate(pending, total - len(pending) + 1):
            if folder is pending[0]:  # an analysis needs over twice the size of its files
                files = (each.pixel_data for each in folder.study.instances)
                prepare_memory(2 * sum(each.file_bytes for each in files if each))
            else:
                release_memory()
            with spinner(f"Study {number} of {total}", self.verbose) as show:
                record = folder.analyze(lambda stage: show(_STAGES.get(stage, stage)))
            yield folder, record

    def _lock(self) -> AbstractContextManager[object]:
        """The system frees the lock of a process that is killed."""
        self.out.mkdir(parents=True, exist_ok=True)
        return FileLock(self.out / ".tables.lock") if self.shard[1] > 1 else nullcontext()

    def _add(self, folder: StudyFolder, record: StudyRecord) -> None:
        """Save the record under the lock too, or another shard could write its rows before we append them."""
        with self._lock():
            folder.save(record)
            self._records[folder.path] = record
            if not append_rows(self.out, record):
                self._write_tables()

    def _read_records(self) -> None:
        """Read a record that needs a retry again each time, since its shard may have been restarted."""
        for folder in self.folders:
            if (known := self._records.get(folder.path)) is None or known.needs_retry:
                self._records.pop(folder.path, None)
                if record := folder.current_record():
                    self._records[folder.path] = record

    def _write_tables(self) -> Tables:
        self._read_records()
        if not (unfinished := len(self.folders) - len(self._records)):
            self._update_follow_ups()
        records = [self._records[each.path] for each in self.folders if each.path in self._records]
        if unfinished:  # any of those studies may be the prior of one that is finished
            records = [record.without_follow_up() for record in records]
        tables = Tables(records, self.found.unreadable, self.found.unreadable_scans, unfinished)
        tables.write(self.out)
        return tables

    def _update_follow_ups(self) -> None:
        records = [(folder, self._records[folder.path]) for folder in self.folders]
        by_patient: defaultdict[str, list[StudyRecord]] = defaultdict(list)
        for _, record in records:
            by_patient[record.patient_id] += [record] if record.visits else []
        for folder, record in records:
            of_patient = by_patient[record.patient_id]
            is_linked = record.visits and len(of_patient) <= MAX_STUDIES_PER_ID
            self._records[folder.path] = new = folder.update_follow_up(
                record, of_patient if is_linked else []
            )
            added = new.results[len(new.without_follow_up().results) :]
            if self.verbose and added and new.compared != record.compared:
                show_record(replace(new, results=added), self.out, folder.options.thresholds, in_full=False)

    def _show_start(self, own: Sequence[StudyFolder], kept: int) -> None:
        if self.verbose:
            show_unreadable(self.found.unreadable)
            if kept:
                print_line(f"Kept from an earlier run: {kept} of {len(own)} studies.", "dim")
        for folder in own if len(own) <= MAX_STUDIES_SHOWN_IN_FULL else ():
            self._show(folder, len(own))

    def _show(self, folder: StudyFolder, total: int) -> None:
        if self.verbose and (record := self._records.get(folder.path)):
            show_record(
                record, self.out, folder.options.thresholds, in_full=total <= MAX_STUDIES_SHOWN_IN_FULL
            )
