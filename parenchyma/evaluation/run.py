"""A whole evaluation: score the cases, compute the metrics, check the validation, and write the files."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from analyzers.models.inference import load_model
from analyzers.models.store import read_card
from analyzers.protocol import Options
from parenchyma.csv_input import column_name
from parenchyma.evaluation.report import as_html, as_json
from parenchyma.evaluation.summary import EvaluationSummary, Prediction, summarize
from parenchyma.evaluation.validation import ValidationOutcome, check_validation
from parenchyma.training.labels import LabelledCase, LabelsError, describe_lines, write_cases
from parenchyma.training.model_folder import trained_on
from parenchyma.training.preprocessing import DeclinedCase, cached_samples
from parenchyma.training.splits import refuse_copies, validation_obstacle

REPORT, FIGURES, PREDICTIONS = "report.html", "figures.json", "predictions.csv"


def evaluate_model(
    folder: Path,
    rows: Sequence[LabelledCase],
    out: Path,
    options: Options,
    *,
    cache: Path | None = None,
    by: Sequence[str] = (),
    new_cutoff: bool = False,
    validate: bool = False,
    attested_unseen: bool = False,
    on_progress: Callable[[str, int, int], None] = lambda part, done, total: None,
    on_warning: Callable[[str], None] = lambda text: None,
) -> tuple[EvaluationSummary, ValidationOutcome]:
    """Evaluate the model in `folder`, and write the report to `out`. See `parenchyma evaluate --help`."""
    _check_labels(rows, by)
    if validate and (obstacle := validation_obstacle(rows, read_card(folder).input)):
        on_warning(f"These cases cannot validate the model. {obstacle} Scoring goes on.")
    predictions: list[Prediction] = []
    for prediction in predict_cases(folder, rows, options, cache or out / "cache"):
        predictions.append(prediction)
        on_progress("Scoring", len(predictions), len(rows))
    # If a later step fails, the predictions are kept, and no earlier report may seem to describe them.
    for name in (REPORT, FIGURES):
        (out / name).unlink(missing_ok=True)
    _write_predictions(out, predictions, tuning_lines=())
    summary = summarize(folder, predictions, by=by, new_cutoff=new_cutoff, is_forced=options.force)
    scored = [each.row for each in predictions if each.score is not None]
    outcome = check_validation(folder, summary, scored, validate=validate, attested_unseen=attested_unseen)
    if summary.cutoff:
        _write_predictions(out, predictions, {row.line for row in summary.cutoff.tuning_cases})
    (out / REPORT).write_text(as_html(summary, outcome), encoding="utf-8", errors="backslashreplace")
    (out / FIGURES).write_text(as_json(summary, outcome), encoding="utf-8")
    return summary, outcome


def predict_cases(
    folder: Path, rows: Sequence[LabelledCase], options: Options, cache: Path
) -> Iterator[Prediction]:
    """Score each case as the node would. Refuse training patients, and duplicates of another case."""
    if seen := trained_on(folder, rows):
        raise LabelsError(
            f"{read_card(folder).name} was trained on {len({row.patient for row in seen})} of these "
            "patients, going by their IDs or their files, so the metrics would be optimistic. "
            f"Remove {describe_lines(seen)}, or use the test patients that `train` set aside."
        )
    model = load_model(folder, options.device)
    for case in refuse_copies(cached_samples(rows, model.card.input, options, cache)):
        if isinstance(case, DeclinedCase):
            yield Prediction(case.row, None, case.reason)
        else:
            yield Prediction(case.row, float(model.predict(case.load()[None])[0]), "", case.measurements)


def _check_labels(rows: Sequence[LabelledCase], by: Sequence[str]) -> None:
    if len({row.label for row in rows}) < 2:
        raise LabelsError(f"Every label is {int(rows[0].label)}. Add cases of the other class.")
    if unknown := [title for title in by if column_name(title) not in rows[0].extra]:
        available = ", ".join(rows[0].extra) or "none"
        raise LabelsError(f"The labels have no column {unknown[0]!r} to group by. Available: {available}.")


def _write_predictions(out: Path, predictions: Sequence[Prediction], tuning_lines: Collection[int]) -> None:
    cases = [
        (p.row, {"score": p.score, "chose_cutoff": int(p.row.line in tuning_lines), "declined": p.reason})
        for p in predictions
    ]
    write_cases(out / PREDICTIONS, cases)
