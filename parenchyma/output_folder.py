"""A study's folder in the output of `analyze`: its DICOM objects, pages and maps, and its record.

The record, study.json, is written last. It lets a later run skip the study, and the tables are made from it.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import time
import weakref
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from io import BytesIO
from itertools import count, repeat
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from imagecodecs import PNG, png_encode

from analyzers import follow_up
from analyzers.cores import thread_limit
from analyzers.dicom.facts import read_study_facts
from analyzers.dicom.paths import display_path, walk_files
from analyzers.dicom.studies import Study
from analyzers.errors import UnfitInputError
from analyzers.models.store import chosen_model_folder, failed_validation, read_card
from analyzers.models.tasks import TASKS
from analyzers.output import DECIMALS, JsonObject, as_json, write_atomically
from analyzers.pipeline import AnalyzerStatus, analyze, superseded_declines
from analyzers.product import VERSION
from analyzers.protocol import Options, families_of, installed_analyzers
from analyzers.results import Result, Status, VoxelMap, score_entry
from analyzers.visits import Visit
from analyzers.volume_headers import with_data_file
from parenchyma.manifest import ManifestRow
from sr_templates.header import read_header
from sr_templates.score_text import score_summary
from sr_templates.types import Policy, RenderedObject

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

RECORD_NAME = "study.json"
NOT_ANALYSED, UNREADABLE = "not analysed", "unreadable"
_ZERO_SECONDS = dict.fromkeys(("read", "segment", "register"), 0.0)  # result.json always has these stages


@dataclass(frozen=True)
class StudyRecord:
    fingerprint: str  # of the input files and the settings; a run resumes only where it matches
    study: str
    patient_id: str
    reason: str | None  # why there are no results
    results: list[JsonObject]  # as in result.json
    folder: str = ""  # its name. The records of version 0.1.0 end before this field
    facts: JsonObject = field(default_factory=dict)  # `StudyFacts`, the source path and the release
    is_readable: bool = True
    visits: list[JsonObject] = field(default_factory=list)  # each `Visit`, for the patient's follow-ups
    header: str = ""  # the patient and the study for a follow-up's objects, in Base64; empty for NIfTI
    compared: str = ""  # a digest of the records that its follow-up was made from

    def without_follow_up(self) -> "StudyRecord":
        return replace(
            self, results=[r for r in self.results if r["analyzer"] != follow_up.NAME], compared=""
        )

    @property
    def files(self) -> list[str]:
        """Paths relative to the output folder."""
        return [path for r in self.results for path in (*r["objects"], *r["pages"], *r["maps"].values())]

    @property
    def shown_results(self) -> list[JsonObject]:
        """The results, without any decline that was followed by a fallback's result."""
        families = families_of(installed_analyzers())
        outcomes = ((str(result["analyzer"]), result["status"]) for result in self.results)
        statuses = [AnalyzerStatus(name, families.get(name, name), status) for name, status in outcomes]
        hidden = superseded_declines(statuses)
        return [result for result, is_hidden in zip(self.results, hidden, strict=True) if not is_hidden]

    @property
    def outcome(self) -> str:
        found = {result["status"] for result in self.results}
        by_priority = (Status.FAILED, Status.DONE, Status.DECLINED)
        otherwise = NOT_ANALYSED if self.is_readable else UNREADABLE
        return next((status.value for status in by_priority if status in found), otherwise)

    @property
    def needs_retry(self) -> bool:
        """The cause may pass without a change to the files, as with a lack of memory or of permission."""
        return self.outcome in (Status.FAILED, UNREADABLE)


class OutputFolder:
    """The user's folder, or else a temporary one that is deleted along with this object."""

    def __init__(self, path: Path | None) -> None:
        self.is_temporary = path is None
        self.path = path or Path(tempfile.mkdtemp(prefix="parenchyma-results-"))
        if self.is_temporary:
            weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@dataclass(frozen=True)
class StudyFolder:
    study: Study
    out: Path
    options: Options
    policy: Policy
    with_masks: bool = False  # write the label maps even without `options.maps`, but leave them unlisted
    row: ManifestRow | None = None  # if there is one, `study` is that of the row, and has no images yet

    @cached_property
    def path(self) -> Path:
        label = re.sub(r"[^A-Za-z0-9]+", "-", self.study.patient.id).strip("-")[:32] or "study"
        return self.out / f"{label}-{_digest([self.study.uid, self.study.volume_files])[:10]}"

    def current_record(self) -> StudyRecord | None:
        """Return the saved record, if the input and settings are the same and all its files exist."""
        record = _read_record(self.path)
        if record and record.fingerprint == self._fingerprint:
            record = replace(record, facts=record.facts | {"source_path": self._source_path})  # it may move
            return record if all((self.out / name).is_file() for name in record.files) else None
        return None

    def analyze(self, on_stage: Callable[[str], None] = lambda stage: None) -> StudyRecord:
        """Write the study's files, and return the record to `save`."""
        _clear(self.path)
        record = self._new_record(self.study)  # first, so that a file that changes meanwhile is noticed later
        with ExitStack() as stack:
            try:
                opened = self.row.open(self.options) if self.row else nullcontext((self.study, self.options))
                study, options = stack.enter_context(opened)
            except UnfitInputError as error:
                return replace(record, reason=str(error), is_readable=False)
            record, analysis = self._new_record(study), analyze(study, options, on_stage=on_stage)
            on_stage("write")
            stems = _file_stems(analysis.results)
            results = list(map(self._write_result, repeat(record), analysis.results, stems, count()))
            written = zip(analysis.results, results, strict=True)
            of_ct = [result for result, entry in written if result.visit and entry["status"] == Status.DONE]
            visits, header = [each.visit.as_json() for each in of_ct if each.visit], _stored_header(of_ct)
        return replace(record, reason=analysis.reason, results=results, visits=visits, header=header)

    def update_follow_up(self, record: StudyRecord, of_patient: Sequence[StudyRecord]) -> StudyRecord:
        """Compare the study with its patient's other studies, unless that was done with the same records."""
        compared = _digest(sorted(each.fingerprint for each in of_patient)) if len(of_patient) > 1 else ""
        saved = record if compared == record.compared else self.current_record() or record
        if compared == saved.compared:  # another shard may have done it
            return saved
        self.save(record := saved.without_follow_up())
        for name in set(saved.files).difference(record.files):
            (self.out / name).unlink(missing_ok=True)
        result = _follow_up(record, of_patient)
        entries = [self._write_result(record, result, result.analyzer, len(record.results))] if result else []
        self.save(record := replace(record, results=record.results + entries, compared=compared))
        return record

    def failed_record(self, reason: str) -> StudyRecord:
        """Return the record of a study that failed outside any one analyzer."""
        record = self._new_record(self.study)
        result = Result("analysis", VERSION, Status.FAILED, reason=reason)
        return replace(record, results=[self._write_result(record, result, "", 0)])

    def save(self, record: StudyRecord) -> None:
        write_atomically(self.path / RECORD_NAME, as_json(asdict(record)))

    def clear(self) -> None:
        _clear(self.path)

    def _new_record(self, study: Study) -> StudyRecord:
        facts = asdict(read_study_facts(study)) | {"source_path": self._source_path, "release": VERSION}
        return StudyRecord(self._fingerprint, study.uid, study.patient.id, None, [], self.path.name, facts)

    @cached_property
    def _source_path(self) -> str:
        """The first path that was named, or else the deepest one that has all of the study's files."""
        named = list(self.row.scans.values() if self.row else self.study.volume_files)[:1]
        paths = named or [display_path(each.path) for each in self.study.instances]
        return os.path.commonpath([each.absolute() for each in paths]) if paths else ""

    @cached_property
    def _fingerprint(self) -> str:
        study, options, row = self.study, self.options, self.row
        paths = [*(each.path for each in study.instances), *study.volume_files, *options.masks.values()]
        paths += walk_files([*row.scans.values(), *row.masks.values()] if row else (), lambda *error: None)
        files = sorted(_name_size_and_time(file) for path in paths for file in with_data_file(path))
        cards = [read_card(folder) for task in TASKS if (folder := chosen_model_folder(task, options.models))]
        models = [*cards, *filter(None, map(failed_validation, cards))]
        settings = replace(options, device="auto", models={})
        analyzers = [(analyzer.name, analyzer.version) for analyzer in installed_analyzers()]
        return _digest([VERSION, analyzers, settings, models, self.policy, files, study.damaged, row])

    def _write_result(self, record: StudyRecord, result: Result, stem: str, index: int) -> JsonObject:
        start = time.perf_counter()
        files: JsonObject = {"objects": [], "pages": [], "maps": {}}
        if result.status is Status.DONE:
            try:
                files = self._write_files(result, f"{self.path.name}/{stem}", index, record.header)
            except Exception as error:
                if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                    raise  # a full disk would fail every later study too
                log.exception("The objects of study %s could not be made", record.study)
                reason = f"Rendering raised {type(error).__name__}: {error}"
                result = replace(
                    result, status=Status.FAILED, findings=None, comparison=None, scores=(), reason=reason
                )
        write_seconds = time.perf_counter() - start
        total_seconds = result.seconds.get("total", 0) + write_seconds
        seconds = {**result.seconds, "write": write_seconds, "total": total_seconds}
        return _json_entry(replace(result, seconds=seconds), record) | files

    def _write_files(self, result: Result, stem: str, index: int, header: str) -> JsonObject:
        from sr_templates.render import render  # slow to import, and not needed for a resumed study

        source = read_header(BytesIO(b64decode(header))) if header else None
        rendering, findings = render(result, self.policy, source), result.findings
        objects = {f"{stem}-{each.name}.dcm": each for each in rendering.objects}
        pages = {f"{stem}-page-{number}.png": page for number, page in enumerate(rendering.pages, 1)}
        pages |= {f"{stem}-{task}-grad-cam.png": page for task, page in rendering.score_pages.items()}
        with ThreadPoolExecutor(thread_limit()) as pool:
            saved = [pool.submit(_write_png, page, self.out / name) for name, page in pages.items()]
            saved += [pool.submit(_write_object, each, self.out / name) for name, each in objects.items()]
        for future in saved:
            future.result()
        maps = {}
        for key, voxel_map in findings.maps.items() if findings else ():
            maps[key] = f"{stem}-{key}.nii.gz"
            _write_map(voxel_map, self.out / maps[key])
        if findings and self.with_masks:
            for mask in (each for each in findings.label_maps if each.key not in maps):
                path = masks_folder(self.path, index) / f"{mask.key}.nii.gz"
                _write_map(VoxelMap(mask.labels, findings.reference.grid), path)
        return {"objects": list(objects), "pages": list(pages), "maps": maps}


def masks_folder(study_folder: Path, result_index: int) -> Path:
    return study_folder / f"masks-{result_index}"


def check_unchanged(folder: Path, record: StudyRecord) -> None:
    """A later run into the same folder replaces the files, which then no longer match the record."""
    saved = _read_record(folder)
    if not saved or saved.fingerprint != record.fingerprint or record.compared not in ("", saved.compared):
        raise FileNotFoundError(
            f"This result's files in {folder} have been deleted, or replaced by a later run."
        )


def copy_study(record: StudyRecord, source: Path, target: Path) -> None:
    check_unchanged(source, record)
    if source.resolve() != target.resolve():
        _clear(target)
        for name in (Path(each).name for each in record.files):
            shutil.copyfile(source / name, target / name)
        write_atomically(target / RECORD_NAME, as_json(asdict(record)))


def _json_entry(result: Result, record: StudyRecord) -> JsonObject:
    findings, content = result.findings, result.content
    return {
        "analyzer": result.analyzer,
        "version": result.version,
        "study": record.study,
        "patient_id": record.patient_id,
        "status": str(result.status),
        "reason": result.reason,
        "summary": content.summary if content else None,
        "prior": result.prior,
        "changed": result.changed,
        "warnings": list(result.warnings),
        "notes": list(content.notes) if content else [],
        "parameters": list(content.parameters) if content else [],
        "lifted_limits": list(result.lifted_limits),
        "inputs": {role: source.uid for role, source in result.inputs.items()},
        "acquisitions": {role: asdict(each) for role, each in result.acquisitions.items()},
        "passed_over": dict(result.passed_over),
        "measurements": {region: _rounded(values.items()) for region, values in result.measurements.items()},
        "quality": _rounded((m.key, value) for m, value in findings.quality.items()) if findings else {},
        "scores": [score_entry(score) for score in result.scores],
        "score_summaries": [score_summary(score) for score in result.scores],
        "seconds": {
            stage: round(value, 2) for stage, value in (_ZERO_SECONDS | dict(result.seconds)).items()
        },
    }


def _follow_up(record: StudyRecord, of_patient: Iterable[StudyRecord]) -> Result | None:
    visits = [Visit.from_json(visit) for each in of_patient for visit in each.visits]
    try:
        return follow_up.compare(list(map(Visit.from_json, record.visits)), visits)
    except Exception as error:  # it must not keep the rest of the cohort from its tables
        log.exception("%s failed on study %s", follow_up.NAME, record.study)
        return Result(follow_up.NAME, VERSION, Status.FAILED, reason=f"{type(error).__name__}: {error}")


def _stored_header(results: Iterable[Result]) -> str:
    frames = (frame for each in results if each.findings for frame in each.findings.reference.source.frames)
    frame = next(filter(None, frames), None)
    return b64encode(read_header(frame.path).as_bytes()).decode() if frame else ""


def _read_record(folder: Path) -> StudyRecord | None:
    try:
        return StudyRecord(**json.loads((folder / RECORD_NAME).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _clear(folder: Path) -> None:
    """Delete what an earlier run wrote, so that no old page is left beside a new result."""
    folder.mkdir(parents=True, exist_ok=True)
    if earlier := _read_record(folder):
        (folder / RECORD_NAME).unlink()
        for name in earlier.files:
            (folder / Path(name).name).unlink(missing_ok=True)


def _write_object(rendered: RenderedObject, path: Path) -> None:
    with path.open("wb") as file:
        rendered.write(file)


def _write_png(page: "Image", path: Path) -> None:
    """Pillow tries every filter on each row, which takes twice as long and gives no smaller a file."""
    path.write_bytes(png_encode(np.asarray(page), level=3, filter=PNG.FILTER.UP))


def _write_map(voxel_map: VoxelMap, path: Path) -> None:
    from analyzers.volume_files import write_map  # SimpleITK is slow to import

    path.parent.mkdir(exist_ok=True)
    write_map(voxel_map, path)


def _file_stems(results: Iterable[Result]) -> Iterator[str]:
    """An analyzer may give several results, as for two radiographs, and each needs its own file names."""
    counts: Counter[str] = Counter()
    for result in results:
        counts[result.analyzer] += 1
        number = counts[result.analyzer]
        yield f"{result.analyzer}-{number}" if number > 1 else result.analyzer


def _rounded(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    return {key: round(float(value), DECIMALS) for key, value in values}


def _name_size_and_time(path: Path) -> tuple[str, int, int]:
    try:
        status = path.stat()
    except OSError:  # it was deleted after the search, and the analysis will report that
        return path.name, -1, -1
    return path.name, status.st_size, status.st_mtime_ns


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
