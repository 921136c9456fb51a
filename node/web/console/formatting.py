"""The templates' filters. Each returns plain text, which the template then escapes."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from math import isfinite
from typing import Any, NamedTuple

from analyzers.input_checks import printable
from analyzers.models.tasks import TASKS
from analyzers.results import Evidence
from node.assignments import Legend, MeasureWords
from node.lifecycle import StudyState
from node.wording import counted
from sr_templates.header import SEX_LABELS, format_date, format_person_name

MEANINGS = {
    StudyState.SETTLING: "It waits for more images.",
    StudyState.QUEUED: "It waits for a worker.",
    StudyState.ANALYSING: "A worker is analysing it.",
    StudyState.SENDING: "Its results are on their way.",
    StudyState.HELD: "Its results wait on the node.",
    StudyState.DONE: "It is analysed, and nothing is left to send.",
}
_AS_BUTTONS = {  # the ledger's advice is written for the command line
    "`parenchyma studies release`": "“Release”",
    "run `parenchyma studies release --research` on this study": "release it here",
    "`parenchyma studies retry --rerun`": "“Rerun”",
    "`parenchyma studies retry`": "“Analyse”",
}


def advice(reason: str | None, state: StudyState | None = None) -> str:
    text = reason or (MEANINGS.get(state, "") if state else "")
    for command, button in _AS_BUTTONS.items():
        text = text.replace(command, button)
    return text


def person(name: str) -> str:
    """An = parts a name's forms in other scripts. In a name that has none, it is shown as it was typed."""
    forms = [name.rstrip("=")] if name.isascii() else name.split("=")
    return printable(" · ".join(filter(None, map(format_person_name, forms)))) or "No name"


def local(moment: datetime, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return moment.astimezone().strftime(pattern)


def recent(moment: datetime) -> str:
    is_today = moment.astimezone().date() == datetime.now().date()
    return local(moment, "Today %H:%M" if is_today else "%Y-%m-%d %H:%M")


def duration(seconds: float) -> str:
    units = ((86_400, "d"), (3600, "h"), (60, "min"))
    size, unit = next(((size, unit) for size, unit in units if seconds >= 2 * size), (1, "s"))
    return f"{seconds // size:.0f} {unit}"


def unbroken(text: str) -> str:
    """Keep each number on a line with its unit."""
    return re.sub(r"(?<=\d) (?=(%|HU|L|mm)(\W|$))", "\u00a0", text)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


_BY_NAME = (advice, person, local, recent, duration, counted, sentence, unbroken, format_date)
FILTERS: dict[str, Callable[..., object]] = {
    **{each.__name__: each for each in _BY_NAME},
    "sex": SEX_LABELS.get,
}


# MERGED: A result's numbers as people read them, from the legend that was recorded with it.


KEY_FIGURES = 3  # where an analyzer names none

Measurements = Mapping[str, Mapping[str, float]]


class KeyFigure(NamedTuple):
    label: str
    unit: str
    number: str


class RegionTable(NamedTuple):
    measures: Sequence[MeasureWords]
    rows: Sequence[tuple[str, Sequence[str]]]  # a region's label, and its numbers


class ShownScore(NamedTuple):
    title: str
    definition: str  # spells out an abbreviation in the title
    number: str
    is_research: bool
    finding: bool | None
    summary: str


def key_figures(measurements: Measurements, legend: Legend | None) -> list[KeyFigure]:
    """Of the first region, which is the whole."""
    whole = [(_words(key, legend), value) for key, value in next(iter(measurements.values()), {}).items()]
    reported = [(words, value) for words, value in whole if words["is_reported"]]
    chosen = [(words, value) for words, value in reported if words["is_headline"]] or reported[:KEY_FIGURES]
    return [KeyFigure(words["label"], words["unit"], _printed(value, words)) for words, value in chosen]


def table(measurements: Measurements, legend: Legend | None, *, is_reported: bool) -> RegionTable | None:
    """Of the measures that the report gives, or else of those for researchers."""
    known = {key: _words(key, legend) for values in measurements.values() for key in values}
    shown = {key: words for key, words in known.items() if words["is_reported"] == is_reported}
    labels = (legend or {}).get("regions", {})
    rows = [
        (labels.get(region, region), [_printed(values.get(key), words) for key, words in shown.items()])
        for region, values in measurements.items()
        if shown.keys() & values.keys()
    ]
    return RegionTable(list(shown.values()), rows) if rows else None


def scores(entries: Sequence[Mapping[str, Any]], legend: Legend | None) -> list[ShownScore]:
    known = (legend or {}).get("scores", {})
    shown = []
    for entry in entries:
        words = known.get(entry["task"], {"title": entry["task"], "printed": f"{entry['score']:g}"})
        is_research = entry["evidence"] == Evidence.RESEARCH
        definition = TASKS[entry["task"]].definition if entry["task"] in TASKS else ""
        finding, summary = entry["finding"], entry["summary"]
        shown.append(ShownScore(words["title"], definition, words["printed"], is_research, finding, summary))
    return shown


def _words(key: str, legend: Legend | None) -> MeasureWords:
    """With no legend, a key has to do: it ends in its unit."""
    bare = MeasureWords(label=key, unit="", decimals=2, is_headline=False, is_reported=True)
    return (legend or {}).get("measures", {}).get(key, bare)


def _printed(value: float | None, words: MeasureWords) -> str:
    if value is None or not isfinite(value):
        return "–"
    return f"{value:.{words['decimals']}f}".replace("-", "−")
