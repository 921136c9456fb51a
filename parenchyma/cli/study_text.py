"""Studies as plain lines, with every UID whole so that it can be copied."""

import textwrap
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from analyzers.input_checks import printable
from node.config import Config
from node.ledger.reports import (
    DeliveryReport,
    NoticeReport,
    ResultReport,
    SeriesReport,
    StudyReport,
    describe_use,
)
from node.lifecycle import CommitmentState, ResultState
from node.wording import counted

_COMMITMENTS = {
    None: "",
    CommitmentState.AWAITED: ", commitment awaited",
    CommitmentState.COMMITTED: ", committed",
    CommitmentState.UNCONFIRMED: ", commitment unconfirmed",
}


def list_lines(studies: Sequence[StudyReport]) -> Iterator[str]:
    rows = [(_local(s.received_at), s.state, s.accession_number, s.uid, s.reason or "") for s in studies]
    return _columns([("Received", "State", "Accession", "Study", "Why"), *rows])


def show_lines(study: StudyReport, config: Config) -> Iterator[str]:
    yield from _columns(list(_facts(study)))
    yield "\nSeries"
    yield from _columns([_series_row(series, study, config) for series in study.series])
    for result in (result for result in study.results if not result.is_superseded):
        yield ""
        yield from map(printable, _result_lines(result, config.data_dir))
    for notice in study.notices:
        yield ""
        yield from map(printable, _notice_lines(notice))
    yield "\nTimeline"
    yield from _columns([("", _local(event.at), event.actor, event.message) for event in study.events])


def _facts(study: StudyReport) -> Iterator[tuple[str, str]]:
    yield "Study", f"{study.uid}  {study.description}"
    yield "Accession", study.accession_number
    yield "Patient ID", ", ".join(study.patient_ids)
    yield "State", f"{study.state}. {study.reason}" if study.reason else study.state
    if study.fetched_from:
        yield "Back-fill", f"Fetched from {study.fetched_from}."
    if study.is_purged:
        yield "Purged", "Retention has freed its images. Its results can still be retracted."


def _series_row(series: SeriesReport, study: StudyReport, config: Config) -> tuple[str, ...]:
    images, use = counted(series.images, "image"), describe_use(series, study, config)
    return "", series.number, series.modality, series.description, images, use


def _result_lines(result: ResultReport, data_dir: Path) -> Iterator[str]:
    version = f", version {result.version}" if result.version else ""
    standing = "" if result.standing is ResultState.CURRENT else f", {result.standing}"
    yield f"{result.analyzer}{version}: {result.status}{standing}"
    if result.rule:
        yield f"  Rule: {result.rule}"
    yield from (f"  {sentence}" for sentence in (result.reason, result.note) if sentence)
    for text in filter(
        None, (result.legend.get("summary"), *result.legend.get("parameters", ()), *result.notes)
    ):
        yield from textwrap.wrap(f"  {text}", 100, subsequent_indent="    ")
    yield from (f"  Warning: {warning}" for warning in result.warnings)
    for region, values in list(result.measurements.items())[:1]:
        numbers = ", ".join(f"{key}={value:.4g}" for key, value in values.items())
        yield from textwrap.wrap(f"  {region}: {numbers}", 100, subsequent_indent="    ")
    for score in result.scores:
        yield from textwrap.wrap(f"  {score['summary']}", 100, subsequent_indent="    ")
        yield f"    SHA-256 {score['checksum']}"
    yield from map(_delivery_line, result.deliveries)
    if result.folder:
        yield f"  Files: {data_dir / result.folder}"


def _notice_lines(notice: NoticeReport) -> Iterator[str]:
    subjects = f", for {counted(notice.subjects, 'object')}" if notice.subjects else ""
    yield f"{notice.title} of {_local(notice.made_at)}{subjects}"
    yield from textwrap.wrap(f"  {notice.reason}", 100, subsequent_indent="  ")
    yield from map(_delivery_line, notice.deliveries)


def _delivery_line(delivery: DeliveryReport) -> str:
    state = f"{delivery.state}{_COMMITMENTS[delivery.commitment]}"
    return f"  {delivery.destination}: {delivery.objects} {state}. {delivery.note or ''}".rstrip()


def _columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        yield printable("  ".join(cells)).rstrip()


def _local(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"
