"""Which of a study's series were used, and why the others were passed over."""

from node.config import Config
from node.ledger.reports import SeriesReport, StudyReport
from node.routing.router import why_not_routed
from node.work.assignments import Standing


def use_of(series: SeriesReport, study: StudyReport, config: Config) -> str:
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
    why = _why_unused(series, study, config)
    return f"passed over: {why}" if why else ""


def _why_unused(series: SeriesReport, study: StudyReport, config: Config) -> str | None:
    if not series.accepted_by:
        return "no analyzer takes images of this kind"
    if series.passed_over or series.is_taken or study.results:
        return series.passed_over
    if series.sample is None:
        return "No rule took it."
    path, sender = series.sample
    return why_not_routed(config, series.accepted_by, config.data_dir / path, sender)
