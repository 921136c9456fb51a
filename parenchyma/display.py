"""Printing to a terminal. Text from scans is never interpreted as markup or control characters."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from analyzers.ct.measures import DENSE_LUNG, REPORT_ORDER, low_attenuation, report_position
from analyzers.output import JsonObject, counted
from analyzers.results import Evidence, Status
from analyzers.thresholds import Thresholds
from parenchyma.output_folder import StudyRecord

MAX_FILES_NAMED = 5
MAX_SECONDS_BETWEEN_LINES = 300
SIDES = {"whole_lung": "Both lungs", "right_lung": "Right", "left_lung": "Left"}
_STYLES = {Status.DONE: "bold green", Status.DECLINED: "bold yellow", Status.FAILED: "bold red"}


@contextmanager
def spinner(title: str, is_shown: bool = True) -> Iterator[Callable[[str], None]]:
    """Show a live line if standard error is a terminal. Yield a function that adds a detail to the title."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    if not (is_shown and console.is_terminal):
        yield lambda detail: None
        return
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
        task = progress.add_task(title)
        yield lambda detail: progress.update(task, description=f"{title}: {detail}")


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Show each part's progress and time left: as a bar, or without a terminal as occasional lines."""
    console, bars, due = Console(stderr=True), dict[str, TaskID](), dict[str, float]()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # By default rich measures the speed over 30 s, which is less than one CT may take.
    with Progress(
        *columns,
        console=console,
        disable=not console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=3600,
    ) as shown:

        def advance(part: str, done: int, total: int) -> None:
            if part not in bars:
                bars[part] = shown.add_task(part, total=total, completed=done)
            shown.update(bars[part], completed=done)
            task = shown.tasks[bars[part]]
            elapsed, left = task.elapsed or 0, task.time_remaining
            if shown.disable and (part not in due or done == total or (left and elapsed >= due[part])):
                estimate = f", about {timedelta(seconds=left)} left" if left else ""
                console.out(f"{part}: {done} of {total}{estimate}", highlight=False)
                due[part] = elapsed + min(1 + 2 * elapsed, MAX_SECONDS_BETWEEN_LINES)

        yield advance


def literal_text(text: str, style: str = "") -> Text:
    return Text("".join(each if each.isprintable() else " " for each in text), style)


def print_line(text: str, style: str = "", indent: int = 0) -> None:
    if indent:
        Console().print(Padding.indent(literal_text(text, style), indent))
    else:
        Console().print(literal_text(text, style), soft_wrap=True)


def print_warning(text: str) -> None:
    print_line(text, "yellow")


def figures_table(corner: str, titles: Iterable[str]) -> Table:
    return Table(corner, *(Column(title, justify="right") for title in titles), box=box.SIMPLE_HEAD)


def describe_outcomes(counts: Mapping[str, int]) -> str:
    return f"Studies: {', '.join(f'{number} {outcome}' for outcome, number in counts.items()) or 'none'}."


def remarks_of(result: JsonObject) -> Iterator[tuple[str, str]]:
    """Yield the sentences that must be shown wherever a result's summary is, each with its style."""
    for score, summary in zip(result["scores"], result["score_summaries"], strict=True):
        yield summary, "yellow" if score["evidence"] == Evidence.RESEARCH else ""
    for limit in result["lifted_limits"]:
        yield f"Caveat: analysed with --force, outside the usual limits. {limit}", "yellow"
    for warning in result["warnings"]:
        yield f"Warning: {warning}", "yellow"


def show_record(record: StudyRecord, out: Path, thresholds: Thresholds, *, in_full: bool) -> None:
    print_line(f"Patient {record.patient_id or 'without an ID'}, study {record.study}", "bold")
    if record.reason:
        print_line(f"Not analysed. {record.reason}", indent=2)
    for result in record.shown_results:
        print_line(f"{result['analyzer']}: {result['status']}", _STYLES[result["status"]], indent=2)
        if sentence := result["summary"] or result["reason"]:
            print_line(sentence, indent=4)
        if in_full and result["measurements"]:
            _show_figures(result["measurements"], thresholds)
        for remark, style in remarks_of(result):
            print_line(remark, style, indent=4)
        for note in (*result["notes"], *result.get("parameters", ())) if in_full else ():
            print_line(note, "dim", indent=4)
        _show_page_paths(result, out)
    print_line("")


def show_unreadable(unreadable: Mapping[Path, str]) -> None:
    for why in list(unreadable.values())[:MAX_FILES_NAMED]:
        print_line(f"Skipped. {why}", "dim")
    if len(unreadable) > MAX_FILES_NAMED:
        others = counted(len(unreadable) - MAX_FILES_NAMED, "more file")
        print_line(f"Skipped {others}; result.json lists them all.", "dim")


def _show_page_paths(result: JsonObject, out: Path) -> None:
    """The report's pages come first, then one Grad-CAM page for each score."""
    report_pages = len(result["pages"]) - len(result["scores"])
    if report_pages:
        print_line(f"    Report: {out / result['pages'][0]}")
    for page in result["pages"][report_pages:]:
        print_line(f"    Grad-CAM: {out / page}")


def _show_figures(measured: Mapping[str, Mapping[str, float]], thresholds: Thresholds) -> None:
    regions = {title: measured[key] for key, title in SIDES.items() if key in measured}
    keys = dict.fromkeys(key for values in regions.values() for key in values)
    known = {each.key: each for each in (low_attenuation(thresholds.emphysema_hu), DENSE_LUNG, *REPORT_ORDER)}
    reported = sorted((known[key] for key in keys if key in known and known[key].code), key=report_position)
    table = figures_table("", regions)

    def add_row(label: str, key: str, format_value: Callable[[float], str]) -> None:
        table.add_row(Text(label), *(format_value(v[key]) if key in v else "–" for v in regions.values()))

    for measure in reported:
        add_row(measure.label, measure.key, measure.format)
    for key in (key for key in keys if key not in known):  # a plugin's measures, known only by their keys
        add_row(key, key, "{:.4g}".format)
    Console().print(Padding.indent(table, 3))
    for measure in (measure for measure in reported if measure.definition):
        print_line(f"{measure.label}: {measure.definition}.", "dim", indent=4)
