"""The words for a result's numbers. The ledger keeps them, so that any analyzer's result can be shown."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from analyzers.results import Findings, Measure, Result
from sr_templates.score_words import printed


class MeasureWords(TypedDict):
    label: str
    unit: str
    decimals: int
    is_headline: bool
    is_reported: bool  # in the SR and on the pages; the others are for researchers
    definition: NotRequired[str]  # spells out the label


class ScoreWords(TypedDict):
    title: str
    printed: str


class Legend(TypedDict, total=False):
    """Plain JSON. A score without findings has only `scores`, and a result of ledger 0001 has nothing."""

    title: str
    summary: str
    notes: Sequence[str]
    later_notes: Sequence[str]  # why the latest analysis that confirmed it gave no fuller result
    parameters: Sequence[str]  # the settings that it was made with, such as thresholds
    regions: Mapping[str, str]  # by key, as are the measures
    measures: Mapping[str, MeasureWords]
    scores: Mapping[str, ScoreWords]  # by task


def legend_of(result: Result) -> Legend:
    legend = _of_findings(result.findings) if result.findings else Legend()
    legend["scores"] = {s.task: {"title": s.title, "printed": printed(s, s.value)} for s in result.scores}
    return legend


def notes_of(legend: Mapping[str, Any] | None) -> list[str]:
    notes, later_notes = ((legend or {}).get(key, ()) for key in ("notes", "later_notes"))
    return [*notes, *(f"From a later analysis: {note}" for note in later_notes if note not in notes)]


def _of_findings(findings: Findings) -> Legend:
    return {
        "title": findings.title,
        "summary": findings.summary,
        "notes": list(findings.notes),
        "parameters": list(findings.parameters),
        "regions": {region.segment.key: region.segment.label for region in findings.regions},
        "measures": {one.key: _words(one) for region in findings.regions for one in region.values},
    }


def _words(measure: Measure) -> MeasureWords:
    return {
        "label": measure.label,
        "unit": measure.unit.symbol,
        "decimals": measure.unit.decimals,
        "is_headline": measure.headline,
        "is_reported": measure.code is not None,
        "definition": measure.definition,
    }
