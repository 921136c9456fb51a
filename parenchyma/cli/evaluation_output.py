"""What `evaluate` shows and writes."""

from collections.abc import Collection, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

from analyzers.models.store import known_models
from analyzers.protocol import Options
from parenchyma.cli.model_text import how_to_serve
from parenchyma.display import literal_text, print_line
from parenchyma.evaluation import wording
from parenchyma.evaluation.report import as_html, as_json
from parenchyma.evaluation.summary import EvaluationSummary, Prediction, predict_cases
from parenchyma.evaluation.validation import ValidationOutcome
from parenchyma.training.labels import LabelledCase, write_cases

REPORT, FIGURES, PREDICTIONS = "report.html", "figures.json", "predictions.csv"


def scored_with_progress(
    folder: Path, rows: Sequence[LabelledCase], options: Options, cache: Path
) -> list[Prediction]:
    console, scoring = Console(stderr=True), predict_cases(folder, rows, options, cache)
    return list(track(scoring, "Scoring", len(rows), console=console, disable=not console.is_terminal))


def write_predictions(out: Path, found: Sequence[Prediction], chooser_lines: Collection[int] = ()) -> None:
    """Write each case's outcome, and remove any earlier figures, which were of other predictions."""
    for name in (REPORT, FIGURES):
        (out / name).unlink(missing_ok=True)
    chose = (int(each.row.line in chooser_lines) for each in found)
    cases = [
        (each.row, {"score": each.score, "chose_cutoff": flag, "declined": each.reason})
        for each, flag in zip(found, chose, strict=True)
    ]
    write_cases(out / PREDICTIONS, cases)


def write_report(
    out: Path, found: Sequence[Prediction], summary: EvaluationSummary, outcome: ValidationOutcome
) -> None:
    write_predictions(out, found, {row.line for row in summary.cutoff.choosers} if summary.cutoff else ())
    (out / REPORT).write_text(as_html(summary, outcome), encoding="utf-8", errors="backslashreplace")
    (out / FIGURES).write_text(as_json(summary, outcome), encoding="utf-8")


def show(folder: Path, summary: EvaluationSummary, outcome: ValidationOutcome, out: Path) -> None:
    print_line(f"Evaluation of {summary.card.name}, in {folder}", "bold")
    for table in wording.tables(summary):
        print_line("")
        Console().print(_drawn(table))
        print_line(table.note, "dim", indent=1)
    print_line("")
    for caution in wording.cautions(summary):
        print_line(caution, "yellow")
    heading, reasons = wording.verdict(summary, outcome)
    style = "bold green" if outcome.validated else "bold red" if outcome.asked else "bold"
    print_line(f"{heading}. {reasons}", style)
    if card := outcome.validated:
        is_named = outcome.is_copy or known_models().get(card.name) == folder
        print_line(how_to_serve(card, card.name if is_named else str(folder)))
    print_line(f"Report: {out / REPORT}, with {FIGURES} and {PREDICTIONS} beside it.")


def _drawn(table: wording.ReportTable) -> Table:
    columns = (Column(title, justify="right", no_wrap=True) for title in table.columns)
    drawn = Table(
        Column(literal_text(table.title), overflow="fold"),
        *columns,
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
        show_edge=False,
    )
    between = "  " if len(table.columns) == 1 else "\n"  # several intervals do not fit on a line
    for name, cells in table.rows:
        texts = (Text.assemble(c.value, (c.interval and between + c.interval, "dim")) for c in cells)
        drawn.add_row(literal_text(name), *texts)
    return drawn
