"""One study's files in the output folder, and its record: what result.json says of it."""

import hashlib
import json
import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from analyzers.dicom.studies import Study
from analyzers.models.store import chosen_model_folder, read_card
from analyzers.models.tasks import TASKS
from analyzers.output import DECIMALS, JsonObject, as_csv, region_rows, write_atomically
from analyzers.pipeline import AnalyzerStatus, analyze, superseded_declines
from analyzers.product import VERSION
from analyzers.protocol import Options, families_of, installed_analyzers
from analyzers.results import Result, Status, score_entry
from analyzers.volume_headers import with_data_file
from sr_templates.score_text import score_summary
from sr_templates.types import Policy

log = logging.getLogger(__name__)

RECORD_NAME = "study.json"
_NO_TIME = dict.fromkeys(("read", "segment", "register"), 0.0)


@dataclass(frozen=True)
class StudyRecord:
    fingerprint: str
    study: str
    patient_id: str
    reason: str | None  # why there are no results
    results: list[JsonObject]

    @property
    def files(self) -> list[str]:
        return [path for r in self.results for path in (*r["objects"], *r["pages"], *r["maps"].values())]

    @property
    def shown_results(self) -> list[JsonObject]:
        """All but the declines that a fallback has answered, which only result.json keeps."""
        families = families_of(installed_analyzers())
        outcomes = ((str(result["analyzer"]), result["status"]) for result in self.results)
        answers = [AnalyzerStatus(name, families.get(name, name), status) for name, status in outcomes]
        return [
            r
            for r, is_hidden in zip(self.results, superseded_declines(answers), strict=True)
            if not is_hidden
        ]

    def has(self, status: Status) -> bool:
        return any(result["status"] == status for result in self.results)


@dataclass(frozen=True)
class StudyFolder:
    study: Study
    out: Path
    options: Options
    policy: Policy

    @property
    def path(self) -> Path:
        label = re.sub(r"[^A-Za-z0-9]+", "-", self.study.patient.id).strip("-")[:32] or "study"
        return self.out / f"{label}-{_digest([self.study.uid, self.study.volume_files])[:10]}"

    def reusable_record(self) -> StudyRecord | None:
        """Return an earlier run's record, if it is of this input and these settings, and is whole."""
        record = self._saved_record()
        if record and record.fingerprint == self._fingerprint() and not record.has(Status.FAILED):
            return record if all((self.out / name).is_file() for name in record.files) else None
        return None

    def run(self, on_stage: Callable[[str], None]) -> StudyRecord:
        self._clear()
        fingerprint, analysis = self._fingerprint(), analyze(self.study, self.options, on_stage=on_stage)
        on_stage("write")
        results = list(map(self._written, analysis.results, _names(analysis.results)))
        record = StudyRecord(fingerprint, self.study.uid, self.study.patient.id, analysis.reason, results)
        write_atomically(self.path / RECORD_NAME, as_json(asdict(record)))
        return record

    def _saved_record(self) -> StudyRecord | None:
        try:
            return StudyRecord(**json.loads((self.path / RECORD_NAME).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def _clear(self) -> None:
        """Remove what an earlier run wrote, so that no stale page lies beside a new result."""
        self.path.mkdir(parents=True, exist_ok=True)
        if earlier := self._saved_record():
            (self.path / RECORD_NAME).unlink()
            for name in earlier.files:
                (self.path / Path(name).name).unlink(missing_ok=True)

    def _fingerprint(self) -> str:
        paths = [
            *(each.path for each in self.study.instances),
            *self.study.volume_files,
            *self.options.masks.values(),
        ]
        files = sorted(_stamp(file) for path in paths for file in with_data_file(path))
        cards = [
            read_card(folder) for task in TASKS if (folder := chosen_model_folder(task, self.options.models))
        ]
        options = replace(self.options, device="auto", models={})
        analyzers = [(analyzer.name, analyzer.version) for analyzer in installed_analyzers()]
        return _digest([VERSION, analyzers, options, cards, self.policy, files, self.study.damaged])

    def _written(self, result: Result, name: str) -> JsonObject:
        start = time.perf_counter()
        files: JsonObject = {"objects": [], "pages": [], "maps": {}}
        if result.status is Status.DONE:
            try:
                files = self._write_files(result, name)
            except Exception as error:
                if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                    raise  # a full disk would fail every later study too
                log.exception("The objects of study %s could not be made", self.study.uid)
                reason = f"Rendering raised {type(error).__name__}: {error}"
                result = replace(result, status=Status.FAILED, findings=None, scores=(), reason=reason)
        write_seconds = time.perf_counter() - start
        seconds = {**result.seconds, "write": write_seconds, "total": result.seconds["total"] + write_seconds}
        return _entry(replace(result, seconds=seconds), self.study) | files

    def _write_files(self, result: Result, result_name: str) -> JsonObject:
        from sr_templates.render import render

        rendering, stem = render(result, self.policy), f"{self.path.name}/{result_name}"
        objects = {f"{stem}-{each.name}.dcm": each for each in rendering.objects}
        pages = {f"{stem}-page-{number}.png": page for number, page in enumerate(rendering.pages, 1)}
        pages |= {f"{stem}-{task}-grad-cam.png": page for task, page in rendering.score_pages.items()}
        for name, each in objects.items():
            with (self.out / name).open("wb") as file:
                each.write(file)
        for name, page in pages.items():
            page.save(self.out / name, compress_level=3)
        voxel_maps = result.findings.maps if result.findings else {}
        maps = {key: f"{stem}-{key}.nii.gz" for key in voxel_maps}
        for key, name in maps.items():
            from analyzers.volume_files import write_map  # SimpleITK is slow to import

            write_map(voxel_maps[key], self.out / name)
        return {"objects": list(objects), "pages": list(pages), "maps": maps}


def as_json(value: object) -> bytes:
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def _names(results: Iterable[Result]) -> Iterator[str]:
    """An analyzer may give several results, as for two radiographs, and each needs files of its own."""
    counts: Counter[str] = Counter()
    for result in results:
        counts[result.analyzer] += 1
        number = counts[result.analyzer]
        yield f"{result.analyzer}-{number}" if number > 1 else result.analyzer


def _entry(result: Result, study: Study) -> JsonObject:
    findings = result.findings
    return {
        "analyzer": result.analyzer,
        "version": result.version,
        "study": study.uid,
        "patient_id": study.patient.id,
        "status": result.status,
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
        "seconds": {stage: round(seconds, 2) for stage, seconds in (_NO_TIME | dict(result.seconds)).items()},
    }


def _rounded(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    return {key: round(value, DECIMALS) for key, value in values}


def _stamp(path: Path) -> tuple[str, int, int]:
    try:
        status = path.stat()
    except OSError:  # it has gone since the survey, and the analysis will say so
        return path.name, -1, -1
    return path.name, status.st_size, status.st_mtime_ns


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


# MERGED: result.json and results.csv: every study of a run in one file each.


_LEADING = ("patient_id", "study", "analyzer", "status", "region")
_TRAILING = ("reason", "warnings", "notes", "lifted_limits", "parameters")


def write_tables(out: Path, records: Sequence[StudyRecord], unreadable: Mapping[Path, str]) -> None:
    whole = {
        "results": [result for record in records for result in record.results],
        "not_analysed": [
            {"study": record.study, "patient_id": record.patient_id, "reason": record.reason}
            for record in records
            if not record.results
        ],
        "unreadable_files": {str(path): why for path, why in unreadable.items()},
    }
    write_atomically(out / "result.json", as_json(whole))
    write_atomically(out / "results.csv", _table([row for record in records for row in _rows(record)]))


def _rows(record: StudyRecord) -> Iterator[JsonObject]:
    """A row for each region of each result, and one for whatever has no regions."""
    study = {"patient_id": record.patient_id, "study": record.study}
    if not record.results:
        yield study | {"status": "not analysed", "reason": record.reason}
    for result in record.shown_results:
        remarks = {key: " ".join(result[key]) for key in ("warnings", "notes", "lifted_limits")}
        remarks["parameters"] = "; ".join(result.get("parameters", ()))
        shared = study | {key: result[key] for key in ("analyzer", "status", "reason")} | remarks
        for cells in region_rows(result["measurements"], result["scores"]):
            yield shared | cells | result["quality"] | result["inputs"]


def _table(rows: Sequence[JsonObject]) -> bytes:
    fullest_first = sorted(rows, key=len, reverse=True)
    middle = dict.fromkeys(key for row in fullest_first for key in row if key not in _LEADING + _TRAILING)
    return as_csv([*_LEADING, *middle, *_TRAILING], rows).encode(errors="backslashreplace")
