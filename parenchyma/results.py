"""What `parenchyma.analyze` returns. The figures are in memory; images are read from disk when asked for."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from PIL import Image

from analyzers.output import JsonObject
from parenchyma import output_folder
from parenchyma.arguments import output_path
from parenchyma.display import describe_outcomes, literal_text, remarks_of
from parenchyma.output_folder import OutputFolder, StudyRecord
from parenchyma.tables import Tables, with_columns

if TYPE_CHECKING:
    import SimpleITK as sitk

MAX_ROWS_SHOWN = 20


@dataclass(frozen=True, repr=False, eq=False)
class ResultFiles(Mapping[str, "sitk.Image"]):
    """Finds a result's files. As a mapping, it reads the masks and voxel maps by name."""

    output: OutputFolder  # keeps a temporary folder from being deleted
    folder: Path
    record: StudyRecord
    index: int

    def paths(self, kind: Literal["objects", "pages"]) -> list[Path]:
        output_folder.check_unchanged(self.folder, self.record)
        return [self.folder.parent / name for name in self.record.results[self.index][kind]]

    def _map_paths(self) -> dict[str, Path]:
        output_folder.check_unchanged(self.folder, self.record)
        masks = sorted(output_folder.masks_folder(self.folder, self.index).glob("*.nii.gz"))
        maps = {
            key: self.folder.parent / name for key, name in self.record.results[self.index]["maps"].items()
        }
        return {path.name.removesuffix(".nii.gz"): path for path in masks} | maps

    def __getitem__(self, name: str) -> "sitk.Image":
        import SimpleITK as sitk  # slow to import

        if name not in (paths := self._map_paths()):
            raise KeyError(f"There is no map {name!r} among {list(paths)}. Most maps need maps=True.")
        return sitk.ReadImage(paths[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._map_paths())

    def __len__(self) -> int:
        return len(self._map_paths())

    def __repr__(self) -> str:
        return f"<Maps: {', '.join(self) or 'none'}>"


@dataclass(frozen=True, repr=False, eq=False)
class AnalysisResult:
    """What one analyzer found in one study. The fields are those of an entry in result.json."""

    analyzer: str
    version: str
    study: str  # its UID
    patient_id: str
    status: Literal["done", "declined", "failed"]
    reason: str | None  # why it is not done
    summary: str | None
    prior: str | None  # of a follow-up: the earlier study
    changed: bool | None  # of a follow-up: whether the change exceeds what two scans differ by anyway
    warnings: list[str]
    notes: list[str]
    parameters: list[str]
    lifted_limits: list[str]
    inputs: dict[str, str]  # the series UID, by role
    acquisitions: dict[str, dict[str, Any]]  # the scanner, its settings and the blur, by role
    passed_over: dict[str, str]  # why a series was not used, by its UID
    measurements: dict[str, dict[str, float]]  # by region, then by measure
    quality: dict[str, float]
    scores: list[dict[str, Any]]
    score_summaries: list[str]
    seconds: dict[str, float]
    _files: ResultFiles

    @property
    def maps(self) -> Mapping[str, "sitk.Image"]:
        """The masks and voxel maps, as SimpleITK images in the scan's coordinates: `result.maps["lungs"]`."""
        return self._files

    @property
    def pages(self) -> list[Image.Image]:
        """The report pages, then a Grad-CAM page for each score, as Pillow images."""
        return [_read_page(path) for path in self._files.paths("pages")]

    @property
    def objects(self) -> list[Path]:
        """The DICOM files. Use `Results.save` to keep them."""
        return self._files.paths("objects")

    def __repr__(self) -> str:
        return f"<{_as_text([_row(vars(self))])}>"

    def _repr_html_(self) -> str:
        """The first report page shows the key figures."""
        pages = (b64encode(path.read_bytes()).decode() for path in self._files.paths("pages")[:1])
        pictures = (f'<img alt="Report page" src="data:image/png;base64,{page}">' for page in pages)
        return _as_html([_row(vars(self))]) + "".join(pictures)


class Results(Sequence[AnalysisResult]):
    """The results of every study, as in result.json.

    These include a decline whose fallback gave figures, so a single CT has two results: `copd_prm`, which
    is declined, and `lung_density`. `table` and the printed form leave such declines out.
    """

    def __init__(self, tables: Tables, output: OutputFolder) -> None:
        self._tables = tables
        self._records = {output.path.absolute() / record.folder: record for record in tables.records}
        self._output = output  # keeps a temporary folder from being deleted
        self.unreadable_files = dict(tables.unreadable_files)  # why each file was skipped
        self.not_analysed = tables.not_analysed  # the studies that no analyzer takes
        self.unfinished = tables.unfinished  # the number of studies that other shards have yet to finish
        self._results = [
            _result(entry, ResultFiles(output, folder, record, index))
            for folder, record in self._records.items()
            for index, entry in enumerate(record.results)
        ]

    @property
    def done(self) -> list[AnalysisResult]:
        """The results that have figures or scores."""
        return [result for result in self if result.status == "done"]

    @property
    def outcomes(self) -> dict[str, int]:
        """The number of studies that are "failed", "done", "declined", "not analysed" or "unreadable"."""
        return self._tables.outcomes

    def table(self) -> list[dict[str, Any]]:
        """Return the rows of results.csv, one for each region of each result, for `pandas.DataFrame`."""
        return with_columns(*self._tables.results())

    def studies(self) -> list[dict[str, Any]]:
        """Return the rows of studies.csv: one for each study, with its outcome."""
        return self._tables.studies()

    def save(self, out: str | PathLike[str]) -> None:
        """Write what the command writes: the tables, and a folder for each study."""
        path = output_path(out)
        for folder, record in self._records.items():
            output_folder.copy_study(record, folder, path / folder.name)
        self._tables.write(path)

    @overload
    def __getitem__(self, index: int) -> AnalysisResult: ...
    @overload
    def __getitem__(self, index: slice) -> list[AnalysisResult]: ...
    def __getitem__(self, index: int | slice) -> AnalysisResult | list[AnalysisResult]:
        return self._results[index]

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        title, rows = self._overview()
        return f"{title}\n{_as_text(rows)}"

    def _repr_html_(self) -> str:
        title, rows = self._overview()
        return f"<p>{title}</p>{_as_html(rows)}"

    def _overview(self) -> tuple[str, list[list[str]]]:
        rows = [_row(entry) for record in self._records.values() for entry in record.shown_results]
        for study in self.not_analysed:
            rows.append(
                [study["patient_id"], "no analyzer", output_folder.NOT_ANALYSED, study["reason"] or ""]
            )
        title = describe_outcomes(self.outcomes)
        if self.unreadable_files:
            title += f" Unreadable files: {len(self.unreadable_files):,}."
        if len(rows) > MAX_ROWS_SHOWN:
            title += f" These are the first {MAX_ROWS_SHOWN} of {len(rows):,} rows."
        return title, rows[:MAX_ROWS_SHOWN]


def _result(entry: JsonObject, files: ResultFiles) -> AnalysisResult:
    """Copy the values, so that a caller who changes them does not change what is saved."""
    values = {key: value for key, value in entry.items() if key not in ("objects", "pages", "maps")}
    return AnalysisResult(**deepcopy(values), _files=files)


def _read_page(path: Path) -> Image.Image:
    with Image.open(path) as page:
        return page.copy()


def _row(entry: JsonObject) -> list[str]:
    """Return the patient, the analyzer and the status, followed by sentences."""
    sentences = [entry["summary"] or entry["reason"], *(remark for remark, _ in remarks_of(entry))]
    return [entry["patient_id"], entry["analyzer"], entry["status"], *filter(None, sentences)]


def _as_text(rows: Iterable[Sequence[str]]) -> str:
    lines = []
    for patient_id, analyzer, status, *sentences in rows:
        lines.append(f"Patient {patient_id or 'without an ID'}, {analyzer}: {status}")
        lines += [f"  {sentence}" for sentence in sentences]
    return "\n".join(literal_text(line).plain for line in lines)


def _as_html(rows: Iterable[Sequence[str]]) -> str:
    lines = ["<tr><th>Patient</th><th>Analyzer</th><th>Status</th><th>Summary</th></tr>"]
    for row in rows:
        cells = [*map(escape, row[:3]), "<br>".join(map(escape, row[3:]))]
        lines.append(
            "<tr>" + "".join(f'<td style="text-align: left">{cell}</td>' for cell in cells) + "</tr>"
        )
    return f"<table>{''.join(lines)}</table>"
