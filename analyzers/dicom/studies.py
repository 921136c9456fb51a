"""Finding the studies in files, folders and ZIP archives, and checking that each has one patient."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

from analyzers.dicom.instances import MAX_LONE_SLICES, Instance, Patient, read_instance
from analyzers.dicom.part10 import NotDicomError, UnreadableFileError
from analyzers.dicom.paths import (
    Archive,
    ArchiveError,
    archive_of,
    display_path,
    file_message,
    is_archive,
    walk_files,
)
from analyzers.errors import UnfitInputError
from analyzers.volume_headers import format_of


@dataclass(frozen=True)
class Study:
    uid: str
    patient: Patient
    instances: tuple[Instance, ...]  # never our own results
    conflict: str | None = None  # how its images disagree on the patient, or on the study
    damaged: tuple[str, ...] = ()  # a message for each damaged file that is, or may be, part of the study
    volume_files: tuple[Path, ...] = ()  # NIfTI, NRRD or MetaImage scans, in place of instances
    excluded: tuple[Instance, ...] = ()  # by a routing rule; used to choose series, but never measured
    unassigned_damage: tuple[str, ...] = ()  # those of `damaged` whose series is unknown
    date: str = ""  # as 2024-03-31; a manifest's date, which overrides the headers

    @classmethod
    def of_nifti(cls, *paths: Path | str) -> "Study":
        files = tuple(map(Path, paths))
        return cls(files[0].name, Patient(), (), volume_files=files)


@dataclass(frozen=True)
class FoundStudies:
    studies: list[Study]
    unreadable: Mapping[Path, str]  # the files that belong to no study, each with the reason
    archives: Sequence[Archive] = ()
    # The files, folders and archives that may each be a scan, and that no study accounts for.
    unreadable_scans: Mapping[Path, str] = field(default_factory=dict)

    def close(self) -> None:
        """Delete the files unpacked from archives now, without waiting for garbage collection."""
        for archive in self.archives:
            archive.close()


def is_volume_file(path: Path | str) -> bool:
    """Say from its name whether a file is NIfTI, NRRD or MetaImage."""
    return format_of(path) is not None


def volume_study(paths: Sequence[Path | str]) -> Study:
    if len(paths) > 2 or not all(map(is_volume_file, paths)):
        raise ValueError(
            "Give one or two NIfTI, NRRD or MetaImage scans of one patient, and no DICOM with them. "
            "List the scans of several patients in a CSV manifest."
        )
    return Study.of_nifti(*paths)


def find_studies(
    paths: Path | str | Iterable[Path | str], on_file: Callable[[Path], None] = lambda path: None
) -> list[Study]:
    """Return the studies in files, folders at any depth and ZIP archives.

    One or two NIfTI, NRRD or MetaImage files make one study. A missing path raises `FileNotFoundError`.
    """
    named = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    for path in named:
        os.stat(path)  # noqa: PTH116 - Path("") would be the working directory
    return [volume_study(named)] if any(map(is_volume_file, named)) else search_paths(named, on_file).studies


def open_one_study(paths: Sequence[Path]) -> FoundStudies:
    """Find the study of one row of a table of cases. Raise `UnfitInputError` unless there is exactly one."""
    if all(map(is_volume_file, paths)):
        return FoundStudies([Study.of_nifti(*paths)], {})
    if any(map(is_volume_file, paths)):
        raise UnfitInputError("The case mixes NIfTI and DICOM. Give both phases in one format.")
    if len((found := search_paths(paths)).studies) == 1:
        return found
    found.close()
    if found.studies:
        raise UnfitInputError(f"The case contains {len(found.studies)} studies. Give each a row of its own.")
    raise UnfitInputError(" ".join(["No DICOM study was found.", *list(found.unreadable.values())[:1]]))


def search_paths(
    paths: Iterable[Path | str], on_file: Callable[[Path], None] = lambda path: None
) -> FoundStudies:
    """Read every DICOM header once. A file that is missing or unreadable is listed, and raises no error."""
    refused: dict[Path, str] = {}
    archives: list[Archive] = []
    with ExitStack() as on_failure:
        on_failure.callback(FoundStudies([], {}, archives).close)
        studies, unreadable, scans = _read_studies(_files_in(paths, archives, refused), on_file)
        on_failure.pop_all()
    return FoundStudies(_join_lone_slices(studies), refused | unreadable, archives, refused | scans)


def _files_in(
    paths: Iterable[Path | str], archives: list[Archive], refused: dict[Path, str]
) -> Iterator[Path]:
    """Yield each file and each archive member. Add the archives and the errors to the last two arguments."""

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
) -> tuple[list[Study], dict[Path, str], dict[Path, str]]:
    by_study: defaultdict[str, list[Instance]] = defaultdict(list)
    damaged_by_folder: defaultdict[Path, list[str]] = defaultdict(list)
    unreadable: dict[Path, str] = {}
    possible_images: list[Path] = []
    scans: dict[Path, str] = {}
    for path in files:
        shown = display_path(path)
        try:
            if not (instance := read_instance(path)).is_own_result:
                by_study[instance.study_uid].append(instance)
        except UnreadableFileError as error:
            unreadable[shown] = _why_unreadable(path, error)
            if error.is_damaged:
                damaged_by_folder[path.parent].append(str(error))
            if is_volume_file(shown) or is_archive(shown):
                scans[shown] = unreadable[shown]
            elif error.is_damaged or shown.suffix.lower() == ".dcm":
                possible_images.append(path)
        on_file(shown)
    # If a folder has several studies, a damaged file cannot be assigned to one. Gaps in a series still show.
    studies_in = Counter(folder for found in by_study.values() for folder in {i.path.parent for i in found})
    damaged = {folder: found for folder, found in damaged_by_folder.items() if studies_in[folder] == 1}
    for path in (each for each in possible_images if studies_in[each.parent] != 1):
        shown = display_path(path)  # a folder with no readable image counts once
        scans.setdefault(shown if studies_in[path.parent] else shown.parent, unreadable[shown])
    return [_make_study(instances, damaged) for instances in by_study.values()], unreadable, scans


def _why_unreadable(path: Path, error: UnreadableFileError) -> str:
    if not (isinstance(error, NotDicomError) and (kind := format_of(display_path(path)))):
        return str(error)
    advice = f"{'unpack it and ' if archive_of(path) else ''}give the path of the file itself"
    return file_message(path, f"is not DICOM. To analyse a {kind} scan, {advice}, or list it in a manifest")


def _join_lone_slices(studies: Sequence[Study]) -> list[Study]:
    """Merge a folder's CT slices that each have their own study UID, so that they are declined only once."""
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


def _make_study(found: Sequence[Instance], damaged_by_folder: Mapping[Path, list[str]]) -> Study:
    intact = {(each.series_uid, each.sop_instance_uid) for each in found if not each.damage}
    # Ignore a damaged copy of an image if an intact copy is also here.
    instances = tuple(i for i in found if not i.damage or (i.series_uid, i.sop_instance_uid) not in intact)
    folders = dict.fromkeys(each.path.parent for each in instances) if damaged_by_folder else {}
    unassigned = tuple(message for folder in folders for message in damaged_by_folder.get(folder, ()))
    damaged = (*(each.damage for each in instances if each.damage), *unassigned)
    patients = [patient for patient, _ in Counter(each.patient for each in instances).most_common()]
    return Study(
        found[0].study_uid,
        _merge_patients(patients),
        instances,
        find_conflict(patients),
        damaged,
        unassigned_damage=unassigned,
    )


def _merge_patients(patients: Sequence[Patient]) -> Patient:
    """Take each field from the first patient record that has a value for it."""
    return Patient(*(next(filter(None, values), "") for values in zip(*map(astuple, patients), strict=True)))


def find_conflict(patients: Sequence[Patient]) -> str | None:
    """Return a message if the records identify different patients. An empty field matches any value."""
    stated = {fact for patient in patients for fact in _identity(patient) if fact[-1]}
    counts = Counter((name, part) for name, part, _ in stated)
    if fields := sorted({name for (name, _), count in counts.items() if count > 1}):
        return f"The images of this study disagree on the patient's {' and '.join(fields)}."
    return None


def _identity(patient: Patient) -> Iterator[tuple[str, int, str]]:
    """Yield (field, part, value) for each identifying field, with its formatting normalised."""
    yield "ID", 0, patient.id
    yield "ID issuer", 0, patient.issuer
    yield "birth date", 0, patient.birth_date.replace(".", "").replace("-", "")
    # A name has up to three spellings (alphabetic, ideographic, phonetic), and an image may omit some.
    for part, spelling in enumerate(unicodedata.normalize("NFKC", patient.name).casefold().split("=")):
        yield "name", part, "^".join(map(str.strip, spelling.split("^"))).rstrip("^")
