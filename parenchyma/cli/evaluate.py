"""`parenchyma evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from parenchyma.cli.common import Device
from parenchyma.cli.models import Model, model_errors


def evaluate(
    model: Model,
    labels: Annotated[
        Path, typer.Argument(metavar="LABELS", help="A CSV of path, patient and label, as `train` takes.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="Where the report and figures go.")
    ] = Path("evaluation"),
    by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Also give figures by this column. Repeatable.")
    ] = None,
    validate: Annotated[
        bool, typer.Option("--validate", help="Make the model validated, if it meets the bar.")
    ] = False,
    attest_unseen: Annotated[
        bool,
        typer.Option("--attest-unseen", help="State that a model with no roster never saw these patients."),
    ] = False,
    new_cutoff: Annotated[
        bool, typer.Option("--new-cutoff", help="Choose the cut-off on a third of these patients.")
    ] = False,
    cache: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", file_okay=False, help="For preprocessed cases.", show_default="OUT/cache"
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Lift the CT acquisition limits. Such figures validate nothing.")
    ] = False,
    device: Annotated[Device, typer.Option(help="Where to compute.")] = Device.AUTO,
) -> None:
    """Measure a model on labelled patients that it never saw.

    Writes report.html, figures.json and predictions.csv. The bar for validation is 50 patients in each
    class and an AUC whose interval lies wholly above 0.75. Exits 1 if validation was asked for and failed,
    2 on bad usage, and 3 if every case of a class was declined.
    """
    from analyzers.devices import NoGpuError
    from analyzers.models.store import find_model
    from analyzers.protocol import Options
    from parenchyma.cli import evaluation_output
    from parenchyma.display import print_line
    from parenchyma.evaluation.summary import TooFewCasesError, check_cohort, summarise
    from parenchyma.evaluation.validation import judge
    from parenchyma.training.labels import read_labels

    try:
        with model_errors():
            folder, rows = find_model(model), read_labels(labels)
            check_cohort(rows, by or ())
            options = Options(device.value, force)
            found = evaluation_output.scored_with_progress(folder, rows, options, cache or out / "cache")
            evaluation_output.write_predictions(out, found)
            summary = summarise(folder, found, by=by or (), renew_cutoff=new_cutoff, is_forced=force)
            outcome = judge(folder, summary, validate=validate, attested_unseen=attest_unseen)
            evaluation_output.write_report(out, found, summary, outcome)
    except NoGpuError as error:
        raise typer.BadParameter(str(error)) from error
    except TooFewCasesError as error:
        print_line(str(error))
        raise typer.Exit(3) from error
    evaluation_output.show(folder, summary, outcome, out)
    raise typer.Exit(1 if validate and not outcome.validated else 0)
