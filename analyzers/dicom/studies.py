"""Files gathered into studies."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from analyzers.dicom.instances import MAX_LONE_SLICES, Instance, Patient, read_instance
from analyzers.dicom.part10 import UnreadableFileError
from analyzers.dicom.paths import Archive, ArchiveError, display_path, file_message, is_archive, walk_files
from analyzers.volume_headers import format_of


@dataclass(frozen=True)
class Study:
    uid: str
    patient: Patient
    instances: tuple[Instance, ...]  # never our own results
    conflict: str | None = None  # how its images disagree on the patient, or on the study
    damaged: tuple[str, ...] = ()  # a sentence on each broken file that is, or may be, part of it
    volume_files: tuple[Path, ...] = ()  # NIfTI, NRRD or MetaImage scans, in place of instances
    excluded: tuple[Instance, ...] = ()  # by a routing rule: they may inform a choice, but are never measured

    @classmethod
    def of_nifti(cls, *paths: Path | str) -> "Study":
        files = tuple(map(Path, paths))
        return cls(files[0].name, Patient(), (), volume_files=files)


@dataclass(frozen=True)
class FoundStudies:
    studies: list[Study]
    unreadable: Mapping[Path, str]  # why each of these belongs to no study
    archives: Sequence[Archive] = ()

    def close(self) -> None:
        """Remove the files that were unpacked from archives now, not once the last reference has gone."""
        for archive in self.archives:
            archive.close()


def is_volume_file(path: Path | str) -> bool:
    """Say whether a file is NIfTI, or NRRD or MetaImage, which are accepted wherever NIfTI is."""
    return format_of(path) is not None


def find_studies(
    paths: Iterable[Path | str], on_file: Callable[[Path], None] = lambda path: None
) -> list[Study]:
    """Return the studies in these files, folders and ZIP archives, at any depth."""
    return search_paths(paths, on_file).studies


def search_paths(
    paths: Iterable[Path | str], on_file: Callable[[Path], None] = lambda path: None
) -> FoundStudies:
    """Read every header once, and account for the files that belong to no study."""
    refused: dict[Path, str] = {}
    archives: list[Archive] = []
    with ExitStack() as on_failure:
        on_failure.callback(FoundStudies([], {}, archives).close)
        studies, unreadable = _read_studies(_files_in(paths, archives, refused), on_file)
        on_failure.pop_all()
    return FoundStudies(_join_lone_slices(studies), refused | unreadable, archives)


def _files_in(
    paths: Iterable[Path | str], archives: list[Archive], refused: dict[Path, str]
) -> Iterator[Path]:
    """Yield each file, with an archive's files in its place. Add to `archives` and `refused` on the way."""

    def note_error(path: Path, error: OSError) -> None:
        refused[path] = file_message(path, f"cannot be read: {error.strerror}")

    for path in walk_files(paths, note_error):
        if not (is_archive(path) and path.is_file()):
            yield path
            continue
        archives.append(Archive(path))
        try:
            yield from archives[-1].unpack()
        except ArchiveError as error:
            refused[path] = str(error)


def _read_studies(
    files: Iterable[Path], on_file: Callable[[Path], None]
) -> tuple[list[Study], dict[Path, str]]:
    by_study: defaultdict[str, list[Instance]] = defaultdict(list)
    damaged_by_folder: defaultdict[Path, list[str]] = defaultdict(list)
    unreadable: dict[Path, str] = {}
    for path in files:
        try:
            if not (instance := read_instance(path)).is_own_result:
                by_study[instance.study_uid].append(instance)
        except UnreadableFileError as error:
            unreadable[display_path(path)] = str(error)
            if error.is_damaged:
                damaged_by_folder[path.parent].append(str(error))
        on_file(display_path(path))
    # A broken file in a folder of many studies says nothing of any: their geometry must show them whole.
    studies_in = Counter(folder for found in by_study.values() for folder in {i.path.parent for i in found})
    damaged = {folder: found for folder, found in damaged_by_folder.items() if studies_in[folder] == 1}
    return [_gather(instances, damaged) for instances in by_study.values()], unreadable


def _join_lone_slices(studies: Sequence[Study]) -> list[Study]:
    """Where each CT slice of a patient's folder has its own study UID, decline them once, as one study."""
    lone: defaultdict[tuple[Path, Patient], list[Study]] = defaultdict(list)
    for study in studies:
        if len(study.instances) == len(study.instances[0].slices) == 1:
            lone[study.instances[0].path.parent, study.patient].append(study)
    by_uid = {study.uid: study for study in studies}
    for first, *others in (group for group in lone.values() if len(group) > MAX_LONE_SLICES):
        instances = first.instances + tuple(by_uid.pop(study.uid).instances[0] for study in others)
        conflict = (
            f"Each of {len(instances)} CT images has its own study UID, as after faulty anonymisation. "
            "Export the scan again, with one study UID and one series UID."
        )
        by_uid[first.uid] = replace(first, instances=instances, conflict=conflict)
    return list(by_uid.values())


def _gather(found: Sequence[Instance], damaged_by_folder: Mapping[Path, list[str]]) -> Study:
    intact = {(each.series_uid, each.sop_instance_uid) for each in found if not each.damage}
    # A broken copy of an image that is also here whole loses nothing.
    instances = tuple(i for i in found if not i.damage or (i.series_uid, i.sop_instance_uid) not in intact)
    folders = dict.fromkeys(each.path.parent for each in instances) if damaged_by_folder else {}
    damaged = [each.damage for each in instances if each.damage]
    damaged += [sentence for folder in folders for sentence in damaged_by_folder.get(folder, ())]
    patients = [patient for patient, _ in Counter(each.patient for each in instances).most_common()]
    return Study(found[0].study_uid, _merge(patients), instances, find_conflict(patients), tuple(damaged))


def _merge(patients: Sequence[Patient]) -> Patient:
    """Take each field from the commonest record that fills it."""
    return Patient(*(next(filter(None, values), "") for values in zip(*map(astuple, patients), strict=True)))


def find_conflict(patients: Sequence[Patient]) -> str | None:
    stated = {fact for patient in patients for fact in _identity(patient) if fact[-1]}
    counts = Counter((field, part) for field, part, _ in stated)
    if fields := sorted({field for (field, _), count in counts.items() if count > 1}):
        return f"The images of this study disagree on the patient's {' and '.join(fields)}."
    return None


def _identity(patient: Patient) -> Iterator[tuple[str, int, str]]:
    """Yield (field, part, value) for what identifies a patient, without differences that mean nothing."""
    yield "ID", 0, patient.id
    yield "ID issuer", 0, patient.issuer
    yield "birth date", 0, patient.birth_date.replace(".", "").replace("-", "")
    # A name has up to three spellings (alphabetic, ideographic, phonetic), and an image may omit some.
    for part, spelling in enumerate(unicodedata.normalize("NFKC", patient.name).casefold().split("=")):
        yield "name", part, "^".join(map(str.strip, spelling.split("^"))).rstrip("^")
