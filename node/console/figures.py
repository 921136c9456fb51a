"""A result's numbers as people read them, from the legend that was recorded with it."""

from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple

from analyzers.models.tasks import TASKS
from analyzers.results import Evidence
from node.results.legend import Legend, MeasureWords

KEY_FIGURES = 3  # where an analyzer names none

Measurements = Mapping[str, Mapping[str, float]]


class Figure(NamedTuple):
    label: str
    unit: str
    number: str


class Table(NamedTuple):
    measures: Sequence[MeasureWords]
    rows: Sequence[tuple[str, Sequence[str]]]  # a region's label, and its numbers


class ShownScore(NamedTuple):
    title: str
    definition: str  # spells out an abbreviation in the title
    number: str
    is_research: bool
    finding: bool | None
    summary: str


def key_figures(measurements: Measurements, legend: Legend | None) -> list[Figure]:
    """Of the first region, which is the whole."""
    whole = [(_words(key, legend), value) for key, value in next(iter(measurements.values()), {}).items()]
    reported = [(words, value) for words, value in whole if words["is_reported"]]
    chosen = [(words, value) for words, value in reported if words["is_headline"]] or reported[:KEY_FIGURES]
    return [Figure(words["label"], words["unit"], _printed(value, words)) for words, value in chosen]


def table(measurements: Measurements, legend: Legend | None, *, is_reported: bool) -> Table | None:
    """Of the measures that the report gives, or else of those for researchers."""
    known = {key: _words(key, legend) for values in measurements.values() for key in values}
    shown = {key: words for key, words in known.items() if words["is_reported"] == is_reported}
    labels = (legend or {}).get("regions", {})
    rows = [
        (labels.get(region, region), [_printed(values.get(key), words) for key, words in shown.items()])
        for region, values in measurements.items()
        if shown.keys() & values.keys()
    ]
    return Table(list(shown.values()), rows) if rows else None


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
