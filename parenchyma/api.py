"""A run over any number of studies: it writes as it goes, and takes up where the last one stopped."""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from analyzers.dicom.studies import FoundStudies, search_paths
from analyzers.protocol import Options
from analyzers.results import Status
from parenchyma.cohort import StudyFolder, StudyRecord, write_tables
from parenchyma.display import print_line, show_record, show_unreadable, spinner
from sr_templates.types import Policy

SHOWN_IN_FULL = 3
_STAGES = {
    "read": "reading",
    "segment": "finding the lungs",
    "register": "registering",
    "measure": "measuring",
    "score": "scoring",
    "write": "writing",
}


def look_through(paths: Sequence[Path]) -> FoundStudies:
    with spinner() as progress:
        task, files = progress.add_task("Looking for studies"), count(1)
        return search_paths(
            paths,
            lambda path: progress.update(task, description=f"Looking for studies: {next(files):,} files"),
        )


def run_cohort(found: FoundStudies, out: Path, options: Options, policy: Policy) -> list[StudyRecord]:
    folders = [StudyFolder(study, out, options, policy) for study in found.studies]
    records = [folder.reusable_record() for folder in folders]
    in_full = len(folders) <= SHOWN_IN_FULL
    write_tables(out, list(filter(None, records)), found.unreadable)
    show_unreadable(found.unreadable)
    if finished := list(filter(None, records)):
        print_line(f"Kept from an earlier run: {len(finished)} of {len(folders)} studies.", "dim")
        for record in finished if in_full else ():
            show_record(record, out, in_full=True)
    # A study that was begun and never finished may be what killed the last run, so it goes last.
    pending = [index for index, record in enumerate(records) if not record]
    pending.sort(key=lambda index: folders[index].path.exists())
    for place, index in enumerate(pending, len(finished) + 1):
        records[index] = record = _analyse(folders[index], f"Study {place} of {len(folders)}")
        write_tables(out, list(filter(None, records)), found.unreadable)
        show_record(record, out, in_full=in_full)
    return list(filter(None, records))


def outcome_of(record: StudyRecord) -> str:
    statuses = (Status.FAILED, Status.DONE, Status.DECLINED)
    return next((status for status in statuses if record.has(status)), "not analysed")


def closing_line(records: Sequence[StudyRecord], out: Path) -> str:
    if not records:
        return "No DICOM study was found."
    counts = ", ".join(f"{number} {outcome}" for outcome, number in Counter(map(outcome_of, records)).items())
    return f"Studies: {counts}. The figures are in {out / 'results.csv'} and {out / 'result.json'}."


def _analyse(folder: StudyFolder, title: str) -> StudyRecord:
    with spinner() as progress:
        task = progress.add_task(title)
        return folder.run(
            lambda stage: progress.update(task, description=f"{title}: {_STAGES.get(stage, stage)}")
        )
