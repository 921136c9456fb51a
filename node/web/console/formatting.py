"""Names, times and numbers as the templates show them. It is all plain text, which the templates escape."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from math import ceil, isfinite
from typing import Any, NamedTuple

from analyzers.input_checks import printable
from analyzers.models.tasks import TASKS
from analyzers.output import counted
from analyzers.results import Evidence
from node.assignments import Legend, MeasureLegend
from node.ledger.reports import ResultReport
from node.lifecycle import ResultState, StudyState
from sr_templates.header import SEX_LABELS, format_date, format_person_name

_STATE_DESCRIPTIONS = {
    StudyState.SETTLING: "The node is waiting for more images of this study.",
    StudyState.QUEUED: "The study is waiting for a free worker.",
    StudyState.ANALYSING: "A worker is analysing the study.",
    StudyState.SENDING: "The node is sending the results.",
    StudyState.HELD: "The results stay on the node until they are released.",
    StudyState.DONE: "The study is analysed, and nothing is left to send.",
}
_BUTTON_FOR_COMMAND = {  # messages name commands, and the console has a button for each
    "`parenchyma studies release`": "“Release”",
    "`parenchyma studies release --research`": "“Release research scores”",
    "`parenchyma studies retry --rerun`": "“Rerun”",
    "until `parenchyma studies retry`": "until you press “Resend”",  # of a parked object
    "`parenchyma studies retry`": "“Analyse”",
    "`parenchyma studies choose`": "“Choose patient”",
    "`parenchyma studies send`": "“Send”",
    "`parenchyma studies cancel`": "“Cancel delivery”",
    "`parenchyma studies resume`": "“Resume”",
}
DEFAULT_KEY_FIGURES = 3  # if the analyzer marks no measure as a headline
MAX_TABLE_COLUMNS = 7  # of numbers. They fit beside a study's timeline in a window of 1,280 pixels

Measurements = Mapping[str, Mapping[str, float]]


def advice(reason: str | None, state: StudyState | None = None) -> str:
    text = reason or (_STATE_DESCRIPTIONS.get(state, "") if state else "")
    for command, button in _BUTTON_FOR_COMMAND.items():
        for typed, pressed in (("Run ", "Press "), ("run ", "press "), ("", "")):
            text = text.replace(typed + command, pressed + button)
    return text


def person(name: str) -> str:
    """DICOM separates a name's alphabetic and ideographic forms by "=". In an ASCII name it is just text."""
    forms = [name.rstrip("=")] if name.isascii() else name.split("=")
    return printable(" · ".join(filter(None, map(format_person_name, forms)))) or "No name"


def local_time(moment: datetime, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return moment.astimezone().strftime(pattern)


def short_time(moment: datetime) -> str:
    is_today = moment.astimezone().date() == datetime.now().date()
    return local_time(moment, "Today %H:%M" if is_today else "%Y-%m-%d %H:%M")


def duration(seconds: float) -> str:
    units = ((86_400, "d"), (3600, "h"), (60, "min"))
    size, unit = next(((size, unit) for size, unit in units if seconds >= 2 * size), (1, "s"))
    return f"{seconds // size:.0f} {unit}"


def no_break_units(text: str) -> str:
    """Keep each number on the same line as its unit."""
    return re.sub(r"(?<=\d) (?=(%|HU|L|mm)(\W|$))", "\u00a0", text)


def upper_first(text: str) -> str:
    return text[:1].upper() + text[1:]


_FILTERS = (advice, person, local_time, short_time, duration, counted, upper_first, no_break_units)
FILTERS = {each.__name__: each for each in _FILTERS} | {"dicom_date": format_date, "sex": SEX_LABELS.get}


class KeyFigure(NamedTuple):
    label: str
    unit: str
    number: str


class RegionTable(NamedTuple):
    measures: Sequence[MeasureLegend]
    rows: Sequence[tuple[str, Sequence[str]]]  # a region's label, and its numbers


class FormattedScore(NamedTuple):
    title: str
    definition: str  # spells out an abbreviation in the title
    number: str
    is_research: bool
    finding: bool | None
    summary: str


def key_figures(measurements: Measurements, legend: Legend) -> list[KeyFigure]:
    """Return the headline measures of the first region, which is the whole lung."""
    whole = [
        (_measure_words(key, legend), value) for key, value in next(iter(measurements.values()), {}).items()
    ]
    reported = [(words, value) for words, value in whole if words["is_reported"]]
    chosen = [(words, value) for words, value in reported if words["is_headline"]] or reported[
        :DEFAULT_KEY_FIGURES
    ]
    return [KeyFigure(words["label"], words["unit"], _format_number(value, words)) for words, value in chosen]


def tables(measurements: Measurements, legend: Legend, *, is_reported: bool) -> list[RegionTable]:
    """Tabulate by region either the measures in the report, or the further ones for researchers."""
    known = {key: _measure_words(key, legend) for values in measurements.values() for key in values}
    shown = [(key, words) for key, words in known.items() if words["is_reported"] == is_reported]
    count = ceil(len(shown) / MAX_TABLE_COLUMNS)
    parts = (shown[len(shown) * part // count : len(shown) * (part + 1) // count] for part in range(count))
    return [_table(measurements, legend.get("regions", {}), dict(part)) for part in parts]


def _table(
    measurements: Measurements, labels: Mapping[str, str], shown: Mapping[str, MeasureLegend]
) -> RegionTable:
    rows = [
        (labels.get(region, region), [_format_number(values.get(key), words) for key, words in shown.items()])
        for region, values in measurements.items()
        if shown.keys() & values.keys()
    ]
    return RegionTable(list(shown.values()), rows)


def heading(result: ResultReport, results: Sequence[ResultReport]) -> str:
    """Return a result's title. If one of the study's other valid `results` has it too, add its images."""
    title = _title(result)
    alike = [each.id for each in results if each.state is ResultState.CURRENT and _title(each) == title]
    if result.id not in alike or len(alike) == 1:
        return title
    sources = ", ".join(source["label"] for source in result.inputs.values())
    return f"{title} ({alike.index(result.id) + 1} of {len(alike)}): {sources}".removesuffix(": ")


def _title(result: ResultReport) -> str:
    of_scores = ", ".join(score.title for score in scores(result.scores, result.legend))
    return result.legend.get("title") or of_scores or result.analyzer


def scores(entries: Sequence[Mapping[str, Any]], legend: Legend) -> list[FormattedScore]:
    known = legend.get("scores", {})
    shown = []
    for entry in entries:
        words = known.get(entry["task"], {"title": entry["task"], "printed": f"{entry['score']:g}"})
        is_research = entry["evidence"] == Evidence.RESEARCH
        definition = TASKS[entry["task"]].definition if entry["task"] in TASKS else ""
        finding, summary = entry["finding"], entry["summary"]
        shown.append(
            FormattedScore(words["title"], definition, words["printed"], is_research, finding, summary)
        )
    return shown


def _measure_words(key: str, legend: Legend) -> MeasureLegend:
    """An old result has no legend. Its keys then serve as labels, since each ends in its unit."""
    bare = MeasureLegend(label=key, unit="", decimals=2, is_headline=False, is_reported=True)
    return legend.get("measures", {}).get(key, bare)


def _format_number(value: float | None, words: MeasureLegend) -> str:
    if value is None or not isfinite(value):
        return "–"
    return f"{value:z.{words['decimals']}f}".replace("-", "−")
