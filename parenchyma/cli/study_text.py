"""The text that `studies list` and `studies show` print. UIDs are never shortened, so they can be copied."""

import textwrap
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from analyzers.input_checks import printable
from analyzers.output import counted
from node.config import Config
from node.ledger.reports import DeliveryReport, NoticeReport, ResultReport, StudyReport, describe_use
from node.lifecycle import CommitmentState, ResultState

_COMMITMENTS = {
    None: "",
    CommitmentState.AWAITED: ", commitment awaited",
    CommitmentState.COMMITTED: ", committed",
    CommitmentState.UNCONFIRMED: ", commitment unconfirmed",
}


def list_lines(studies: Sequence[StudyReport]) -> Iterator[str]:
    rows = [(_local_time(s.received_at), s.state, s.accession_number, s.uid, s.reason or "") for s in studies]
    return _columns([("Received", "State", "Accession", "Study", "Reason"), *rows])


def show_lines(study: StudyReport, config: Config) -> Iterator[str]:
    yield from _columns(list(_heading_rows(study)))
    yield "\nSeries"
    yield from _columns(list(_series_rows(study, config)))
    for result in (result for result in study.results if not result.is_superseded):
        yield ""
        yield from map(printable, _result_lines(result, config.data_dir))
    for notice in study.notices:
        yield ""
        yield from map(printable, _notice_lines(notice))
    yield "\nTimeline"
    yield from _columns([("", _local_time(event.at), event.actor, event.message) for event in study.events])


def _heading_rows(study: StudyReport) -> Iterator[tuple[str, str]]:
    yield "Study", f"{study.uid}  {study.description}"
    yield "Accession", study.accession_number
    yield "Patient ID", ", ".join(study.patient_ids)
    yield "State", f"{study.state}. {study.reason}" if study.reason else study.state
    if study.fetched_from:
        yield "Back-fill", f"Fetched from {study.fetched_from}."
    if study.is_purged:
        yield "Purged", "Retention has freed its images. Its results can still be retracted."


def _series_rows(study: StudyReport, config: Config) -> Iterator[tuple[str, ...]]:
    for series in study.series:
        images, use = counted(series.images, "image"), describe_use(series, study, config)
        yield "", series.number, series.modality, series.description, images, use


def _result_lines(result: ResultReport, data_dir: Path) -> Iterator[str]:
    version = f", version {result.version}" if result.version else ""
    state = "" if result.state is ResultState.CURRENT else f", {result.state}"
    yield f"{result.analyzer}{version}: {result.status}{state}"
    if result.rule:
        yield f"  Rule: {result.rule}"
    yield from (f"  {sentence}" for sentence in (result.reason, result.note) if sentence)
    legend = result.legend
    for text in filter(None, (legend.get("summary"), *legend.get("parameters", ()), *result.notes)):
        yield from _wrap(text)
    yield from (f"  Warning: {warning}" for warning in result.warnings)
    for region, values in list(result.measurements.items())[:1]:
        numbers = ", ".join(f"{key}={value:.4g}" for key, value in values.items())
        yield from _wrap(f"{region}: {numbers}")
    for score in result.scores:
        yield from _wrap(score["summary"])
        yield f"    SHA-256 {score['checksum']}"
    yield from map(_delivery_line, result.deliveries)
    if result.folder:
        yield f"  Files: {data_dir / result.folder}"


def _notice_lines(notice: NoticeReport) -> Iterator[str]:
    subjects = f", for {counted(notice.subjects, 'object')}" if notice.subjects else ""
    yield f"{notice.title} of {_local_time(notice.created_at)}{subjects}"
    yield from _wrap(notice.reason, "  ")
    yield from map(_delivery_line, notice.deliveries)


def _delivery_line(delivery: DeliveryReport) -> str:
    state = f"{delivery.state}{_COMMITMENTS[delivery.commitment]}"
    return f"  {delivery.destination}: {delivery.objects} {state}. {delivery.note or ''}".rstrip()


def _wrap(text: str, later_indent: str = "    ") -> list[str]:
    return textwrap.wrap(f"  {text}", 100, subsequent_indent=later_indent)


def _columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        yield printable("  ".join(cells)).rstrip()


def _local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"
