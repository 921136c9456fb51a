"""An evaluation as tables and sentences, for the terminal and for report.html, and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import date

from jinja2 import Environment, PackageLoader, StrictUndefined

from analyzers.models.store import failed_validation
from analyzers.models.tasks import TASKS
from analyzers.product import VERSION
from parenchyma.evaluation.metrics import BASELINE_FOLDS, Baseline, CutoffMetrics, PredictiveValues, Subgroup
from parenchyma.evaluation.summary import Cutoff, CutoffSource, EvaluationSummary
from parenchyma.evaluation.validation import ValidationOutcome
from parenchyma.training.auc import MIN_PATIENTS_FOR_INTERVAL, RESAMPLES, ClassCounts, Estimate

MAX_REASONS_SHOWN = 8

_CLASS_COLUMNS = ("With the finding", "Without")
_CUTOFF_SOURCES = {
    CutoffSource.VALIDATION: "The cut-off is the one from the model's validation.",
    CutoffSource.TRAINING: "The cut-off maximises Youden's index on the out-of-fold training scores.",
    CutoffSource.THIS_COHORT: "The cut-off maximises Youden's index on a third of these patients.",
}


@dataclass(frozen=True)
class ReportCell:
    value: str
    interval: str = ""


@dataclass(frozen=True)
class ReportTable:
    title: str
    columns: tuple[str, ...]  # after the column of row names
    rows: list[tuple[str, list[ReportCell]]]
    note: str

    def has_intervals(self, column: int) -> bool:
        return any(cells[column].interval for _, cells in self.rows)


def as_html(summary: EvaluationSummary, outcome: ValidationOutcome) -> str:
    """Return a self-contained page."""
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    card = outcome.validated or summary.card
    return templates.get_template("report.html").render(
        summary=summary,
        outcome=outcome,
        card=card,
        task=TASKS[card.task],
        conclusion=conclusion(summary, outcome),
        warnings=warnings(summary, outcome),
        tables=tables(summary),
        estimate_cell=_estimate_cell,
        percent_cell=_percent_cell,
        today=date.today(),
        version=VERSION,
    )


def as_json(summary: EvaluationSummary, outcome: ValidationOutcome) -> str:
    card, cutoff, unmet = outcome.validated or summary.card, summary.cutoff, outcome.unmet_criteria
    model = {"model": card.name, "task": card.task, "checksum": card.checksum, "evidence": card.evidence}
    figures = asdict(replace(summary, cutoff=None))
    del figures["card"]
    figures["cutoff"] = cutoff and {"value": cutoff.value, "chosen_by": cutoff.source}
    validation = {"asked": outcome.requested, "meets_bar": not unmet, "shortfalls": unmet}
    return json.dumps({**model, "validation": validation, **figures}, indent=2, allow_nan=False) + "\n"


def conclusion(summary: EvaluationSummary, outcome: ValidationOutcome) -> tuple[str, str]:
    """Return a heading that says whether the model was validated, and an explanation."""
    unchanged = f"The model's evidence level stays {summary.card.evidence}."
    if outcome.requested:
        unchanged += " Its pages and reports now say that it failed validation."
    if outcome.validated and outcome.is_copy:
        name = outcome.validated.name
        return "Validated", f"A starter is never changed, so a validated copy is installed as {name}."
    if outcome.validated:
        return "Validated", "Its reports now state the finding, cut-off, sensitivity and specificity."
    if outcome.unmet_criteria:
        heading = "Validation failed" if outcome.requested else "Does not meet the criteria for validation"
        return heading, " ".join([*outcome.unmet_criteria, unchanged])
    return "Meets the criteria for validation", f"Use --validate to record that on its card. {unchanged}"


def warnings(summary: EvaluationSummary, outcome: ValidationOutcome) -> Iterator[str]:
    if not outcome.requested and (failure := failed_validation(summary.card)):
        yield failure
    if summary.lacks_roster:
        yield (
            "This model, or one that it was fine-tuned from, came without a roster, "
            "so Parenchyma cannot check that it was not trained on these patients."
        )
    if summary.unchecked_pictures:
        yield (
            f"The scored cases include unchecked picture files ({summary.unchecked_pictures:,}). "
            "The node takes only DICOM, and checks its view, body part and age."
        )
    if summary.patients.smaller_class_count < MIN_PATIENTS_FOR_INTERVAL:
        yield f"A confidence interval needs {MIN_PATIENTS_FOR_INTERVAL} patients in each class."
    elif summary.auc.low == summary.auc.high:
        yield "Every bootstrap sample gives the same AUC, so its interval understates the uncertainty."
    if not summary.decisions:
        yield "There are too few patients to choose a cut-off on some and measure it on the others."
    if summary.card.task == "copd" and not summary.baseline:
        yield f"The baseline needs {BASELINE_FOLDS} patients in each class."


def tables(summary: EvaluationSummary) -> Iterator[ReportTable]:
    yield _cohort_table(summary)
    yield _auc_table(summary.auc, summary.baseline)
    if summary.cutoff and summary.decisions:
        yield _cutoff_table(summary.cutoff, summary.decisions)
        yield _confusion_table(summary.decisions)
    if summary.predictive_values:
        yield _prevalence_table(summary.predictive_values)
    for column, groups in summary.groups.items():
        yield _subgroup_table(column, groups, summary.cutoff)
    if summary.refusals:
        yield _declined_table(summary)


def _cohort_table(summary: EvaluationSummary) -> ReportTable:
    rows = [
        ("Patients scored", _count_cells(summary.patients)),
        ("Cases scored", _count_cells(summary.cases)),
        ("Cases declined", _count_cells(summary.declined_cases)),
    ]
    note = "A patient has the finding if any of their scored cases does."
    return ReportTable("Cohort", _CLASS_COLUMNS, rows, note)


def _auc_table(auc: Estimate, baseline: Baseline | None) -> ReportTable:
    rows = [("This model", [_estimate_cell(auc)])]
    note = f"The 95 % confidence intervals come from {RESAMPLES:,} bootstrap samples of the patients."
    if baseline:
        rows += [
            ("Baseline", [_estimate_cell(baseline.auc)]),
            ("Difference", [_estimate_cell(baseline.gain, "+.3f")]),
        ]
        note += (
            " The baseline is logistic regression on fSAD and emphysema percent, cross-validated in "
            f"{BASELINE_FOLDS} folds by patient. The model {_describe_gain(baseline.gain)} it."
        )
    return ReportTable("Discrimination", ("AUC",), rows, note)


def _describe_gain(gain: Estimate) -> str:
    if gain.low is not None and gain.low > 0:
        return "is better than"
    return "is worse than" if gain.high is not None and gain.high < 0 else "is not shown to be better than"


def _cutoff_table(cutoff: Cutoff, metrics: CutoffMetrics) -> ReportTable:
    proportions = {
        "Accuracy": metrics.accuracy,
        "Sensitivity": metrics.sensitivity,
        "Specificity": metrics.specificity,
        "PPV": metrics.precision,
        "NPV": metrics.npv,
        "F1": metrics.f1,
    }
    note = (
        f"{_CUTOFF_SOURCES[cutoff.source]} It is measured on patients who were not used to choose it: "
        f"{metrics.patients.present:,} with the finding and {metrics.patients.absent:,} without."
    )
    rows = [(name, [_percent_cell(proportion)]) for name, proportion in proportions.items()]
    return ReportTable(f"At the cut-off of {cutoff.value:.3f}", ("Per case",), rows, note)


def _confusion_table(metrics: CutoffMetrics) -> ReportTable:
    above = ClassCounts(metrics.true_positives, metrics.false_positives)
    below = ClassCounts(metrics.false_negatives, metrics.true_negatives)
    rows = [("At or above the cut-off", _count_cells(above)), ("Below the cut-off", _count_cells(below))]
    prevalence = (above.present + below.present) / (
        above.present + below.present + above.absent + below.absent
    )
    note = f"Accuracy, PPV, NPV and F1 apply only at the prevalence in these cases, {100 * prevalence:.1f} %."
    return ReportTable("Confusion matrix", _CLASS_COLUMNS, rows, note)


def _prevalence_table(values: list[PredictiveValues]) -> ReportTable:
    rows = [
        (f"{100 * each.prevalence:g} %", [_percent_cell(each.ppv), _percent_cell(each.npv)])
        for each in values
    ]
    note = (
        "PPV is the share of cases at or above the cut-off that have the finding, and NPV the share of those "
        "below it that do not. These assume the same sensitivity and specificity, and span their intervals."
    )
    return ReportTable("At other prevalences", ("PPV", "NPV"), rows, note)


def _subgroup_table(column: str, groups: list[Subgroup], cutoff: Cutoff | None) -> ReportTable:
    def cells(group: Subgroup) -> list[ReportCell]:
        metrics = group.decisions
        proportions = (metrics.sensitivity, metrics.specificity) if metrics else (None, None)
        return [*_count_cells(group.patients), _estimate_cell(group.auc), *map(_percent_cell, proportions)]

    note = "The counts are of patients with and without the finding."
    if cutoff and cutoff.tuning_cases:
        note += " Sensitivity and specificity leave out those who were used to choose the cut-off."
    columns = ("With", "Without", "AUC", "Sensitivity", "Specificity")
    return ReportTable(f"By {column}", columns, [(group.name, cells(group)) for group in groups], note)


def _declined_table(summary: EvaluationSummary) -> ReportTable:
    rows = [(each.reason, _count_cells(each.cases)) for each in summary.refusals[:MAX_REASONS_SHOWN]]
    if rest := [each.cases for each in summary.refusals[MAX_REASONS_SHOWN:]]:
        others = ClassCounts(sum(each.present for each in rest), sum(each.absent for each in rest))
        rows.append(("Other reasons", _count_cells(others)))
    note = "The metrics leave out declined cases, and are biased if one class is declined more often."
    return ReportTable("Declined cases", _CLASS_COLUMNS, rows, note)


def _estimate_cell(estimate: Estimate | None, style: str = ".3f") -> ReportCell:
    if estimate is None:
        return ReportCell("–")
    interval = "" if estimate.low is None else f"{estimate.low:{style}} to {estimate.high:{style}}"
    return ReportCell(f"{estimate.value:{style}}".replace("-", "−"), interval.replace("-", "−"))


def _percent_cell(estimate: Estimate | None) -> ReportCell:
    cell = _estimate_cell(estimate, ".1%")
    return ReportCell(cell.value.replace("%", " %"), cell.interval.replace("%", ""))


def _count_cells(counts: ClassCounts) -> list[ReportCell]:
    return [ReportCell(f"{counts.present:,}"), ReportCell(f"{counts.absent:,}")]
