"""Studies as plain lines, with every UID whole so that it can be copied."""

import textwrap
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from analyzers.dicom.headers import printable
from node.assignments import Standing
from node.ledger.reports import ResultReport, SeriesReport, StudyReport


def list_lines(studies: Sequence[StudyReport]) -> Iterator[str]:
    rows = [(_local(s.received_at), s.state, s.accession_number, s.uid, s.reason or "") for s in studies]
    return _columns([("Received", "State", "Accession", "Study", "Why"), *rows])


def show_lines(study: StudyReport, data_dir: Path) -> Iterator[str]:
    yield from _columns(
        [
            ("Study", f"{study.uid}  {study.description}"),
            ("Accession", study.accession_number),
            ("Patient ID", ", ".join(study.patient_ids)),
            ("State", f"{study.state}. {study.reason}" if study.reason else study.state),
        ]
    )
    yield "\nSeries"
    yield from _columns(
        [
            ("", s.number, s.modality, s.description, f"{s.images} images", _use(s, study))
            for s in study.series
        ]
    )
    for result in study.results:
        yield ""
        yield from map(printable, _result_lines(result, data_dir))
    yield "\nTimeline"
    yield from _columns([("", _local(event.at), event.actor, event.message) for event in study.events])


def _use(series: SeriesReport, study: StudyReport) -> str:
    current = [result for result in study.results if result.standing is Standing.CURRENT]
    roles = [
        f"used by {result.analyzer} as {role}"
        for result in current
        for role, source in result.inputs.items()
        if source["uid"] == series.uid
    ]
    reasons = [result.passed_over[series.uid] for result in current if series.uid in result.passed_over]
    if roles or reasons:
        return "; ".join(roles) or f"passed over: {reasons[-1]}"
    return "" if series.is_usable else "passed over: no analyzer takes images of this kind"


def _result_lines(result: ResultReport, data_dir: Path) -> Iterator[str]:
    version = f", version {result.version}" if result.version else ""
    standing = "" if result.standing is Standing.CURRENT else f", {result.standing}"
    yield f"{result.analyzer}{version}: {result.status}{standing}"
    yield from (f"  {sentence}" for sentence in (result.reason, result.note) if sentence)
    yield from (f"  Warning: {warning}" for warning in result.warnings)
    for region, values in list(result.measurements.items())[:1]:
        numbers = ", ".join(f"{key}={value:.4g}" for key, value in values.items())
        yield from textwrap.wrap(f"  {region}: {numbers}", 100, subsequent_indent="    ")
    for score in result.scores:
        yield from textwrap.wrap(f"  {score['summary']}", 100, subsequent_indent="    ")
        yield f"    SHA-256 {score['checksum']}"
    for delivery in result.deliveries:
        yield f"  {delivery.destination}: {delivery.objects} {delivery.state}. {delivery.note or ''}".rstrip()
    if result.folder:
        yield f"  Files: {data_dir / result.folder}"


def _columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield printable(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        ).rstrip()


def _local(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"
