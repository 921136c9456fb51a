"""What `analyze` and `demo` show on a terminal. Text from scans is never read as markup."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from analyzers.ct.measures import REPORT_ORDER, low_attenuation, report_position
from analyzers.output import JsonObject
from analyzers.results import Evidence, Measure, Status
from node.wording import counted
from parenchyma.cohort import StudyRecord

MOST_FILES_NAMED = 5
_STYLES = {Status.DONE: "bold green", Status.DECLINED: "bold yellow", Status.FAILED: "bold red"}
SIDES = {"whole_lung": "Both lungs", "right_lung": "Right", "left_lung": "Left"}


def spinner() -> Progress:
    """Return one live line on standard error, which is shown only on a terminal."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    return Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=4
    )


def literal_text(text: str, style: str = "") -> Text:
    return Text("".join(each if each.isprintable() else " " for each in text), style)


def print_line(text: str, style: str = "", indent: int = 0) -> None:
    if indent:
        Console().print(Padding.indent(literal_text(text, style), indent))
    else:
        Console().print(literal_text(text, style), soft_wrap=True)


def show_record(record: StudyRecord, out: Path, *, in_full: bool) -> None:
    print_line(f"Patient {record.patient_id or 'without an ID'}, study {record.study}", "bold")
    if record.reason:
        print_line(f"Not analysed. {record.reason}", indent=2)
    for result in record.shown_results:
        print_line(f"{result['analyzer']}: {result['status']}", _STYLES[result["status"]], indent=2)
        if sentence := result["summary"] or result["reason"]:
            print_line(sentence, indent=4)
        if in_full and result["measurements"]:
            _show_figures(result["measurements"])
        for score, summary in zip(result["scores"], result["score_summaries"], strict=True):
            print_line(summary, "yellow" if score["evidence"] == Evidence.RESEARCH else "", indent=4)
        _show_remarks(result, in_full)
        _show_pages(result, out)
    print_line("")


def show_unreadable(unreadable: Mapping[Path, str]) -> None:
    for why in list(unreadable.values())[:MOST_FILES_NAMED]:
        print_line(f"Skipped. {why}", "dim")
    if len(unreadable) > MOST_FILES_NAMED:
        others = counted(len(unreadable) - MOST_FILES_NAMED, "more file")
        print_line(f"Skipped {others}; result.json lists them all.", "dim")


def figures_table(corner: str, titles: Iterable[str]) -> Table:
    return Table(corner, *(Column(title, justify="right") for title in titles), box=box.SIMPLE_HEAD)


def _show_remarks(result: JsonObject, in_full: bool) -> None:
    for limit in result["lifted_limits"]:
        print_line(f"Caveat: analysed with --force, outside the usual limits. {limit}", "yellow", indent=4)
    for warning in result["warnings"]:
        print_line(f"Warning: {warning}", "yellow", indent=4)
    for note in (*result["notes"], *result.get("parameters", ())) if in_full else ():
        print_line(note, "dim", indent=4)


def _show_pages(result: JsonObject, out: Path) -> None:
    """Each score has one page, after those of the findings."""
    first_of_scores = len(result["pages"]) - len(result["scores"])
    for page in result["pages"][:first_of_scores][:1]:
        print_line(f"    Report: {out / page}")
    for page in result["pages"][first_of_scores:]:
        print_line(f"    Grad-CAM: {out / page}")


def _show_figures(measured: Mapping[str, Mapping[str, float]]) -> None:
    regions = {title: measured[key] for key, title in SIDES.items() if key in measured}
    measures = {key: _measure_of(key) for values in regions.values() for key in values}
    reported = sorted((each for each in measures.values() if each and each.code), key=report_position)
    table = figures_table("", regions)
    for measure in reported:
        table.add_row(measure.label, *_cells(regions, measure.key, measure.format))
    for key in (key for key, measure in measures.items() if measure is None):
        table.add_row(Text(key), *_cells(regions, key, "{:.4g}".format))
    Console().print(Padding.indent(table, 3))
    for measure in (measure for measure in reported if measure.definition):
        print_line(f"{measure.label}: {measure.definition}.", "dim", indent=4)


def _measure_of(key: str) -> Measure | None:
    """Return None for a measure of another package's analyzer, of which a record holds only the key."""
    known = next((measure for measure in REPORT_ORDER if measure.key == key), None)
    custom = re.fullmatch(r"laa(\d+)_pct", key)
    return known or (low_attenuation(-int(custom[1])) if custom else None)


def _cells(
    regions: Mapping[str, Mapping[str, float]], key: str, printed: Callable[[float], str]
) -> list[str]:
    return [printed(values[key]) if key in values else "–" for values in regions.values()]
