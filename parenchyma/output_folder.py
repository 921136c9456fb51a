"""The output folder of `analyze`: result.json, results.csv, and a folder for each study.

A study's folder has its DICOM objects, pages and maps. Its record, study.json, is written last, and lets a
later run skip the study.
"""

import hashlib
import json
import logging
import re
import shutil
import tempfile
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path

from analyzers.dicom.studies import Study
from analyzers.models.store import chosen_model_folder, read_card
from analyzers.models.tasks import TASKS
from analyzers.output import DECIMALS, JsonObject, as_csv, region_rows, write_atomically
from analyzers.pipeline import AnalyzerStatus, analyze, superseded_declines
from analyzers.product import VERSION
from analyzers.protocol import Options, families_of, installed_analyzers
from analyzers.results import Result, Status, VoxelMap, score_entry
from analyzers.volume_headers import with_data_file
from sr_templates.score_text import score_summary
from sr_templates.types import Policy

log = logging.getLogger(__name__)

RECORD_NAME = "study.json"
NOT_ANALYSED = "not analysed"
_ZERO_SECONDS = dict.fromkeys(("read", "segment", "register"), 0.0)  # result.json always has these stages
_FIRST_COLUMNS = ("patient_id", "study", "analyzer", "status", "region")
_LAST_COLUMNS = ("reason", "warnings", "notes", "lifted_limits", "parameters")


@dataclass(frozen=True)
class StudyRecord:
    fingerprint: str  # of the input files and the settings; a run resumes only where it matches
    study: str
    patient_id: str
    reason: str | None  # why there are no results
    results: list[JsonObject]  # as in result.json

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
        return next((status.value for status in by_priority if status in found), NOT_ANALYSED)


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

    @property
    def path(self) -> Path:
        label = re.sub(r"[^A-Za-z0-9]+", "-", self.study.patient.id).strip("-")[:32] or "study"
        return self.out / f"{label}-{_digest([self.study.uid, self.study.volume_files])[:10]}"

    def reusable_record(self) -> StudyRecord | None:
        """Return an earlier run's record, if the input and settings are the same and all its files exist."""
        record = _read_record(self.path)
        if record and record.fingerprint == self._fingerprint() and record.outcome != Status.FAILED:
            return record if all((self.out / name).is_file() for name in record.files) else None
        return None

    def run(self, on_stage: Callable[[str], None]) -> StudyRecord:
        _clear(self.path)
        fingerprint, analysis = self._fingerprint(), analyze(self.study, self.options, on_stage=on_stage)
        on_stage("write")
        results = list(map(self._write_result, analysis.results, _file_stems(analysis.results), count()))
        record = StudyRecord(fingerprint, self.study.uid, self.study.patient.id, analysis.reason, results)
        write_atomically(self.path / RECORD_NAME, _as_json(asdict(record)))
        return record

    def _fingerprint(self) -> str:
        study, options = self.study, self.options
        paths = [*(each.path for each in study.instances), *study.volume_files, *options.masks.values()]
        files = sorted(_name_size_and_time(file) for path in paths for file in with_data_file(path))
        cards = [read_card(folder) for task in TASKS if (folder := chosen_model_folder(task, options.models))]
        settings = replace(options, device="auto", models={})
        analyzers = [(analyzer.name, analyzer.version) for analyzer in installed_analyzers()]
        return _digest([VERSION, analyzers, settings, cards, self.policy, files, study.damaged])

    def _write_result(self, result: Result, stem: str, index: int) -> JsonObject:
        start = time.perf_counter()
        files: JsonObject = {"objects": [], "pages": [], "maps": {}}
        if result.status is Status.DONE:
            try:
                files = self._write_files(result, f"{self.path.name}/{stem}", index)
            except Exception as error:
                if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                    raise  # a full disk would fail every later study too
                log.exception("The objects of study %s could not be made", self.study.uid)
                reason = f"Rendering raised {type(error).__name__}: {error}"
                result = replace(result, status=Status.FAILED, findings=None, scores=(), reason=reason)
        write_seconds = time.perf_counter() - start
        seconds = {**result.seconds, "write": write_seconds, "total": result.seconds["total"] + write_seconds}
        return _json_entry(replace(result, seconds=seconds), self.study) | files

    def _write_files(self, result: Result, stem: str, index: int) -> JsonObject:
        from sr_templates.render import render  # slow to import, and not needed for a resumed study

        rendering, findings = render(result, self.policy), result.findings
        objects = {f"{stem}-{each.name}.dcm": each for each in rendering.objects}
        pages = {f"{stem}-page-{number}.png": page for number, page in enumerate(rendering.pages, 1)}
        pages |= {f"{stem}-{task}-grad-cam.png": page for task, page in rendering.score_pages.items()}
        for name, each in objects.items():
            with (self.out / name).open("wb") as file:
                each.write(file)
        for name, page in pages.items():
            page.save(self.out / name, compress_level=3)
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
    if (saved := _read_record(folder)) is None or saved.fingerprint != record.fingerprint:
        raise FileNotFoundError(
            f"This result's files in {folder} have been deleted, or replaced by a later run."
        )


def copy_study(record: StudyRecord, source: Path, target: Path) -> None:
    check_unchanged(source, record)
    if source.resolve() != target.resolve():
        _clear(target)
        for name in (Path(each).name for each in record.files):
            shutil.copyfile(source / name, target / name)
        write_atomically(target / RECORD_NAME, _as_json(asdict(record)))


def write_tables(out: Path, records: Collection[StudyRecord], unreadable: Mapping[Path, str]) -> None:
    """Write result.json and results.csv."""
    contents = {
        "results": [result for record in records for result in record.results],
        "not_analysed": not_analysed(records),
        "unreadable_files": {str(path): why for path, why in unreadable.items()},
    }
    write_atomically(out / "result.json", _as_json(contents))
    write_atomically(out / "results.csv", as_csv(*table(records)).encode(errors="backslashreplace"))


def not_analysed(records: Iterable[StudyRecord]) -> list[JsonObject]:
    empty = (record for record in records if not record.results)
    return [{"study": each.study, "patient_id": each.patient_id, "reason": each.reason} for each in empty]


def table(records: Iterable[StudyRecord]) -> tuple[list[str], list[JsonObject]]:
    """Return the columns and the rows of results.csv.

    Between the first and last columns come the measurements, scores, quality figures and inputs that any
    result has, in the order of the fullest rows.
    """
    rows = [row for record in records for row in _rows(record)]
    keys = dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row)
    middle = (key for key in keys if key not in _FIRST_COLUMNS + _LAST_COLUMNS)
    return [*_FIRST_COLUMNS, *middle, *_LAST_COLUMNS], rows


def _rows(record: StudyRecord) -> Iterator[JsonObject]:
    """Yield a row for each region of each result, or one row if there are no regions or no results."""
    study = {"patient_id": record.patient_id, "study": record.study}
    if not record.results:
        yield study | {"status": NOT_ANALYSED, "reason": record.reason}
    for result in record.shown_results:
        remarks = {key: " ".join(result[key]) for key in ("warnings", "notes", "lifted_limits")}
        remarks["parameters"] = "; ".join(result.get("parameters", ()))
        shared = study | {key: result[key] for key in ("analyzer", "status", "reason")} | remarks
        for cells in region_rows(result["measurements"], result["scores"]):
            yield shared | cells | result["quality"] | result["inputs"]


def _json_entry(result: Result, study: Study) -> JsonObject:
    findings = result.findings
    return {
        "analyzer": result.analyzer,
        "version": result.version,
        "study": study.uid,
        "patient_id": study.patient.id,
        "status": str(result.status),
        "reason": result.reason,
        "summary": findings.summary if findings else None,
        "warnings": list(result.warnings),
        "notes": list(findings.notes) if findings else [],
        "parameters": list(findings.parameters) if findings else [],
        "lifted_limits": list(result.lifted_limits),
        "inputs": {role: source.uid for role, source in result.inputs.items()},
        "passed_over": dict(result.passed_over),
        "measurements": {region: _rounded(values.items()) for region, values in result.measurements.items()},
        "quality": _rounded((m.key, value) for m, value in findings.quality.items()) if findings else {},
        "scores": [score_entry(score) for score in result.scores],
        "score_summaries": [score_summary(score) for score in result.scores],
        "seconds": {
            stage: round(value, 2) for stage, value in (_ZERO_SECONDS | dict(result.seconds)).items()
        },
    }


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


def _as_json(value: object) -> bytes:
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
