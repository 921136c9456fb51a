"""`parenchyma evaluate`: its options, and what it prints. The work is in `parenchyma.evaluation`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from analyzers.devices import NoGpuError
from parenchyma.cli.common import DEVICE_OPTION, fail
from parenchyma.cli.models import ModelArgument, exit_on_model_error, how_to_serve
from parenchyma.cli.train import CacheOption, ColumnsOption, LabelsArgument, column_titles

if TYPE_CHECKING:
    from parenchyma.evaluation.report import ReportTable
    from parenchyma.evaluation.summary import EvaluationSummary
    from parenchyma.evaluation.validation import ValidationOutcome


def evaluate(
    model: ModelArgument,
    labels: LabelsArgument,
    out: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="The folder for the report and predictions.")
    ] = Path("evaluation"),
    by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Also give metrics by this column. Repeatable.")
    ] = None,
    validate: Annotated[
        bool, typer.Option("--validate", help="Mark the model as validated, if it meets the criteria.")
    ] = False,
    attest_unseen: Annotated[
        bool,
        typer.Option("--attest-unseen", help="State that a model with no roster never saw these patients."),
    ] = False,
    new_cutoff: Annotated[
        bool, typer.Option("--new-cutoff", help="Choose the cut-off on a third of these patients.")
    ] = False,
    columns: ColumnsOption = None,
    cache: CacheOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="Lift the CT acquisition limits. This rules out validation.")
    ] = False,
    device: Annotated[str, DEVICE_OPTION] = "auto",
) -> None:
    """Measure a model on labelled patients that it was not trained on.

    Writes report.html, figures.json and predictions.csv. Validation needs 50 patients in each class, an AUC
    whose 95 % confidence interval lies above 0.75, and a usable cut-off; the report lists any unmet criteria.
    Exits with 1 if validation was requested and failed, 2 on bad usage, and 3 if every case of a class was
    declined.
    """
    from analyzers.models.store import find_model
    from analyzers.protocol import Options
    from parenchyma.display import print_warning, progress_bars
    from parenchyma.evaluation.run import evaluate_model
    from parenchyma.evaluation.summary import TooFewCasesError
    from parenchyma.training.labels import read_labels

    try:
        with exit_on_model_error(), progress_bars() as on_progress:
            folder = find_model(model)
            summary, outcome = evaluate_model(
                folder,
                read_labels(labels, column_titles(columns)),
                out,
                Options(device, force),
                cache=cache,
                by=by or (),
                new_cutoff=new_cutoff,
                validate=validate,
                attested_unseen=attest_unseen,
                on_progress=on_progress,
                on_warning=print_warning,
            )
    except (NoGpuError, TooFewCasesError) as error:
        fail(str(error), 2 if isinstance(error, NoGpuError) else 3)
    _print_evaluation(folder, summary, outcome, out)
    raise typer.Exit(1 if validate and not outcome.validated else 0)


def _print_evaluation(
    folder: Path, summary: "EvaluationSummary", outcome: "ValidationOutcome", out: Path
) -> None:
    from analyzers.models.store import known_models
    from parenchyma.display import print_line
    from parenchyma.evaluation import report
    from parenchyma.evaluation.run import FIGURES, PREDICTIONS, REPORT

    print_line(f"Evaluation of {summary.card.name}, in {folder}", "bold")
    for table in report.tables(summary):
        print_line("")
        _print_table(table)
        print_line(table.note, "dim", indent=1)
    print_line("")
    for warning in report.warnings(summary, outcome):
        print_line(warning, "yellow")
    style = "bold green" if outcome.validated else "bold red" if outcome.requested else "bold"
    print_line(". ".join(report.conclusion(summary, outcome)), style)
    if card := outcome.validated:
        is_installed = outcome.is_copy or known_models().get(card.name) == folder
        print_line(how_to_serve(card.task, card.name if is_installed else str(folder)))
    print_line(f"Report: {out / REPORT}, with {FIGURES} and {PREDICTIONS} beside it.")


def _print_table(table: "ReportTable") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from parenchyma.display import literal_text

    names = Column(literal_text(table.title), overflow="fold")
    columns = (Column(title, justify="right", no_wrap=True) for title in table.columns)
    shown = Table(names, *columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)
    separator = "  " if len(table.columns) == 1 else "\n"  # several intervals do not fit on one line
    for name, cells in table.rows:
        texts = (Text.assemble(c.value, (c.interval and separator + c.interval, "dim")) for c in cells)
        shown.add_row(literal_text(name), *texts)
    Console().print(shown)
